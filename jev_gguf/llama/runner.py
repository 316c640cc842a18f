"""The engine's `Runner` protocol, implemented with a llama.cpp context."""

import ctypes
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from jev_gguf.engine.continuations import MAX_TRIE_NODES
from jev_gguf.engine.prefixes.tree import Snapshot
from jev_gguf.engine.prompt import Chunk, PromptOutput
from jev_gguf.engine.runner import SequencesLostError
from jev_gguf.llama import backend, devices, weights
from jev_gguf.llama.batch import MixedBatch, TokenBatch, as_pointer
from jev_gguf.llama.continuation_batches import ContinuationBatch, iter_continuation_batches
from jev_gguf.llama.head import LabelHead
from jev_gguf.llama.kernels.build import is_supported_platform
from jev_gguf.llama.kernels.dispatch import Kernels
from jev_gguf.llama.placement import Placement
from jev_gguf.llama.sliding_window import drop_stale_cells
from jev_gguf.llama.snapshots import SnapshotAllocator
from jev_gguf.llama.threads import ThreadController

# The architectures whose graphs expose layer inputs. llama.cpp aborts if they are requested for any other.
HIDDEN_STATE_ARCHITECTURES = frozenset(
    ("llama", "qwen3", "qwen3moe", "qwen3vl", "qwen3next", "qwen35", "qwen35moe", "gemma4", "lfm2", "gpt-oss")
)
_KV_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}
_OUT_OF_MEMORY = -2  # llama_decode status
_BOOL, _INT, _INT64, _POINTER = ctypes.c_bool, ctypes.c_int32, ctypes.c_int64, ctypes.c_void_p
_FLOAT_POINTER = ctypes.POINTER(ctypes.c_float)


