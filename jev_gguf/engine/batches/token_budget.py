"""Adaptive token budget per batch, bounded by step latency and by device memory."""

import statistics
from collections import deque

from jev_gguf.engine.costs import Costs
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prompt import MIN_CHUNK_TOKENS

TARGET_STEP_S = 0.75  # target duration of a batch, which a new or canceled request must wait for
INITIAL_SERIAL_BATCH_TOKENS = 64  # used until a forward pass has been timed
MIN_BATCH_TO_OVERHEAD_RATIO = 16  # the latency limit never goes below this multiple of `forward_overhead_tokens`
MIN_TOKENS_AFTER_OOM = 512  # a smaller batch saves little memory and needs many more passes
OOM_RECOVERY_PASSES = 64  # successful passes after which a maximum batch size that an OOM reduced is doubled


class TokenBudget:
    def __init__(self, limits: EngineLimits) -> None:
        self._limits = limits
        # Time per token grows with context length, so this tracks the most recent passes rather than the fastest.
        self._per_token_timings: deque[float] = deque(maxlen=3)
        self._max_tokens = limits.max_batch_tokens
        self._successful_passes = 0
        self._recovery_passes = OOM_RECOVERY_PASSES
        self._raised_since_oom = False

    def compute_limit(self, costs: Costs) -> int:
        if self._per_token_timings:
            latency_limit = TARGET_STEP_S / statistics.median_low(self._per_token_timings)
        else:
            latency_limit = self._limits.max_batch_tokens if self._limits.batched else INITIAL_SERIAL_BATCH_TOKENS
        efficiency_floor = MIN_BATCH_TO_OVERHEAD_RATIO * costs.forward_overhead_tokens if self._limits.batched else 0
        target_tokens = int(max(latency_limit, efficiency_floor, self._limits.min_batch_tokens))
        return max(2 * MIN_CHUNK_TOKENS, min(self._max_tokens, target_tokens // MIN_CHUNK_TOKENS * MIN_CHUNK_TOKENS))

    def record_pass(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= 2 * MIN_CHUNK_TOKENS and seconds > 0:
            self._per_token_timings.append(seconds / num_tokens)
        self._successful_passes += 1
        if self._max_tokens < self._limits.max_batch_tokens and self._successful_passes >= self._recovery_passes:
            self._max_tokens = min(2 * self._max_tokens, self._limits.max_batch_tokens)
            self._successful_passes, self._raised_since_oom = 0, True

    def record_out_of_memory(self) -> None:
        """Halve the maximum batch size. `record_pass` raises it again, as the memory shortage may be temporary.

        An OOM fails the batch's requests, so `_recovery_passes` doubles whenever a recovery leads to another OOM.
        """
        self._max_tokens = min(self._max_tokens, max(self._max_tokens // 2, MIN_TOKENS_AFTER_OOM))
        if self._raised_since_oom:
            self._recovery_passes *= 2
        self._successful_passes, self._raised_since_oom = 0, False
