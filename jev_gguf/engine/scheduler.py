"""The prefill scheduler. It is pure Python, so tests can step it without a model.

Each step takes waiting prompts in priority order, resumes each from its deepest prefix tree node with a sequence or a
snapshot, and evaluates one chunk, which ends where prompts diverge. With one sequence and two questions about the same
input text, STATE:

    step 1   evaluate STATE, up to the point where the prompts diverge
    step 2   save a snapshot of STATE for question 2; evaluate QUESTION 1 and read its logits
    step 3   restore the snapshot; evaluate QUESTION 2 and read its logits

With several sequences, step 2 instead forks STATE in the KV cache and evaluates both questions in one batch. A
multi-row batch keeps running after its step returns, so that the next step plans while the device computes.
The scheduler owns the prefix tree and the requests. Only the engine thread may call it.
"""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from jev_gguf.common.futures import resolve_future
from jev_gguf.engine.batches.rows import BatchPlan, BatchRow, RowKind, make_padding_chunk
from jev_gguf.engine.batches.selection import select_batch
from jev_gguf.engine.batches.shapes import ShapePlanner, compute_paddings
from jev_gguf.engine.batches.token_budget import TokenBudget
from jev_gguf.engine.chunking import get_max_chunk_length, is_chunk_boundary
from jev_gguf.engine.costs import CostModel
from jev_gguf.engine.fairness import Priority, record_served_tokens
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prefixes import split_points, tree
from jev_gguf.engine.prefixes.cache import PrefixCache
from jev_gguf.engine.prefixes.retention import MIN_SPLIT_GAP_TOKENS, RetentionPolicy, is_pinned
from jev_gguf.engine.prefixes.tree import Node
from jev_gguf.engine.prompt import Embeddings, MediaChunk, Prompt, RequestOutput
from jev_gguf.engine.request import EngineRequest
from jev_gguf.engine.runner import OverlappedRunner, Runner, SequencesLostError
from jev_gguf.engine.sequences import KvSequence, SequencePool
from jev_gguf.errors import OverloadedError

MAX_CANDIDATE_PROMPTS = 128  # per batch


@dataclass(eq=False, slots=True)
class _ScheduledRow:
    """A batch row with its assigned sequence."""

    row: BatchRow
    sequence: KvSequence
    end_node: Node  # the node that the sequence reaches after this batch

    @property
    def length(self) -> int:
        return self.end_node.end - self.row.start_node.end


