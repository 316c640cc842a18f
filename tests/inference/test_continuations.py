"""Continuation log-probabilities on real llama.cpp, compared with one uncached prompt per token."""

import numpy as np
import pytest

from jev_gguf import Decider
from jev_gguf.engine.continuations import Continuations
from jev_gguf.engine.fairness import Priority
from jev_gguf.engine.prompt import MediaChunk, Prompt
from tests.helpers import make_test_image
from tests.inference.helpers import compute_reference_log_probs, score_continuations

STATE = np.arange(300, 340)


def make_prompt(runtime, with_image):
    parts, media_chunks = [STATE], []
    image_parts = []
    if with_image:
        image_parts = runtime.vision.build_prompt_parts([np.asarray(make_test_image(1))], Priority(0, 0))
    for part in image_parts:
        if isinstance(part, MediaChunk):
            media_chunks.append((sum(map(len, parts)), part))
        parts.append(part.token_ids if isinstance(part, MediaChunk) else part)
    return Prompt(np.concatenate(parts), np.arange(50, 62), tuple(media_chunks))


def make_continuations(runtime):
    """Return continuations of label tokens, whose logits an ordinary prompt also returns.

    They include shared prefixes, a prefix of another continuation, a duplicate and a long one.
    """
    a, b, c, d = labels = runtime.compiler.format.labels.tokens[:4]
    combinations = [[first, second, a] for first in labels for second in labels]
    return [[a], [a, b], [a, b, c], [a, c, d], [d], [a, b], [b, c] * 18, *combinations]


@pytest.mark.parametrize("policy", ["serial", "batched"])
@pytest.mark.parametrize("hybrid", [True, False])
def test_continuation_log_probs_match_per_token_prompts(model_dir, llama_dir, hybrid, policy):
    settings = {"threads": 1, "policy": policy, "hidden_states": True, "context": 2048}
    with Decider(model_dir if hybrid else llama_dir, **settings) as decider:
        runtime = decider.pipeline.runtime
        prompt, continuations = make_prompt(runtime, with_image=hybrid), make_continuations(runtime)
        actual, result = score_continuations(runtime, prompt, continuations)
        for index in (0, 2, 3, 5, 6, 12, -1):
            expected = compute_reference_log_probs(runtime, prompt, continuations[index])
            assert actual[index] == pytest.approx(expected, abs=0.02)
        hidden_state = runtime.engine.submit([prompt]).result().outputs[0].hidden_state
        for output in result.outputs:
            assert np.abs(output.hidden_state - hidden_state).max() < 0.01 * np.abs(hidden_state).max()
        continuation_token_count = Continuations(prompt, continuations, runtime.engine.limits).num_tokens
        assert result.tokens_computed <= len(prompt) + continuation_token_count

        first_tokens = [continuation[:1] for continuation in continuations[-16::4]]
        unnormalized_log_probs = np.concatenate(score_continuations(runtime, prompt, first_tokens)[0])
        assert np.ptp(unnormalized_log_probs - [log_probs[0] for log_probs in actual[-16::4]]) < 0.02


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("hybrid", [True, False])
def test_continuation_log_probs_are_bit_exact_across_cache_and_order_on_cpu(
    word_token_models, llama_dir, hybrid, kernels
):
    model = word_token_models["q8_0"] if hybrid else llama_dir
    with Decider(model, threads=1, kernels=kernels, cache_bytes=0) as decider:
        runtime = decider.pipeline.runtime
        continuations = make_continuations(runtime)
        cold, _ = score_continuations(runtime, make_prompt(runtime, False), continuations)
    with Decider(model, threads=1, kernels=kernels) as decider:
        runtime = decider.pipeline.runtime
        prompt = Prompt(STATE, np.arange(50, 62), cache_breakpoints=(10, len(STATE)))
        score_continuations(runtime, prompt, continuations[:3])
        warm, result = score_continuations(runtime, prompt, continuations[::-1])
    assert result.tokens_computed < len(prompt) + Continuations(prompt, continuations, runtime.engine.limits).num_tokens
    assert [log_probs.tolist() for log_probs in warm[::-1]] == [log_probs.tolist() for log_probs in cold]


def test_continuations_share_prefixes_in_one_pass(llama_dir):
    with Decider(llama_dir, threads=1) as decider:
        runtime = decider.pipeline.runtime
        prompt, initial_pass_count = make_prompt(runtime, False), runtime.runner.forward_passes
        _, result = score_continuations(runtime, prompt, [[400 + index // 2, 410 + index, 420] for index in range(10)])
        assert runtime.runner.forward_passes - initial_pass_count == 2  # the prompt, then the continuations
    assert result.tokens_computed == len(prompt) + 5 + 10
