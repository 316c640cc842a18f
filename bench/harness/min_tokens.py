"""The minimum number of tokens that a workload must compute, given a perfect prefix cache."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bench.harness.workloads import WARM_UP_REQUEST, Body, Workload
from jev_gguf import Decider
from jev_gguf.engine.prompt import TokenIds, count_common_prefix
from jev_gguf.formats.compiler import PromptBuilder
from jev_gguf.inference.runtime import Runtime
from jev_gguf.schema import systemone


def count_min_tokens_by_workload(model: Path, workloads: Mapping[str, Workload]) -> dict[str, int]:
    with Decider(model, gpu_layers=0, context=4096) as decider:
        runtime = decider.pipeline.runtime
        return {
            name: count_min_tokens(runtime, [WARM_UP_REQUEST, *workload.setup_requests], workload.timed_requests)
            for name, workload in workloads.items()
        }


def count_min_tokens(runtime: Runtime, setup_requests: list[Body], timed_requests: list[Body]) -> int:
    """Count the nodes that the prompts of `timed_requests` add to a token trie of the prompts of `setup_requests`."""
    cached_prompts, new_prompts = (
        [token_ids for body in bodies for token_ids in _tokenize_prompts(runtime, body)]
        for bodies in (setup_requests, timed_requests)
    )
    return _count_distinct_prefixes(cached_prompts + new_prompts) - _count_distinct_prefixes(cached_prompts)


def _tokenize_prompts(runtime: Runtime, body: Body) -> list[TokenIds]:
    request = systemone.parse_request(body).request
    media_parts = runtime.media_processor.build_prompt_parts(request.media) if runtime.media_processor else []
    builder = PromptBuilder(runtime.compiler, request, media_parts)
    prompts = [builder.build_prompt(question, range(len(question.options))) for question in request.questions]
    return [np.concatenate([prompt.prefix, prompt.suffix]) for prompt in prompts]


def _count_distinct_prefixes(prompts: list[TokenIds]) -> int:
    sorted_prompts = sorted(prompts, key=lambda token_ids: token_ids.tobytes())
    shared_token_count = sum(itertools.starmap(count_common_prefix, itertools.pairwise(sorted_prompts)))
    return sum(map(len, sorted_prompts)) - shared_token_count