class LlamaRunner:
    """Evaluates batches in one llama.cpp context, and returns the logits of `label_token_ids`.

    With `head`, the labels' rows of the LM head or of a classifier, those logits are computed from the final hidden
    state, and the full LM head is skipped.

    With `hidden_states`, which requires one of HIDDEN_STATE_ARCHITECTURES, each output includes the last layer's input.

    With `pooled`, llama.cpp outputs embeddings instead of logits, and `head` is applied to that of each sequence's last
    token. Qwen3's graph exposes its final hidden state in no other way. Without `head`, the embedding is the output.
    """

    def __init__(
        self,
        model: Any,
        placement: Placement,
        num_threads: int,
        label_token_ids: Sequence[int],
        head: LabelHead | None,
        kernels: Kernels,
        *,
        hidden_states: bool = False,
        pooled: bool = False,
    ) -> None:
        self._params = params = llama_cpp.llama_context_default_params()
        params.n_ctx = placement.n_ctx
        params.n_batch = params.n_ubatch = placement.n_batch
        # A recurrent model gets no scratch sequences for trie branches, as each would need its own recurrent state.
        params.n_seq_max = placement.n_sequences if weights.is_recurrent(model) else placement.n_seq_max
        params.swa_full = placement.swa_cache_cells == placement.n_ctx
        params.n_outputs_max = max(placement.max_outputs, params.n_seq_max)  # llama.cpp needs one output per sequence
        if pooled:  # every token is then an output
            params.embeddings, params.pooling_type = True, llama_cpp.LLAMA_POOLING_TYPE_LAST
            params.n_outputs_max = max(placement.n_batch, params.n_seq_max)
        params.type_k = params.type_v = _KV_TYPES[placement.kv_cache]
        params.n_threads = params.n_threads_batch = num_threads
        # Separate KV streams would each reserve the full context, and would fork by a deferred copy.
        params.kv_unified = True
        params.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
            if placement.flash_attention
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        # With op_offload, llama.cpp would also reserve VRAM for an LM head that stays in host memory.
        params.op_offload = placement.streams_weights
        params.no_perf = True
        self.forward_passes = self.graphs_reused = 0
        self._scratch_sequence_ids = range(placement.n_sequences, params.n_seq_max)
        self.max_trie_branches = 1 + len(self._scratch_sequence_ids)
        self._model = model
        self._placement = placement
        self._is_hybrid = llama_cpp.llama_model_is_hybrid(model)
        self._is_recurrent = llama_cpp.llama_model_is_recurrent(model)
        self._label_token_ids = np.asarray(label_token_ids)
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._head = head
        self.pooled = pooled
        self._hidden_state_layer: int | None = llama_cpp.llama_model_n_layer(model) - 1 if hidden_states else None
        self.hidden_size: int = llama_cpp.llama_model_n_embd(model)
        self._label_logits_scope = kernels.create_scope(label_token_ids)
        self._all_logits_scope = kernels.create_scope()
        self._kernels = kernels
        bind_function = backend.bind_gil_holding_function
        self._get_perf_data = bind_function("llama_perf_context", llama_cpp.llama_perf_context_data, _POINTER)
        self._seq_rm = bind_function("llama_memory_seq_rm", _BOOL, _POINTER, _INT, _INT, _INT)
        self._seq_cp = bind_function("llama_memory_seq_cp", None, _POINTER, _INT, _INT, _INT, _INT)
        self._get_logits_ith = bind_function("llama_get_logits_ith", _FLOAT_POINTER, _POINTER, _INT)
        self._get_hidden_state_ith = bind_function("llama_get_embeddings_nextn_ith", _FLOAT_POINTER, _POINTER, _INT)
        self._copy_hidden_states_from_gpu = bind_function(
            "llama_get_embeddings_nextn_rows", _BOOL, _POINTER, _INT64, _INT64, _POINTER
        )
        self._get_layer_inputs = bind_function(
            "llama_get_embeddings_layer_inp", _FLOAT_POINTER, _POINTER, ctypes.c_uint32
        )
        # On Arm, ggml multiplies rows in pairs if a thread gets an even number, so the thread count affects rounding.
        adaptive_threads = num_threads > 1 and not placement.gpu_layers and is_supported_platform()
        self._thread_controller = ThreadController(num_threads) if adaptive_threads else None
        self._snapshot_allocator = SnapshotAllocator(num_threads)
        self._create_context()

    def _create_context(self) -> None:
        self._context: Any = llama_cpp.llama_init_from_model(self._model, self._params)
        if not self._context:
            raise MemoryError(backend.pop_errors())
        self._memory: Any = llama_cpp.llama_get_memory(self._context)
        self._mixed_batch = MixedBatch(self._context)
        self._context_reuse_count = 0  # llama.cpp's n_reused after the last pass; it restarts at 0 in a new context
        self._hidden_states_on_gpu = False
        if self._hidden_state_layer is not None:
            llama_cpp.llama_set_embeddings_layer_inp(self._context, self._hidden_state_layer, True)
        if self._head is not None and not self.pooled:
            llama_cpp.llama_set_embeddings_nextn(self._context, True, False)
            # Otherwise every token's hidden state is copied to the host, although only one per prompt is read.
            if self._placement.gpu_layers:
                self._hidden_states_on_gpu = llama_cpp.llama_set_embeddings_nextn_dev(self._context, True)
        # The calls above make the next llama_decode reallocate its compute buffer, and it aborts if that fails.
        num_extra_outputs = (self._head is not None) + (self._hidden_state_layer is not None)
        extra_bytes = 2 * num_extra_outputs * self._placement.n_batch * self.hidden_size * ctypes.sizeof(ctypes.c_float)
        if (
            extra_bytes
            and self._placement.gpu_layers
            and min(map(devices.get_free_vram, self._placement.tensor_split)) < extra_bytes
        ):
            self._free_context()
            raise MemoryError(f"not enough free VRAM for the hidden states, which need {extra_bytes} bytes")

    def _free_context(self) -> None:
        if self._context:
            self._mixed_batch.close()
            llama_cpp.llama_free(self._context)
        self._context = None

    def close(self) -> None:
        self._snapshot_allocator.close()
        self._free_context()

    def warm_up(self) -> None:
        """Run the largest batch once, so that insufficient VRAM raises MemoryError at load time."""
        num_sequences = self._placement.n_sequences
        tokens_per_sequence = max(1, min(self._placement.n_batch, self._placement.n_ctx) // num_sequences)
        token_ids = np.zeros(tokens_per_sequence, dtype=np.int64)
        chunks = [Chunk(sequence_id, token_ids, 0, needs_output=True) for sequence_id in range(num_sequences)]
        self._evaluate_chunks(chunks)
        llama_cpp.llama_memory_clear(self._memory, False)

    def clear(self, sequence_id: int) -> None:
        self._seq_rm(self._memory, sequence_id, -1, -1)

    def truncate(self, sequence_id: int, position: int) -> None:
        self._seq_rm(self._memory, sequence_id, position, -1)

    def copy(self, source_id: int, target_id: int) -> None:
        self._seq_cp(self._memory, source_id, target_id, -1, -1)

    def save(self, sequence_id: int) -> Snapshot:
        snapshot = self._snapshot_allocator.allocate(llama_cpp.llama_state_seq_get_size(self._context, sequence_id))
        if not llama_cpp.llama_state_seq_get_data(self._context, as_pointer(snapshot), snapshot.size, sequence_id):
            raise RuntimeError(f"saving sequence {sequence_id} failed: {backend.pop_errors()}")
        return snapshot

    def restore(self, sequence_id: int, snapshot: Snapshot) -> None:
        if not llama_cpp.llama_state_seq_set_data(self._context, as_pointer(snapshot), snapshot.size, sequence_id):
            raise RuntimeError(f"restoring sequence {sequence_id} failed: {backend.pop_errors()}")

    def run(self, chunks: Sequence[Chunk]) -> list[PromptOutput | None]:
        try:
            return self._score_continuations(chunks) if chunks[0].continuations else self._evaluate_chunks(chunks)
        except MemoryError as oom_error:
            # After a failed allocation ggml treats its freed buffers as valid, so the context must be recreated.
            self._free_context()
            try:
                self._create_context()
            except MemoryError as error:
                raise RuntimeError(f"out of memory, and recreating the context failed: {error}") from error
            raise SequencesLostError(oom_error) from oom_error

    def _evaluate_chunks(self, chunks: Sequence[Chunk]) -> list[PromptOutput | None]:
        ends = itertools.accumulate(chunk.size for chunk in chunks)
        last_indices = [end - 1 - chunk.padding for chunk, end in zip(chunks, ends, strict=True)]
        output_indices = [
            last_index
            for chunk, last_index in zip(chunks, last_indices, strict=True)
            if chunk.needs_output and (self._head is None or chunk.is_warm_up)
        ]
        if self.pooled:
            output_indices = list(range(sum(chunk.size for chunk in chunks)))
        media_chunks = [media_input.media_chunk for chunk in chunks for media_input in chunk.media_inputs]
        batch: TokenBatch | MixedBatch
        if media_chunks:
            batch = self._mixed_batch
            for chunk in chunks:
                batch.add_chunk(chunk)
            for index in output_indices:
                batch.set_output(index)
        else:
            batch = TokenBatch(chunks, output_indices)
        with self._all_logits_scope if any(chunk.is_warm_up for chunk in chunks) else self._label_logits_scope:
            lengths = {chunk.sequence_id: chunk.size for chunk in chunks}
            self._decode(batch, lengths, causal=all(media_chunk.causal for media_chunk in media_chunks))
        self._advance_sliding_windows(chunk.sequence_id for chunk in chunks if not chunk.needs_output)
        return [
            self._read_output(chunk, last_index) if chunk.needs_output else None
            for chunk, last_index in zip(chunks, last_indices, strict=True)
        ]

    def _score_continuations(self, chunks: Sequence[Chunk]) -> list[PromptOutput | None]:
        """Evaluate chunks that each contain a continuation trie."""
        scores: list[list[NDArray[np.float32]]] = [[] for _ in chunks]
        hidden_states: list[NDArray[np.float32] | None] = [None for _ in chunks]
        for batch in iter_continuation_batches(chunks, self._scratch_sequence_ids, self._placement.max_outputs):
            self._decode_continuations(batch)
            for index, (chunk_index, node, _, _, normalized) in enumerate(batch.tokens):
                logits = self._read_logits(index)
                log_normalizer = _compute_logsumexp(logits) if normalized else 0.0
                scores[chunk_index].append(logits[node.target_token_ids] - log_normalizer)
                if node.depth == 0:
                    hidden_states[chunk_index] = self._read_layer_input(index)
            self._advance_sliding_windows(
                {chunks[token.chunk_index].sequence_id for token in batch.tokens if token.node.depth >= MAX_TRIE_NODES}
            )
        return [
            PromptOutput(np.concatenate(node_scores), hidden_state=hidden_state)
            for node_scores, hidden_state in zip(scores, hidden_states, strict=True)
        ]

    def _decode_continuations(self, batch: ContinuationBatch) -> None:
        tokens = batch.tokens
        for source_id, scratch_id in batch.forks:
            self.copy(source_id, scratch_id)
        for token in tokens:
            index = self._mixed_batch.add_token(token.sequence_ids, token.node.token_id, token.position)
            self._mixed_batch.set_output(index)
        target_token_ids = sorted({token_id for token in tokens for token_id in token.node.target_token_ids})
        needs_all_logits = any(token.normalized for token in tokens)
        with self._all_logits_scope if needs_all_logits else self._kernels.create_scope(target_token_ids):
            self._decode(self._mixed_batch, Counter(token.sequence_ids[0] for token in tokens), causal=True)
        for _, scratch_id in batch.forks:
            self.clear(scratch_id)

    def _advance_sliding_windows(self, sequence_ids: Iterable[int]) -> None:
        """Drop the KV cells outside the sliding window for `sequence_ids`, which have advanced and will continue."""
        if self._params.swa_full:
            return
        for sequence_id in sequence_ids:
            drop_stale_cells(self._context, self._placement, sequence_id)

    def _decode(self, batch: TokenBatch | MixedBatch, lengths: dict[int, int], *, causal: bool) -> None:
        """Evaluate `batch` and wait for it. `lengths` maps each sequence id to its token count, in batch order."""
        if not causal:
            llama_cpp.llama_set_causal_attn(self._context, False)
        controller = self._thread_controller
        with controller.measure_pass() if controller else nullcontext(self._params.n_threads) as num_threads:
            if num_threads != self._params.n_threads:
                self._params.n_threads = self._params.n_threads_batch = num_threads
                llama_cpp.llama_set_n_threads(self._context, num_threads, num_threads)
            status = batch.decode(self._context)
        if not causal:
            llama_cpp.llama_set_causal_attn(self._context, True)
        if status == _OUT_OF_MEMORY:
            raise MemoryError(backend.pop_errors())
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {backend.pop_errors()}")
        # GPU decoding is asynchronous, and the reads that follow hold the GIL, so wait here with the GIL released.
        llama_cpp.llama_synchronize(self._context)
        self.forward_passes += self._count_passes(lengths, causal=causal)
        reuse_count = self._get_perf_data(self._context).n_reused
        self.graphs_reused += reuse_count - self._context_reuse_count
        self._context_reuse_count = reuse_count

    def _count_passes(self, lengths: dict[int, int], *, causal: bool) -> int:
        """Count the micro-batches that llama.cpp splits a batch into, following the rules in llama-batch.cpp."""
        if not (self._is_hybrid or self._is_recurrent):
            return 1
        if not causal:
            return len(lengths)
        if self._is_recurrent:  # only sequences with consecutive ids share a micro-batch
            sequence_ids = list(lengths)
            return sum(sequence_id - 1 not in sequence_ids[:index] for index, sequence_id in enumerate(sequence_ids))
        return len(set(lengths.values()))

    def _read_output(self, chunk: Chunk, index: int) -> PromptOutput:
        if self.pooled:
            width = llama_cpp.llama_model_n_embd_out(self._model)
            embedding = _as_float_array(llama_cpp.llama_get_embeddings_seq(self._context, chunk.sequence_id), width)
            logits = embedding.copy() if self._head is None else self._head.compute_logits(embedding)
            # There are no logits for the rest of the vocabulary, so the logsumexp covers only `logits`.
            return PromptOutput(logits, _compute_logsumexp(logits), self._read_layer_input(index))
        if self._head is None:
            logits = self._read_logits(index)[self._label_token_ids]
        else:
            logits = self._head.compute_logits(self._read_final_hidden_state(index, self._head.rows.shape[1]))
        logsumexp = _compute_logsumexp(self._read_logits(index)) if chunk.is_warm_up else 0.0
        return PromptOutput(logits, logsumexp, self._read_layer_input(index))

    def _read_logits(self, index: int) -> NDArray[np.float32]:
        return _as_float_array(self._get_logits_ith(self._context, index), self._vocabulary_size)

    def _read_layer_input(self, index: int) -> NDArray[np.float32] | None:
        if self._hidden_state_layer is None:
            return None
        pointer = self._get_layer_inputs(self._context, self._hidden_state_layer)
        return _as_float_array(pointer, (index + 1) * self.hidden_size)[-self.hidden_size :].copy()

    def _read_final_hidden_state(self, index: int, width: int) -> NDArray[np.float32]:
        if not self._hidden_states_on_gpu:
            return _as_float_array(self._get_hidden_state_ith(self._context, index), width)
        hidden_state = np.empty(width, dtype=np.float32)
        if not self._copy_hidden_states_from_gpu(self._context, index, 1, hidden_state.ctypes.data):
            raise RuntimeError(f"llama_get_embeddings_nextn_rows returned no hidden state for index {index}")
        return hidden_state


def _compute_logsumexp(logits: NDArray[np.float32]) -> float:
    max_logit = logits.max()
    return float(max_logit + np.log(np.exp(logits - max_logit).sum()))


def _as_float_array(pointer: Any, count: int) -> NDArray[np.float32]:
    return np.ctypeslib.as_array(pointer, (count,))
