"""A fake runner that validates every call against llama.cpp's rules, and helpers for stepping a scheduler over it."""

import hashlib
import zlib
from concurrent.futures import Future

import numpy as np

from jev_gguf.engine.continuations import Continuations
from jev_gguf.engine.costs import CostModel, Costs
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prompt import MediaChunk, Prompt, PromptOutput
from jev_gguf.engine.request import EngineRequest
from jev_gguf.engine.runner import SequencesLostError
from jev_gguf.engine.scheduler import Scheduler

SERIAL = EngineLimits(policy="serial", max_sequences=1, kv_capacity=4096, max_batch_tokens=32, max_trie_branches=3)
BATCHED = EngineLimits(
    policy="batched",
    max_sequences=4,
    kv_capacity=4096,
    max_batch_tokens=256,
    needs_equal_lengths=True,
    supports_mixed_batch=True,
)
SMALL_KV_CACHE = EngineLimits(
    policy="batched",
    max_sequences=6,
    kv_capacity=260,
    max_batch_tokens=64,
    needs_equal_lengths=True,
    supports_mixed_batch=True,
)
NO_MIXED_BATCH = EngineLimits(
    policy="batched", max_sequences=4, kv_capacity=4096, max_batch_tokens=256, needs_equal_lengths=True
)
ATTENTION_ONLY = EngineLimits(
    policy="batched",
    max_sequences=5,
    kv_capacity=400,
    max_batch_tokens=128,
    supports_seq_rm=True,
    supports_mixed_batch=True,
    max_trie_branches=3,
)
COSTS = Costs.from_token_counts(forward_overhead=32, save=64, restore=32)


def compute_checksum(token_ids):
    return np.array([zlib.crc32(np.asarray(token_ids, dtype=np.int64).tobytes())], dtype=np.float64)


class FakeRunner:
    """Each sequence is a list of KV cells, and each output is a checksum of the sequence's token ids."""

    def __init__(self, limits):
        self.limits = limits
        self.sequences = [[] for _ in range(limits.max_sequences)]
        self.batches = []
        self.forward_passes = self.graphs_reused = 0
        self.last_graph = None
        self.fork_lengths = []  # the length of each sequence that was saved or copied
        self.should_raise_oom = lambda: False

    def clear(self, sequence_id):
        self.sequences[sequence_id] = []

    def truncate(self, sequence_id, position):
        assert self.limits.supports_seq_rm and 0 < position < len(self.sequences[sequence_id])
        del self.sequences[sequence_id][position:]

    def copy(self, source_id, target_id):
        assert self.sequences[source_id] and not self.sequences[target_id]
        self.fork_lengths.append(len(self.sequences[source_id]))
        self.sequences[target_id] = list(self.sequences[source_id])

    def save(self, sequence_id):
        self.fork_lengths.append(len(self.sequences[sequence_id]))
        return np.array([cell[0] for cell in self.sequences[sequence_id]], dtype=np.int64).view(np.uint8)

    def restore(self, sequence_id, snapshot):
        assert not self.sequences[sequence_id]
        self.sequences[sequence_id] = [[value] for value in snapshot.view(np.int64)]
        self.check_kv_capacity()

    def run(self, chunks):
        self.check_batch(chunks)
        if self.should_raise_oom():
            self.sequences = [[] for _ in self.sequences]
            raise SequencesLostError
        self.record_pass(chunks)
        outputs = []
        for chunk in chunks:
            kv_cells = self.sequences[chunk.sequence_id]
            offset_in_image = max([0, *(-media_input.offset for media_input in chunk.media_inputs)])
            assert chunk.position + offset_in_image == len(kv_cells)
            kv_cells += [[value] for value in chunk.token_ids]
            outputs.append(
                PromptOutput(compute_checksum([cell[0] for cell in kv_cells])) if chunk.needs_output else None
            )
            kv_cells += [[0] for _ in range(chunk.padding)]
        self.check_kv_capacity()
        return outputs

    def check_batch(self, chunks):
        assert len({chunk.sequence_id for chunk in chunks}) == len(chunks)
        assert sum(chunk.size for chunk in chunks) <= self.limits.max_batch_tokens
        assert all(chunk.needs_output or not chunk.padding for chunk in chunks)
        if any(chunk.continuations for chunk in chunks):
            assert all(
                np.array_equal(chunk.token_ids, chunk.continuations.token_ids) and not chunk.padding for chunk in chunks
            )
            return
        assert not self.limits.needs_equal_lengths or len({chunk.size for chunk in chunks}) == 1
        kinds = set()
        for chunk in chunks:
            is_image_token = np.zeros(chunk.size, bool)
            for offset, media_chunk, _ in chunk.media_inputs:
                begin, end = max(offset, 0), min(offset + media_chunk.size, len(chunk.token_ids))
                assert np.array_equal(chunk.token_ids[begin:end], media_chunk.token_ids[begin - offset : end - offset])
                assert media_chunk.causal or end - begin == media_chunk.size == chunk.size
                is_image_token[begin:end] = True
                kinds.add("causal" if media_chunk.causal else "non-causal")
            assert np.array_equal(is_image_token[: len(chunk.token_ids)], chunk.token_ids < 0)
            kinds |= set() if is_image_token.all() else {"text"}
        assert len(kinds) == 1 or (self.limits.supports_mixed_batch and kinds == {"text", "causal"})

    def record_pass(self, chunks):
        """Like llama.cpp, reuse the graph if the sequences, token count, output count and KV length are unchanged."""
        size = sum(chunk.size for chunk in chunks)
        graph = (
            sorted(chunk.sequence_id for chunk in chunks),
            size,
            sum(chunk.needs_output for chunk in chunks),
            sum(int((chunk.token_ids < 0).sum()) for chunk in chunks),
            (self.count_used_cells() + size - 1) // 256,
        )
        self.forward_passes += 1
        self.graphs_reused += graph == self.last_graph
        self.last_graph = graph
        self.batches.append(chunks)

    def count_used_cells(self):
        return len({id(cell) for kv_cells in self.sequences for cell in kv_cells})

    def check_kv_capacity(self):
        assert self.count_used_cells() <= self.limits.kv_capacity