class Scheduler:
    """Batches the prompts of all requests. It calls `wake`, from any thread, when an image has been encoded."""

    def __init__(
        self, runner: Runner, limits: EngineLimits, cost_model: CostModel, cache_bytes: int, wake: Callable[[], None]
    ) -> None:
        self.root = tree.create_root()
        self.cache = PrefixCache(cache_bytes)
        self._runner = OverlappedRunner(runner, cost_model)
        self._retention = RetentionPolicy(limits, cost_model, caching=bool(cache_bytes))
        self.pool = SequencePool(self._runner, self.cache, self._retention, limits)
        self.requests: list[EngineRequest] = []
        self.tokens_computed = self.padding_tokens = 0  # `tokens_computed` includes `padding_tokens`
        self._limits = limits
        self._cost_model = cost_model
        self._token_budget = TokenBudget(limits)
        self._shape_planner = ShapePlanner(limits)
        self._wake = wake
        self._request_ids = itertools.count()
        # leaf -> (request, prompt index) of each prompt that is waiting for the leaf's output
        self._waiters_by_node: dict[Node, list[tuple[EngineRequest, int]]] = {}
        self._running: list[_ScheduledRow] = []  # the batch whose outputs have not been collected yet

    def close(self) -> None:
        """Wait for the running batch, and stop the runner's thread."""
        self._runner.close()

    def add(self, request: EngineRequest) -> None:
        request.priority = Priority(next(self._request_ids), 0)
        for index, prompt in enumerate(request.prompts):
            self._insert_prompt(request, index, prompt)
        uncomputed_nodes: set[Node] = set()
        for index, leaf in request.pending.items():
            resume_node, *remaining_nodes = self._find_resume_path(request.prompts[index], leaf)
            uncomputed_nodes.update(remaining_nodes)
            for node in resume_node.get_path():
                self.cache.touch(node)  # so that breakpoints just before a prefix's end are cached as long as it is
            for _, media_chunk in request.prompts[index].find_media_chunks(resume_node.end, leaf.end):
                self._request_embeddings(request, media_chunk)
            self._retention.on_prefix_hit(resume_node)
        # Sorting runs prompts with common prefixes consecutively, which minimizes the forks that are live at once.
        if len(request.pending) > 1:
            request.pending = dict(
                sorted(request.pending.items(), key=lambda item: request.prompts[item[0]].suffix.tobytes())
            )
        request.priority.total_tokens = sum(len(node.token_ids) for node in uncomputed_nodes)
        if any(prompt.is_warm_up for prompt in request.prompts):
            # No prompt is longer than `kv_capacity`, so user requests are scheduled first.
            request.priority.total_tokens = self._limits.kv_capacity
        self.requests.append(request)
        self._finish_if_complete(request)

    def cancel(self, request: EngineRequest) -> None:
        if request not in self.requests:
            return
        path_nodes = {node for leaf in request.pending.values() for node in leaf.get_path()}
        for sequence, node in self.pool.get_idle_sequences():
            if node in path_nodes and self._limits.batched:
                self._retention.make_resident(node)  # in case the client retries
            elif node in path_nodes and self.cache.max_bytes:
                self.pool.save(sequence, node)
        for index, leaf in list(request.pending.items()):
            self._waiters_by_node[leaf].remove((request, index))
            if not self._waiters_by_node[leaf]:
                del self._waiters_by_node[leaf]
            self._remove_prompt(request, index)
        self._remove_request(request)
        self._release_unneeded_sequences()

    def step(self) -> bool:
        """Launch one batch, or collect the running batch's outputs. Return False if no progress is possible."""
        for request in [request for request in self.requests if request.embedding_futures]:
            futures = request.embedding_futures.values()
            errors = [future.exception() for future in futures if future.done() and future.exception()]
            if errors:
                resolve_future(request.future, error=errors[0])
                self.cancel(request)
        try:
            return self._step()
        except SequencesLostError as error:
            self._handle_oom(error)
            return True

    def _step(self) -> bool:
        if not self.requests and not self._running:
            return False
        costs = self._cost_model.costs
        token_budget = self._token_budget.compute_limit(costs)
        rows = self._collect_candidate_rows(token_budget)
        plan = select_batch(rows, token_budget, self._limits, costs.forward_overhead_tokens)
        plan = self._shape_planner.choose_plan(plan, rows, token_budget, costs)
        # A batch planned while another runs excludes requests that arrive meanwhile, so it must be at least half full.
        well_filled = 2 * len(plan.rows) >= self._limits.max_sequences or 2 * plan.num_tokens >= token_budget
        if self._running and not (well_filled and len(plan.rows) > 1):
            self._collect_outputs()
            return True
        batch = self._assign_sequences(plan)
        self._collect_outputs()
        if batch:
            self._launch_batch(batch, plan)
        if len(batch) == 1:
            self._collect_outputs()
        return bool(batch)

    def _insert_prompt(self, request: EngineRequest, index: int, prompt: Prompt) -> None:
        """Serve `prompt` from the output cache, or wait for the running batch's output for it, or add it as pending."""
        leaf = tree.insert_prompt(self.root, prompt)
        if leaf.output is not None and not prompt.is_warm_up:
            request.outputs[index] = leaf.output
            self.cache.touch(leaf)
            return
        self._waiters_by_node.setdefault(leaf, []).append((request, index))
        if leaf.output_pending:
            return
        request.pending[index] = leaf
        leaf.prompts.append(prompt)
        for node in leaf.get_path():
            node.num_waiting += 1
        self._retention.record_breakpoints(prompt, leaf, request.priority.request_id)

    def _find_resume_path(self, prompt: Prompt, leaf: Node) -> list[Node]:
        """Return the nodes from the prompt's deepest resumable node (or the root) to `leaf`."""
        path = [leaf]
        while (node := path[-1].parent) is not None:
            path.append(node)
            if node.resumable and is_chunk_boundary(prompt, node.end):
                break
        return path[::-1]

    def _iter_waiting_prompts(self) -> Iterator[tuple[EngineRequest, Prompt, Node]]:
        self.requests.sort(key=lambda request: request.priority.get_sort_key())
        for request in self.requests:
            for index, leaf in request.pending.items():
                yield request, request.prompts[index], leaf

    def _collect_candidate_rows(self, token_budget: int) -> list[BatchRow]:
        """Return runnable rows in priority order. Prompts with the same next chunk share one row."""
        rows: dict[tuple[Node, Node, int], BatchRow] = {}
        # A request's prompts that resume from the same node need the same images, so they are blocked together.
        blocked: set[tuple[EngineRequest, Node]] = set()
        batch_kind, num_considered = None, 0
        max_prompts = 1 if self._limits.max_sequences == 1 else MAX_CANDIDATE_PROMPTS
        max_chunk_length = get_max_chunk_length(token_budget, self._limits.max_batch_tokens)
        for request, prompt, leaf in self._iter_waiting_prompts():
            path = self._find_resume_path(prompt, leaf)
            start_node = path[0]
            if (request, start_node) in blocked:
                continue
            # A prompt is not scheduled until its next image is encoded, so that it holds no sequence while waiting.
            if not self._is_media_encoded(request, prompt.find_media_chunks(start_node.end, leaf.end)[:1]):
                blocked.add((request, start_node))
                continue
            kind = RowKind.from_prompt(prompt, start_node.end, supports_mixed_batch=self._limits.supports_mixed_batch)
            if not rows or kind is batch_kind:
                split_point = split_points.find_next_split(
                    prompt, path, self._limits, self._retention, self._cost_model.costs
                )
                # Images beyond this batch are encoded while it runs.
                max_end = min(split_point.offset, start_node.end + max_chunk_length)
                if not self._is_media_encoded(request, prompt.find_media_chunks(start_node.end, max_end)):
                    blocked.add((request, start_node))
                    continue
                batch_kind = kind
                key = start_node, next(node for node in path if node.end >= split_point.offset), split_point.offset
                if key not in rows:
                    rows[key] = BatchRow(request, prompt, kind, start_node, leaf, split_point)
                elif split_point.offset < leaf.end:
                    rows[key].num_duplicates += 1
            num_considered += 1
            if num_considered == max_prompts:
                break
        return list(rows.values())

    def _is_media_encoded(self, request: EngineRequest, media_chunks: list[tuple[int, MediaChunk]]) -> bool:
        futures = [self._request_embeddings(request, media_chunk) for _, media_chunk in media_chunks]
        return all(future.done() and future.exception() is None for future in futures)

    def _needs_equal_lengths(self, row: BatchRow) -> bool:
        return self._limits.needs_equal_lengths and row.kind is not RowKind.CONTINUATIONS

    def _assign_sequences(self, plan: BatchPlan) -> list[_ScheduledRow]:
        """Assign a sequence to each row. Only the first row is guaranteed one; rows that get none are skipped."""
        batch: list[_ScheduledRow] = []
        # Shared prefixes with waiting prompts may hold half of the sequences; the other half is for their forks.
        num_shared_prefixes = sum(node.num_waiting > 0 for _, node in self.pool.get_idle_sequences())
        free_prefix_slots = self._limits.max_sequences // 2 - num_shared_prefixes
        for row in plan.rows:
            start_node = row.start_node
            if start_node.end and not start_node.resumable:
                continue  # a previous row took the sequence at `start_node` and is advancing it on this prompt's path
            end_node = tree.get_or_split_node(row.leaf, start_node.end + min(row.length, plan.width))
            remaining_tokens = max(row.leaf.end - start_node.end, plan.width if self._needs_equal_lengths(row) else 0)
            # True if no other prompt needs `start_node`, so that its sequence can be taken instead of forked.
            exclusive = not self.pool.should_fork(start_node) and not is_pinned(start_node, next_chunk_end=end_node)
            is_new_shared_prefix = row.num_duplicates > 0 and not (exclusive and start_node.sequence_id is not None)
            if batch and is_new_shared_prefix and free_prefix_slots <= 0:
                continue
            if not exclusive:
                self._retention.make_resident(start_node)  # a later prompt may diverge at the same node
            if not batch:
                sequence = self.pool.acquire(start_node, remaining_tokens, exclusive=exclusive)
            elif acquired := self.pool.try_acquire(start_node, remaining_tokens, exclusive=exclusive):
                sequence = acquired
            else:
                continue
            if exclusive and not start_node.hot and start_node.snapshot is not None:
                self.cache.set_snapshot(start_node, None)  # the snapshot was needed only for a fork or a preemption
            if row.split_point.hot:
                self._retention.on_chunk_end(end_node, tokens_to_split=row.split_point.offset - end_node.end)
            self.pool.allocate_cells(sequence, end_node.end - start_node.end)
            batch.append(_ScheduledRow(row, sequence, end_node))
            free_prefix_slots -= is_new_shared_prefix
        return batch

    def _launch_batch(self, batch: list[_ScheduledRow], plan: BatchPlan) -> None:
        """Submit `batch` to the runner, and advance each sequence to its end node."""
        paddings, padding_sequences = self._pad_batch(batch, plan)
        chunks = [
            entry.row.to_chunk(entry.sequence.id, entry.end_node, padding)
            for entry, padding in zip(batch, paddings, strict=False)
        ]
        padding_chunks = [
            make_padding_chunk(padding_sequence.id, padding)
            for padding_sequence, padding in zip(padding_sequences, paddings[len(batch) :], strict=True)
        ]
        self._running = batch
        # A single chunk does not justify waking the background thread.
        self._runner.start(chunks + padding_chunks, in_background=len(batch) > 1)
        for padding_sequence, chunk in zip(padding_sequences, padding_chunks, strict=True):
            self.tokens_computed += chunk.size
            self.padding_tokens += chunk.size
            self.pool.release(padding_sequence)
        served = {entry.row.request for entry in batch}
        waiting = [request.priority for request in self.requests if request not in served]
        for entry, chunk in zip(batch, chunks, strict=True):
            if not chunk.is_warm_up:
                self.tokens_computed += chunk.size
                self.padding_tokens += chunk.padding
            record_served_tokens(entry.row.request.priority, entry.length, waiting)
            if chunk.needs_output:
                self._finish_prompt(entry)
            else:
                self._pause_prompt(entry)
        self._release_unneeded_sequences()

    def _pad_batch(self, batch: list[_ScheduledRow], plan: BatchPlan) -> tuple[list[int], list[KvSequence]]:
        """Return each row's padding length and the padding rows' sequences. Pad to `plan.shape` if capacity allows."""
        lengths, equal_lengths = [entry.length for entry in batch], self._needs_equal_lengths(batch[0].row)
        shape, padding_sequences = plan.shape, None
        if shape is not None:
            num_padding_rows, num_padding_tokens = shape.num_rows - len(batch), shape.num_tokens - sum(lengths)
            padding_sequences = self.pool.acquire_padding_sequences(num_padding_rows, num_padding_tokens)
        if shape is None or padding_sequences is None:
            self._shape_planner.invalidate_shape()
            return [max(lengths) - length if equal_lengths else 0 for length in lengths], []
        self._shape_planner.record_plan(plan, self._cost_model.costs)
        return compute_paddings(lengths, shape, equal_lengths=equal_lengths), padding_sequences

    def _pause_prompt(self, entry: _ScheduledRow) -> None:
        """Attach the sequence of an unfinished prompt to the node where its next chunk will start."""
        node, media_chunks = entry.end_node, entry.row.prompt.media_chunks
        if self._retention.should_snapshot_immediately(node):
            self.pool.save(entry.sequence, node)
        self.pool.attach_to_node(entry.sequence, node)
        is_breakpoint = node.first_request_id is not None
        is_last_image_end = bool(media_chunks) and node.end == media_chunks[-1][0] + media_chunks[-1][1].size
        if is_breakpoint or is_last_image_end:
            self._retention.make_resident(node)

    def _finish_prompt(self, entry: _ScheduledRow) -> None:
        """Dequeue a prompt whose last chunk was launched, and release its sequence or truncate it for reuse."""
        leaf, prompt = entry.end_node, entry.row.prompt
        if breakpoint_node := self._find_truncation_node(entry):
            self.pool.truncate_and_attach(entry.sequence, breakpoint_node, prompt.get_position(breakpoint_node.end))
        else:
            self.pool.release(entry.sequence)
        leaf.output_pending = True
        for request, index in self._waiters_by_node[leaf]:
            self._remove_prompt(request, index)

    def _find_truncation_node(self, entry: _ScheduledRow) -> Node | None:
        """Return the first cache breakpoint in a prompt's last chunk to which its sequence can be truncated."""
        if not self._limits.supports_seq_rm:
            return None
        leaf, min_offset = entry.end_node, entry.row.start_node.end + MIN_SPLIT_GAP_TOKENS
        for node in leaf.get_path():
            if node.first_request_id is not None and min_offset <= node.end < leaf.end:
                _, _, part = entry.row.prompt.find_segment(node.end)
                if part is None:  # truncation is by position, which does not distinguish the tokens of an image
                    return node
        return None

    def _collect_outputs(self) -> None:
        """Wait for the running batch, if any, and deliver the outputs of the prompts that it finished."""
        if not self._running:
            return
        result = self._runner.finish()
        running, self._running = self._running, []
        self._token_budget.record_pass(result.num_tokens, result.seconds)
        for entry, output in zip(running, result.outputs, strict=False):  # drops the trailing padding rows
            if output is not None:
                leaf = entry.end_node
                leaf.output_pending = False
                self.cache.set_output(leaf, output)
                for request, index in self._waiters_by_node.pop(leaf):
                    request.outputs[index] = output
                    self._finish_if_complete(request)
        self.cache.evict()

    def _handle_oom(self, error: SequencesLostError) -> None:
        """Fail the running batch's requests. Other prompts lose their sequences and resume from an earlier node."""
        running, self._running = self._running, []
        self.pool.reset_all()
        self._token_budget.record_out_of_memory()
        failed_requests = {entry.row.request for entry in running}
        for leaf in [entry.end_node for entry in running if entry.end_node.output_pending]:
            failed_requests.update(request for request, _ in self._waiters_by_node.pop(leaf))
            leaf.output_pending = False
            tree.prune_branch(leaf)
        message = f"the model ran out of memory ({error}); retry the request, or lower --batch-size"
        for request in failed_requests:
            resolve_future(request.future, error=OverloadedError(message))
            self.cancel(request)

    def _remove_prompt(self, request: EngineRequest, index: int) -> None:
        leaf = request.pending.pop(index)
        leaf.prompts.remove(request.prompts[index])
        for node in leaf.get_path():
            node.num_waiting -= 1
        tree.prune_branch(leaf)

    def _request_embeddings(self, request: EngineRequest, media_chunk: MediaChunk) -> Future[Embeddings]:
        if media_chunk.digest not in request.embedding_futures:
            request.embedding_futures[media_chunk.digest] = media_chunk.encode()
            request.embedding_futures[media_chunk.digest].add_done_callback(lambda _: self._wake())
        return request.embedding_futures[media_chunk.digest]

    def _finish_if_complete(self, request: EngineRequest) -> None:
        if len(request.outputs) == len(request.prompts) and request in self.requests:
            self._remove_request(request)
            outputs = [request.outputs[index] for index in range(len(request.prompts))]
            resolve_future(request.future, RequestOutput(outputs, request.priority.served_tokens))

    def _remove_request(self, request: EngineRequest) -> None:
        self.requests.remove(request)
        for future in request.embedding_futures.values():
            future.cancel()

    def _release_unneeded_sequences(self) -> None:
        for sequence, node in self.pool.get_idle_sequences():
            if not node.resident and not is_pinned(node):
                self.pool.release(sequence)
        self.cache.evict()
