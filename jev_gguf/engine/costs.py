"""Device cost model, fitted online to measured timings.

A forward pass takes `forward_overhead_s + num_tokens * per_token_s`, minus `graph_build_s` if llama.cpp reuses the
previous graph. Noise (other processes, the vision encoder, cold caches) only slows a pass down, so the fit uses the
fastest recent timing of each `_PassKind` that has at least MIN_SAMPLES timings.
"""

import itertools
import logging
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

log = logging.getLogger(__name__)

MAX_SAMPLES = 16  # most recent timings retained per `_PassKind`, and for snapshot saves and restores
MIN_SAMPLES = 2
MIN_SIZE_RATIO = 3  # minimum ratio of the token counts of two passes for estimating a slope
# Lower bound on the overhead: scheduling time is not measured, and per-token timing noise hides a small overhead.
MIN_FORWARD_OVERHEAD_TOKENS = 32


@dataclass(frozen=True)
class Costs:
    """Costs in seconds. The `*_tokens` properties express them as the number of tokens evaluated in the same time."""

    per_token_s: float
    forward_overhead_s: float = 0.0  # fixed cost of a forward pass, including building its graph
    graph_build_s: float = 0.0  # the part of `forward_overhead_s` that graph reuse saves
    snapshot_save_s: float = 0.0  # serializing a short sequence to host memory
    snapshot_restore_s: float = 0.0  # loading that snapshot into a sequence

    @classmethod
    def from_token_counts(
        cls, *, forward_overhead: float = 0, graph_build: float = 0, save: float = 0, restore: float = 0
    ) -> Costs:
        """Build costs for an unprofiled device, in tokens. `save` and `restore` are the costs for one snapshot."""
        return cls(1.0, forward_overhead, graph_build, save, restore)

    @property
    def forward_overhead_tokens(self) -> float:
        return max(self.forward_overhead_s / self.per_token_s, MIN_FORWARD_OVERHEAD_TOKENS)

    @property
    def graph_build_tokens(self) -> float:
        return self.graph_build_s / self.per_token_s

    @property
    def snapshot_tokens(self) -> float:
        """The cost of saving one snapshot and restoring it."""
        return (self.snapshot_save_s + self.snapshot_restore_s) / self.per_token_s

    def __str__(self) -> str:
        def format_cost(seconds: float) -> str:
            return f"{seconds * 1000:.1f} ms ({seconds / self.per_token_s:.0f} tokens)"

        return (
            f"per token {self.per_token_s * 1000:.3g} ms; forward overhead {format_cost(self.forward_overhead_s)}, "
            f"including graph build {format_cost(self.graph_build_s)}; "
            f"snapshot save {format_cost(self.snapshot_save_s)}; "
            f"snapshot restore {format_cost(self.snapshot_restore_s)}"
        )


class _PassTiming(NamedTuple):
    num_tokens: int
    seconds: float


class _PassKind(NamedTuple):
    size_bucket: int  # power-of-two bucket of the token count
    graph_reused: bool


class CostModel:
    """Fits `costs` to the recorded timings. Not thread-safe.

    `costs` is `initial_costs` until there are enough timings, or always if not `adaptive`.
    """

    def __init__(self, initial_costs: Costs, *, adaptive: bool = False) -> None:
        self._costs = initial_costs
        self._adaptive = adaptive
        self._pass_timings: defaultdict[_PassKind, deque[_PassTiming]] = defaultdict(lambda: deque(maxlen=MAX_SAMPLES))
        self._fastest_timings: dict[_PassKind, _PassTiming] = {}
        self._snapshot_save_timings: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._snapshot_restore_timings: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._stale = False  # the timings have changed since the last fit
        self._logged_costs: Costs | None = None

    def record_pass(self, num_tokens: int, seconds: float, *, graph_reused: bool) -> None:
        kind = _PassKind(num_tokens.bit_length(), graph_reused)
        timings = self._pass_timings[kind]
        timings.append(_PassTiming(num_tokens, seconds))
        if len(timings) >= MIN_SAMPLES:
            fastest = min(timings, key=lambda timing: timing.seconds / timing.num_tokens)
            self._stale |= fastest != self._fastest_timings.get(kind)
            self._fastest_timings[kind] = fastest

    def record_snapshot_save(self, seconds: float) -> None:
        self._snapshot_save_timings.append(seconds)
        self._stale = True

    def record_snapshot_restore(self, seconds: float) -> None:
        self._snapshot_restore_timings.append(seconds)
        self._stale = True

    @property
    def costs(self) -> Costs:
        if self._adaptive and self._stale:
            self._stale = False
            if fitted := self._fit():
                self._costs = fitted
                self._log_if_changed()
        return self._costs

    def _fit(self) -> Costs | None:
        """Fit the costs, or return None if the passes are too similar in size to separate overhead from token cost."""
        timings_by_size = sorted(self._fastest_timings.items(), key=lambda item: item[1].num_tokens)
        # The slope needs two passes with the same `graph_reused`, and is most accurate for the largest size difference.
        pairs = [
            (small, large)
            for (small_kind, small), (large_kind, large) in itertools.combinations(timings_by_size, 2)
            if small_kind.graph_reused == large_kind.graph_reused
            and large.num_tokens >= MIN_SIZE_RATIO * small.num_tokens
            and large.seconds > small.seconds
        ]
        if not pairs:
            return None
        small, large = max(pairs, key=lambda pair: pair[1].num_tokens - pair[0].num_tokens)
        per_token_s = (large.seconds - small.seconds) / (large.num_tokens - small.num_tokens)

        # Estimate the overhead from the smallest pass, where per-token timing noise is lowest.
        overhead_s: dict[bool, float] = {}  # keyed by `graph_reused`
        for kind, timing in timings_by_size:
            overhead_s.setdefault(kind.graph_reused, max(0.0, timing.seconds - timing.num_tokens * per_token_s))
        forward_overhead_s = overhead_s.get(False, max(overhead_s.values()))
        graph_build_s = max(0.0, forward_overhead_s - overhead_s.get(True, forward_overhead_s))

        def estimate_snapshot_time(timings: deque[float], previous_s: float) -> float:
            """Return the fastest timing. With too few, rescale `previous_s` to keep its cost in tokens."""
            return min(timings) if len(timings) >= MIN_SAMPLES else previous_s / self._costs.per_token_s * per_token_s

        snapshot_save_s = estimate_snapshot_time(self._snapshot_save_timings, self._costs.snapshot_save_s)
        snapshot_restore_s = estimate_snapshot_time(self._snapshot_restore_timings, self._costs.snapshot_restore_s)
        return Costs(per_token_s, forward_overhead_s, graph_build_s, snapshot_save_s, snapshot_restore_s)

    def _log_if_changed(self) -> None:
        """Log the first fit, and later fits whose `per_token_s` has doubled or halved since the last log line."""
        if self._logged_costs is None or not 0.5 < self._costs.per_token_s / self._logged_costs.per_token_s < 2:
            self._logged_costs = self._costs
            log.info("Measured costs: %s.", self._costs)