def make_token_ids(seed, count):
    return np.random.default_rng(seed).integers(1, 50_000, count)


def make_media_chunk(name, size, encode=None, causal=True):
    def encode_immediately():
        future = Future()
        future.set_result(np.zeros((size, 1), np.float32))
        return future

    return MediaChunk(hashlib.sha256(name.encode()).digest(), size, size, None, causal, encode or encode_immediately)


def create_scheduler(limits, cache_bytes=2**30, costs=COSTS):
    runner = FakeRunner(limits)
    cost_model = CostModel(costs if limits.batched else Costs.from_token_counts())
    return Scheduler(runner, limits, cost_model, cache_bytes, wake=lambda: None), runner


def submit_request(scheduler, state, *questions, cache_breakpoints=()):
    request = EngineRequest([Prompt(state, question, cache_breakpoints=cache_breakpoints) for question in questions])
    scheduler.add(request)
    return request


def run_until_idle(scheduler):
    for _ in range(5000):
        if not scheduler.step():
            return
    raise AssertionError("the scheduler makes no progress")


def assert_uncached_outputs(request):
    """Assert that `request` has the outputs that its prompts would produce without a cache."""
    expected = [compute_checksum(np.concatenate([prompt.prefix, prompt.suffix])) for prompt in request.prompts]
    assert [output.logits for output in request.future.result(0).outputs] == expected


def make_random_request(rng, limits):
    parts, media_chunks = [make_token_ids(0, 12)], []
    for _ in range(rng.randrange(4)):
        if rng.random() < 0.25:
            kind = rng.randrange(3)
            media_chunks.append((sum(map(len, parts)), make_media_chunk(str(kind), (4, 20, 30)[kind], causal=kind < 2)))
            parts.append(media_chunks[-1][1].token_ids)
        parts.append(make_token_ids(rng.randrange(3), rng.choice([1, 3, 9, 30])))
    prefix = np.concatenate(parts)
    cache_breakpoints = (12, max(12, len(prefix) - 16), len(prefix))
    suffixes = [make_token_ids(rng.randrange(4), rng.choice([2, 10, 25])) for _ in range(rng.randint(1, 6))]
    cache_scope = rng.choice([b"", b"", b"a" * 32, b"b" * 32])
    prompts = [
        Prompt(prefix, suffix, tuple(media_chunks), cache_breakpoints, cache_scope=cache_scope, shared_length=12)
        for suffix in suffixes
    ]
    if rng.random() < 0.2:
        continuations = [[rng.randint(1, 3) for _ in range(rng.randint(1, 4))] for _ in range(rng.randint(1, 6))]
        prompts += Continuations(prompts.pop(), continuations, limits).prompts
    return EngineRequest(prompts)
