"""Select the rows that share a forward pass.

For a hybrid (attention and recurrent) model, llama.cpp needs one forward pass per distinct sequence length in a batch,
so all rows are padded or split to the same width. With width=10:

    PREFIX+SUFFIX 1   ##########
    PREFIX+SUFFIX 2   #######...      a last chunk is right-padded; attention is causal, so the output is unchanged
    PREFIX 3          ##########|##   split, because padding would corrupt the sequence that later chunks continue
    PREFIX 4          ######          too short and not paddable, so it is deferred to a later batch

Every row is evaluated eventually, so the best width minimizes overhead per row: (forward overhead + padding) / rows.
An attention-only model evaluates a ragged batch in one pass.
"""

import bisect

from jev_gguf.engine.batches.rows import BatchPlan, BatchRow, RowKind
from jev_gguf.engine.chunking import find_chunk_end, is_chunk_boundary
from jev_gguf.engine.limits import EngineLimits

# Padding fraction allowed in a batch that takes all waiting rows, which also saves a scheduling step and thread wakeup.
MAX_LAST_BATCH_PADDING_RATIO = 0.2


def select_batch(rows: list[BatchRow], token_budget: int, limits: EngineLimits, overhead_tokens: float) -> BatchPlan:
    """Plan a batch of about `token_budget` tokens. The first of `rows` (in priority order) is always included."""
    if not rows:
        return BatchPlan([], 0)
    first_row = rows[0]
    if first_row.length > token_budget or len(rows) == 1:
        start, target_offset = first_row.start_node.end, first_row.split_point.offset
        end = find_chunk_end(first_row.prompt, start, target_offset, token_budget, limits.max_batch_tokens)
        return BatchPlan([first_row], end - start)
    if limits.needs_equal_lengths and first_row.kind is not RowKind.CONTINUATIONS:
        if plan := _try_batch_all_rows(rows, token_budget, limits):
            return plan
        return _find_best_padded_batch(first_row, rows[1:], token_budget, limits, overhead_tokens)
    return BatchPlan(select_first_fit(rows, token_budget, limits.max_sequences), token_budget)


def select_first_fit(rows: list[BatchRow], token_budget: int, max_rows: int) -> list[BatchRow]:
    selected: list[BatchRow] = []
    for row in rows:
        if row.length <= token_budget and len(selected) < max_rows:
            selected.append(row)
            token_budget -= row.length
    return selected


def sort_paddable_rows(rows: list[BatchRow]) -> list[BatchRow]:
    """Sort paddable rows by length. Ties put the highest priority last, because callers consume from the end."""
    return sorted((row for row in reversed(rows) if row.can_be_padded), key=lambda row: row.length)


def _try_batch_all_rows(rows: list[BatchRow], token_budget: int, limits: EngineLimits) -> BatchPlan | None:
    """Return a padded batch of all `rows`, unsplit, or None if it does not fit or needs too much padding."""
    plan = BatchPlan(rows, max(row.length for row in rows))
    padded_tokens = len(rows) * plan.width
    fits = padded_tokens <= token_budget and len(rows) <= limits.max_sequences
    can_equalize = all(row.can_be_padded or row.length == plan.width for row in rows)
    is_padding_acceptable = padded_tokens - plan.num_tokens <= MAX_LAST_BATCH_PADDING_RATIO * padded_tokens
    return plan if fits and can_equalize and is_padding_acceptable else None


def _find_best_padded_batch(
    first_row: BatchRow, other_rows: list[BatchRow], token_budget: int, limits: EngineLimits, overhead_tokens: float
) -> BatchPlan:
    paddable_rows = sort_paddable_rows(other_rows)
    paddable_lengths = [row.length for row in paddable_rows]
    unpaddable_rows = [row for row in other_rows if not row.can_be_padded]
    best_plan, best_key = BatchPlan([first_row], first_row.length), (overhead_tokens, -1)
    for width in sorted({row.length for row in (first_row, *other_rows) if row.length <= token_budget}):
        if not _can_fill_width(first_row, width) and not (first_row.can_be_padded and first_row.length < width):
            continue
        max_rows = min(token_budget // width, limits.max_sequences)
        rows = [first_row, *(row for row in unpaddable_rows if _can_fill_width(row, width))][:max_rows]
        total_overhead = overhead_tokens + max(0, width - first_row.length)
        for row in reversed(paddable_rows[: bisect.bisect_right(paddable_lengths, width)]):
            padding = width - row.length
            if len(rows) == max_rows or padding > total_overhead / len(rows):
                break
            rows.append(row)
            total_overhead += padding
        sort_key = total_overhead / len(rows), -len(rows)
        if sort_key < best_key:
            best_plan, best_key = BatchPlan(rows, width), sort_key
    return best_plan


def _can_fill_width(row: BatchRow, width: int) -> bool:
    """Return whether `row` has exactly `width` tokens, either as is or after one split."""
    if row.length == width:
        return True
    return (
        not row.is_last_chunk
        and width < row.length < 2 * width
        and is_chunk_boundary(row.prompt, row.start_node.end + width)
    )
