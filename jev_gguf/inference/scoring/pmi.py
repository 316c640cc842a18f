"""Pointwise mutual information (PMI) between a request's `state` (the input to classify) and a continuation.

PMI is the continuation's log-probability given the state, minus a baseline: its log-probability given an empty state,
the null context. Short and common continuations are likely in any context, and the subtraction removes that bias.
"""

import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from jev_gguf.engine.continuations import Continuation, Continuations
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prompt import Prompt
from jev_gguf.inference.scoring.base import OutputsByPrompt
from jev_gguf.schema.answers import Floats

MAX_BASELINES = 4096  # each has up to 510 floats, so 16 MiB at most


class BaselineCache:
    """A thread-safe LRU cache of continuations' log-probabilities given the null context.

    The prefix cache could serve these too, but `jev-gguf batch`, whose rows share questions, runs without it.
    """

    def __init__(self) -> None:
        self._baselines: LRUCache[bytes, Floats] = LRUCache(MAX_BASELINES)
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Floats | None:
        with self._lock:
            return self._baselines.get(key)

    def put(self, key: bytes, baseline: Floats) -> None:
        with self._lock:
            self._baselines[key] = baseline


class NullContext(NamedTuple):
    key: str  # unique among null contexts
    build_prompt: Callable[[], Prompt]  # called only on a baseline cache miss


class UncachedBaseline(NamedTuple):
    continuations: Continuations  # in the null context
    cache: BaselineCache
    cache_key: bytes


@dataclass(frozen=True)
class PmiPlan:
    prompts: list[Prompt]  # includes the null context's prompts unless another plan of the request submits them
    continuations: Continuations  # given the state; sorted and deduplicated
    baseline: Floats | UncachedBaseline
    result_indexes: list[int]  # the index in `continuations` of each continuation that the caller passed


class PmiScorer:
    """Builds the PMI plans of one request. They share uncached baselines, so submit their prompts together."""

    def __init__(self, cache: BaselineCache, limits: EngineLimits) -> None:
        self._cache = cache
        self.limits = limits
        self._baselines: dict[bytes, Floats | UncachedBaseline] = {}  # this request's, safe from eviction in `cache`

    def build_plan(
        self, prompt: Prompt, null_context: NullContext, token_ids: Sequence[Continuation], *, normalized: bool
    ) -> PmiPlan:
        """Plan the PMI of each continuation in `token_ids`.

        With `normalized=False` all results may be off by one constant, which avoids computing all vocabulary logits.
        """
        unique_token_ids = sorted(set(token_ids))  # so that the cache key does not depend on the option order
        if normalized and len(unique_token_ids) > 1 and all(len(tokens) == 1 for tokens in unique_token_ids):
            # `Continuations` normalizes several continuations only if one has multiple tokens, so add such a dummy.
            unique_token_ids.append(unique_token_ids[-1] * 2)
        key = hashlib.sha256(ascii((prompt.cache_scope, null_context.key, unique_token_ids)).encode()).digest()
        continuations = Continuations(prompt, unique_token_ids, self.limits)
        prompts = list(continuations.prompts)
        if key not in self._baselines:
            if (cached := self._cache.get(key)) is not None:
                self._baselines[key] = cached
            else:
                null_continuations = Continuations(null_context.build_prompt(), unique_token_ids, self.limits)
                self._baselines[key] = UncachedBaseline(null_continuations, self._cache, key)
                prompts += null_continuations.prompts
        index_by_tokens = {tokens: index for index, tokens in enumerate(unique_token_ids)}
        return PmiPlan(prompts, continuations, self._baselines[key], [index_by_tokens[tokens] for tokens in token_ids])


def compute_pmi(plan: PmiPlan, outputs: OutputsByPrompt) -> Floats:
    """Return each continuation's PMI, and cache the baseline if it is new."""
    if isinstance(plan.baseline, UncachedBaseline):
        baseline = sum_log_probs(plan.baseline.continuations, outputs)
        plan.baseline.cache.put(plan.baseline.cache_key, baseline)
    else:
        baseline = plan.baseline
    return (sum_log_probs(plan.continuations, outputs) - baseline)[plan.result_indexes]


def sum_log_probs(continuations: Continuations, outputs: OutputsByPrompt) -> Floats:
    """Return each continuation's total log-probability."""
    per_token = continuations.get_log_probs([outputs[prompt] for prompt in continuations.prompts])
    return np.array([log_probs.sum() for log_probs in per_token])
