"""Chunk boundaries: the offsets where a prompt can be split with bit-identical output, and where it must be split.

A segment is a run of text, a media chunk or a continuation trie. See `Prompt.find_segment`.
"""

from jev_gguf.engine.prompt import MIN_CHUNK_TOKENS, ContinuationTrie, Prompt


def round_down_to_boundary(prompt: Prompt, offset: int) -> int:
    """Return the last chunk boundary <= `offset`: a segment's start, or at least MIN_CHUNK_TOKENS from both its ends.

    A segment that is too short to split is always evaluated as one chunk, so its output is also bit-identical.
    """
    begin, end, part = prompt.find_segment(min(offset, len(prompt) - 1))
    boundary = min(offset, end - MIN_CHUNK_TOKENS)
    return boundary if boundary >= begin + MIN_CHUNK_TOKENS and (part is None or part.splittable) else begin


def is_chunk_boundary(prompt: Prompt, offset: int) -> bool:
    return round_down_to_boundary(prompt, offset) == offset


def find_max_chunk_end(prompt: Prompt, start: int, *, supports_mixed_batch: bool) -> int:
    """Return the maximum end of a chunk that begins at `start`.

    That is its segment's end or, with `supports_mixed_batch`, the start of the next unsplittable segment.
    """
    _, end, part = prompt.find_segment(start)
    if not supports_mixed_batch or (part is not None and not part.splittable):
        return end
    non_causal_offsets = (
        offset for offset, media_chunk in prompt.media_chunks if offset > start and not media_chunk.splittable
    )
    return next(non_causal_offsets, prompt.continuations_start)


def get_max_chunk_length(token_budget: int, max_tokens: int) -> int:
    """Return 1.5 * `token_budget`, at most `max_tokens`, so that a short remainder needs no separate forward pass."""
    return min(max_tokens, token_budget + token_budget // 2)


def find_chunk_end(prompt: Prompt, start: int, target_offset: int, token_budget: int, max_tokens: int) -> int:
    """Return the end of the next chunk from `start` toward `target_offset`, or `start` if no chunk fits.

    The chunk has about `token_budget` tokens, and at most `max_tokens`.
    """
    _, segment_end, part = prompt.find_segment(start)
    if isinstance(part, ContinuationTrie):  # the runner splits a long continuation into several passes
        return target_offset
    unsplittable = part is not None and not part.splittable
    if target_offset - start <= (max_tokens if unsplittable else get_max_chunk_length(token_budget, max_tokens)):
        return target_offset
    boundary = round_down_to_boundary(prompt, max(start, min(start + token_budget, target_offset - MIN_CHUNK_TOKENS)))
    return boundary if boundary >= min(start + MIN_CHUNK_TOKENS, segment_end) else start
