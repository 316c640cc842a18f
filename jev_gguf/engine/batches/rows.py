"""Batch rows and plans, and their conversion to the runner's chunks."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jev_gguf.engine.prefixes import tree
from jev_gguf.engine.prefixes.split_points import SplitPoint
from jev_gguf.engine.prefixes.tree import Node
from jev_gguf.engine.prompt import Chunk, ContinuationTrie, MediaInput, Prompt
from jev_gguf.engine.request import EngineRequest


class RowKind(enum.Enum):
    """All rows of a batch have the same kind."""

    TEXT = enum.auto()  # includes causal images if `supports_mixed_batch`
    CAUSAL_IMAGE = enum.auto()
    NON_CAUSAL_IMAGE = enum.auto()  # bidirectional attention, which needs a different attention mask
    CONTINUATIONS = enum.auto()

    @classmethod
    def from_prompt(cls, prompt: Prompt, offset: int, *, supports_mixed_batch: bool) -> RowKind:
        part = prompt.find_segment(offset)[2]
        if isinstance(part, ContinuationTrie):
            return cls.CONTINUATIONS
        if part is not None and not part.causal:
            return cls.NON_CAUSAL_IMAGE
        return cls.TEXT if part is None or supports_mixed_batch else cls.CAUSAL_IMAGE


@dataclass(eq=False, slots=True)
class BatchRow:
    """A runnable prompt's tokens from `start_node` to `split_point`."""

    request: EngineRequest
    prompt: Prompt
    kind: RowKind
    start_node: Node
    leaf: Node
    split_point: SplitPoint
    num_duplicates: int = 0  # other prompts with the same tokens up to `split_point`; each needs a sequence after it

    @property
    def length(self) -> int:
        return self.split_point.offset - self.start_node.end

    @property
    def is_last_chunk(self) -> bool:
        return self.split_point.offset == self.leaf.end

    @property
    def can_be_padded(self) -> bool:
        """True for a prompt's last text chunk. In earlier ones, padding would corrupt the sequence for later chunks."""
        return self.is_last_chunk and self.kind is RowKind.TEXT

    @property
    def num_image_tokens(self) -> int:
        start, stop = self.start_node.end, self.split_point.offset
        media_chunks = self.prompt.find_media_chunks(start, stop)
        return sum(min(offset + media_chunk.size, stop) - max(offset, start) for offset, media_chunk in media_chunks)

    def to_chunk(self, sequence_id: int, end_node: Node, padding: int) -> Chunk:
        """Build the chunk from `start_node` to `end_node`. Its images must already be encoded."""
        prompt, start = self.prompt, self.start_node.end
        media_inputs = tuple(
            MediaInput(offset - start, media_chunk, self.request.embedding_futures[media_chunk.digest].result())
            for offset, media_chunk in prompt.find_media_chunks(start, end_node.end)
        )
        return Chunk(
            sequence_id=sequence_id,
            token_ids=tree.get_tokens_between(self.start_node, end_node),
            position=prompt.get_position(start),
            needs_output=end_node is self.leaf,
            is_warm_up=prompt.is_warm_up,
            media_inputs=media_inputs,
            continuations=prompt.continuations if self.kind is RowKind.CONTINUATIONS else None,
            padding=padding,
        )


class BatchShape(NamedTuple):
    """The dimensions under the scheduler's control that must match for llama.cpp to reuse the previous graph."""

    num_rows: int
    num_tokens: int  # including padding
    num_image_tokens: int


class BatchPlan(NamedTuple):
    rows: list[BatchRow]
    width: int  # maximum tokens per row; longer rows are split
    shape: BatchShape | None = None  # padding target, used if enough sequences and KV cells are free
    extra_cost_tokens: float = 0.0  # estimated cost in excess of the best batch with a rebuilt graph

    @property
    def num_tokens(self) -> int:
        return sum(min(row.length, self.width) for row in self.rows)


def make_padding_chunk(sequence_id: int, padding: int) -> Chunk:
    """Build a padding-only row. It requests an output like the other rows, as graph reuse needs the same count."""
    return Chunk(sequence_id, np.zeros(1, dtype=np.int64), 0, needs_output=True, padding=padding)
