"""The engine's input and output types. They are token-level, and independent of the API and the prompt format."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# One entry per KV cell: a token id, or a negative placeholder id for an image token or a continuation trie node.
type TokenIds = NDArray[np.int64]
type Embeddings = NDArray[np.float32]

# ggml's CPU backend uses different matmul kernels for fewer than 8 rows, and they round differently.
MIN_CHUNK_TOKENS = 8


class MediaEncoder(Protocol):
    def __call__(self, cache_scope: bytes = b"") -> Future[Embeddings]:
        """Start encoding a media chunk. The result is shared only between callers with the same `cache_scope`."""


@dataclass(frozen=True, eq=False)
class MediaChunk:
    """Consecutive tokens whose embeddings come from the vision encoder: an image, a tile, or a pair of frames."""

    digest: bytes  # SHA-256 of the pixels and their layout
    size: int  # in tokens
    num_positions: int  # how far it advances the position; less than `size` with M-RoPE
    mrope_positions: NDArray[np.int32] | None  # each token's four M-RoPE positions, relative to the chunk's start
    causal: bool  # if false, attention within the chunk is bidirectional, so it cannot be split
    encode: MediaEncoder

    @property
    def token_ids(self) -> TokenIds:
        return _make_placeholder_ids(self.digest, self.size)

    @property
    def splittable(self) -> bool:
        return self.causal


class TrieNode(NamedTuple):
    token_id: int
    depth: int  # position relative to the root's
    branch_ids: list[int]  # the branches that contain this node
    target_token_ids: list[int]  # the next tokens whose log-probabilities are read at this node


@dataclass(frozen=True, eq=False)
class ContinuationTrie:
    """Continuations to score; see continuations.py. The output's `logits` cover each node's targets, in node order."""

    digest: bytes
    nodes: tuple[TrieNode, ...]  # parents before children
    num_branches: int
    normalized: bool  # if true, the output has log-probabilities; if false, raw logits, computed for the targets only

    splittable = False

    @property
    def size(self) -> int:
        return len(self.nodes)

    @property
    def token_ids(self) -> TokenIds:
        return _make_placeholder_ids(self.digest, self.size)


# One part of an image's or video's expansion in a prompt: model-specific text, token ids, or a media chunk.
type PromptPart = str | TokenIds | MediaChunk


@dataclass(frozen=True, eq=False)
class Prompt:
    """The tokens are `prefix` followed by `suffix`. Prompts can share one `prefix` array to save memory."""

    prefix: TokenIds
    suffix: TokenIds
    media_chunks: tuple[tuple[int, MediaChunk], ...] = ()  # (offset, chunk), sorted by offset
    cache_breakpoints: tuple[int, ...] = ()  # offsets where later prompts are likely to diverge from this one
    # The load-time warm-up: it has the lowest priority, is not in `Scheduler.tokens_computed`, and gets a `logsumexp`.
    is_warm_up: bool = False
    continuations: ContinuationTrie | None = None  # its placeholder ids are at the end of `suffix`
    cache_scope: bytes = b""  # tokens after `shared_length` are shared only with prompts of the same scope
    shared_length: int = 0  # leading tokens that are shared across cache scopes

    def __len__(self) -> int:
        return len(self.prefix) + len(self.suffix)

    @property
    def continuations_start(self) -> int:
        """The offset where the text and images end."""
        return len(self) - (self.continuations.size if self.continuations else 0)

    def find_media_chunks(self, start: int, stop: int) -> list[tuple[int, MediaChunk]]:
        """Return the media chunks that overlap the offsets [start, stop)."""
        return [
            (offset, media_chunk)
            for offset, media_chunk in self.media_chunks
            if start < offset + media_chunk.size and offset < stop
        ]

    def get_position(self, offset: int) -> int:
        """Return the position of the token at `offset`, or the start position of the media chunk that contains it."""
        skipped_positions = 0
        for start, media_chunk in self.media_chunks:
            if offset < start + media_chunk.size:
                return min(offset, start) - skipped_positions
            skipped_positions += media_chunk.size - media_chunk.num_positions
        return offset - skipped_positions

    def find_segment(self, offset: int) -> tuple[int, int, MediaChunk | ContinuationTrie | None]:
        """Return (start, end, part) of the media chunk, continuation trie or text run that contains `offset`."""
        begin, end = 0, self.continuations_start
        if self.continuations and offset >= end:
            return end, len(self), self.continuations
        if not self.media_chunks:
            return begin, end, None
        for start, media_chunk in self.media_chunks:
            if offset < start:
                end = start
                break
            begin = start + media_chunk.size
            if offset < begin:
                return start, begin, media_chunk
        for boundary in self._extra_segment_boundaries:
            if begin < boundary < end:
                begin, end = (boundary, end) if boundary <= offset else (begin, boundary)
        return begin, end, None

    @cached_property
    def _extra_segment_boundaries(self) -> list[int]:
        """The first and last `cache_breakpoints`, if too close to a media chunk to be ordinary chunk boundaries."""
        return [
            breakpoint_offset
            for breakpoint_offset in self.cache_breakpoints[:1] + self.cache_breakpoints[-1:]
            if any(
                start - MIN_CHUNK_TOKENS < breakpoint_offset < start + media_chunk.size + MIN_CHUNK_TOKENS
                for start, media_chunk in self.media_chunks
            )
        ]


class PromptOutput(NamedTuple):
    logits: NDArray[np.float32]  # one per label (an answer token, such as "A"), or per target of the continuation trie
    logsumexp: float = 0.0  # over the entire vocabulary; computed for `is_warm_up` prompts, to get the labels' mass
    hidden_state: NDArray[np.float32] | None = None  # the last layer's input, if the runner has `hidden_states` enabled


@dataclass(frozen=True)
class RequestOutput:
    outputs: list[PromptOutput]
    tokens_computed: int


class MediaInput(NamedTuple):
    """A media chunk that overlaps a `Chunk`, with its embeddings."""

    offset: int  # relative to the `Chunk`'s first token; negative if the `Chunk` starts inside the media chunk
    media_chunk: MediaChunk
    embeddings: Embeddings  # of the entire media chunk


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence that are evaluated in one batch."""

    sequence_id: int
    token_ids: TokenIds
    position: int  # of the first token, or of the start of the media chunk that contains it
    needs_output: bool  # true for a prompt's last chunk
    is_warm_up: bool = False
    media_inputs: tuple[MediaInput, ...] = field(default=(), repr=False)
    continuations: ContinuationTrie | None = None  # if set, the chunk contains nothing else
    padding: int = 0  # padding tokens after the token whose output is read

    @property
    def size(self) -> int:
        return len(self.token_ids) + self.padding


def _make_placeholder_ids(digest: bytes, size: int) -> TokenIds:
    """Repeat `digest` as `size` negative ids, so that comparing token ids compares content."""
    return np.resize(np.frombuffer(digest, dtype=np.int64) | np.int64(-(2**63)), size)


def count_common_prefix(a: TokenIds, b: TokenIds) -> int:
    count = min(len(a), len(b))
    mismatch_index = (a[:count] != b[:count]).tobytes().find(1)  # three times as fast as argmax() plus any()
    return count if mismatch_index < 0 else mismatch_index
