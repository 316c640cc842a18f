"""Packing continuation tries into batches.

A trie's first branch uses its prompt's sequence, and each other branch uses a scratch sequence forked from it. A node
is added to the sequence of every branch that contains it, so it attends only to its ancestors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jev_gguf.engine.prompt import Chunk, TrieNode


class ContinuationToken(NamedTuple):
    chunk_index: int  # index in `chunks`
    node: TrieNode
    sequence_ids: list[int]
    position: int
    normalized: bool  # the trie's `ContinuationTrie.normalized`


@dataclass
class ContinuationBatch:
    forks: list[tuple[int, int]] = field(default_factory=list)  # (source id, scratch id); live only for this batch
    tokens: list[ContinuationToken] = field(default_factory=list)


def iter_continuation_batches(
    chunks: Sequence[Chunk], scratch_ids: range, max_tokens: int
) -> Iterator[ContinuationBatch]:
    """Pack as many tries into each batch as fit. A trie larger than `max_tokens` has one branch, and spans batches."""
    batch = ContinuationBatch()
    for index, chunk in enumerate(chunks):
        trie = chunk.continuations
        assert trie is not None
        tokens_fit = len(batch.tokens) + trie.size <= max_tokens
        if batch.tokens and not (tokens_fit and len(batch.forks) + trie.num_branches - 1 <= len(scratch_ids)):
            yield batch
            batch = ContinuationBatch()
        forked_ids = scratch_ids[len(batch.forks) :][: trie.num_branches - 1]
        batch.forks += [(chunk.sequence_id, sequence_id) for sequence_id in forked_ids]
        sequence_id_by_branch = [chunk.sequence_id, *forked_ids]
        for node in trie.nodes:
            if len(batch.tokens) == max_tokens:
                yield batch
                batch = ContinuationBatch()
            sequence_ids = [sequence_id_by_branch[branch] for branch in node.branch_ids]
            batch.tokens.append(
                ContinuationToken(index, node, sequence_ids, chunk.position + node.depth, trie.normalized)
            )
    yield batch
