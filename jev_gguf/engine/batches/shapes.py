"""Pad a batch to the previous batch's shape, so that llama.cpp reuses its compute graph and CUDA replays it.

llama.cpp caches one graph. If rebuilding it costs more than the padding, the batch is padded to the cached shape:

    previous batch     next batch
    ##########         ########..
    #########.         ######....
    ##########         ..........      a padding-only row, in a free sequence

This applies only if every row is a prompt's last chunk, because padding would corrupt a sequence that continues later.
"""

import bisect
from collections.abc import Sequence

from jev_gguf.engine.batches.rows import BatchPlan, BatchRow, BatchShape
from jev_gguf.engine.batches.selection import select_first_fit, sort_paddable_rows
from jev_gguf.engine.costs import Costs
from jev_gguf.engine.limits import EngineLimits

MIN_GRAPH_BUILD_TOKENS = 8  # a smaller saving from graph reuse is within timing noise
# New shapes are rounded up to fit slightly longer rows, at a cost of up to this fraction of `graph_build_tokens`.
HEADROOM_RATIO = 0.25
# A shape is dropped after this many consecutive passes that fit a smaller one, so one long prompt does not slow all
# later ones.
MAX_OVERSIZED_PASSES = 32
# Cost of a shape change beyond the first rebuild, in multiples of `graph_build_tokens`: one because CUDA replays a
# graph only from its third pass, and two to switch back for the rows that a narrower batch defers.
SHAPE_CHANGE_COST_RATIO = 3


class ShapePlanner:
    def __init__(self, limits: EngineLimits) -> None:
        self._limits = limits
        self._last_shape: BatchShape | None = None
        self._oversized_passes = 0
        self._extra_cost_tokens = 0.0  # net cost accumulated by reusing `_last_shape` instead of building a new graph

    def choose_plan(self, plan: BatchPlan, rows: list[BatchRow], token_budget: int, costs: Costs) -> BatchPlan:
        """Return `plan`, the best batch for a new graph, or a batch of the previous shape from the waiting `rows`."""
        all_last_chunks = bool(plan.rows) and all(row.can_be_padded and row.length <= plan.width for row in plan.rows)
        if not all_last_chunks or costs.graph_build_tokens < MIN_GRAPH_BUILD_TOKENS:
            return plan
        last_shape, new_shape = self._last_shape, self._round_up_shape(plan.rows, token_budget, costs)
        plan = plan._replace(shape=new_shape)
        if (
            last_shape is None
            or self._oversized_passes >= MAX_OVERSIZED_PASSES
            or last_shape.num_tokens > max(token_budget, new_shape.num_tokens)
        ):
            return plan
        fitting_rows = self._select_rows_for_shape(last_shape, rows)
        if not fitting_rows:
            return plan
        smallest_shape = self._round_up_shape(fitting_rows, token_budget, costs)
        if last_shape.num_tokens - smallest_shape.num_tokens > costs.graph_build_tokens:
            return plan
        # Padding is cheaper than a rebuild for `fitting_rows`, but `plan` may have more rows or more uniform lengths.
        reuse_plan = BatchPlan(fitting_rows, max(row.length for row in fitting_rows), last_shape)
        reuse_cost_tokens = costs.forward_overhead_tokens - costs.graph_build_tokens + last_shape.num_tokens
        rebuild_cost_tokens = costs.forward_overhead_tokens + new_shape.num_tokens
        extra_cost_tokens = reuse_cost_tokens - rebuild_cost_tokens * reuse_plan.num_tokens / plan.num_tokens
        if self._extra_cost_tokens + extra_cost_tokens <= SHAPE_CHANGE_COST_RATIO * costs.graph_build_tokens:
            return reuse_plan._replace(extra_cost_tokens=extra_cost_tokens)
        return plan

    def record_plan(self, plan: BatchPlan, costs: Costs) -> None:
        """Record that `plan` is about to be evaluated with `plan.shape`."""
        if plan.shape is None or plan.shape != self._last_shape:
            self._last_shape, self._oversized_passes, self._extra_cost_tokens = plan.shape, 0, 0.0
            return
        oversized = self._round_up_shape(plan.rows, plan.shape.num_tokens, costs).num_tokens < plan.shape.num_tokens
        self._oversized_passes = self._oversized_passes + 1 if oversized else 0
        self._extra_cost_tokens = max(0.0, self._extra_cost_tokens + plan.extra_cost_tokens)

    def invalidate_shape(self) -> None:
        """Record that the next batch has a shape that later batches cannot be padded to."""
        self._last_shape = None

    def _round_up_shape(self, rows: list[BatchRow], token_budget: int, costs: Costs) -> BatchShape:
        """Return the smallest shape that holds `rows`, rounded up for headroom."""
        lengths = [row.length for row in rows]
        # Widening adds a token to every row of an equal-length batch, but to only one row of a ragged batch.
        height, width = (len(rows), max(lengths)) if self._limits.needs_equal_lengths else (1, sum(lengths))
        alignment = 1
        while 2 * alignment * height <= HEADROOM_RATIO * costs.graph_build_tokens:
            alignment *= 2
        aligned_width = min(width + -width % alignment, max(width, token_budget // height))
        return BatchShape(len(rows), height * aligned_width, sum(row.num_image_tokens for row in rows))

    def _select_rows_for_shape(self, shape: BatchShape, rows: list[BatchRow]) -> list[BatchRow]:
        """Return the rows that best fill `shape`, or [] if they cannot include the highest-priority row."""
        first_row, other_rows = rows[0], rows[1:]
        if self._limits.needs_equal_lengths:
            width = shape.num_tokens // shape.num_rows
            paddable_rows = sort_paddable_rows(other_rows)
            rows_within_width = paddable_rows[: bisect.bisect_right(paddable_rows, width, key=lambda row: row.length)]
            if first_row.length > width:
                return []
            fitting_rows = [first_row, *reversed(rows_within_width)][: shape.num_rows]
        else:
            paddable_rows = [row for row in rows if row.can_be_padded]
            fitting_rows = select_first_fit(paddable_rows, shape.num_tokens, shape.num_rows)
        num_padding_rows = shape.num_rows - len(fitting_rows)  # each needs at least one token
        min_tokens = sum(row.length for row in fitting_rows) + num_padding_rows
        if first_row not in fitting_rows or min_tokens > shape.num_tokens:
            return []
        return fitting_rows if sum(row.num_image_tokens for row in fitting_rows) == shape.num_image_tokens else []


def compute_paddings(lengths: Sequence[int], shape: BatchShape, *, equal_lengths: bool) -> list[int]:
    """Return the padding length of each row of `shape`. Rows beyond `lengths` are padding rows of one dummy token."""
    lengths = [*lengths, *[1] * (shape.num_rows - len(lengths))]
    if equal_lengths:
        return [shape.num_tokens // shape.num_rows - length for length in lengths]
    return [*[0] * (shape.num_rows - 1), shape.num_tokens - sum(lengths)]
