"""Forks and snapshots far past a sliding window, on real llama.cpp with a KV cache barely larger than the window."""

import numpy as np
import pytest

from bench.speed.forward_passes import FAST_GPU_COSTS, patch_costs
from convert.random_gemma4 import SLIDING_WINDOW
from jev_gguf import Decider
from jev_gguf.engine.prompt import Chunk, Prompt
from jev_gguf.placement.memory import MemoryEstimator
from tests.inference.helpers import compute_reference_log_probs, score_continuations

# With one scratch sequence, the windows and batch total 256 and 512 KV cells, which llama.cpp does not round up.
SERIAL = {"policy": "serial", "batch_size": 2 * SLIDING_WINDOW}
BATCHED = {"policy": "batched", "sequences": 6, "batch_size": SLIDING_WINDOW}


def make_token_ids(seed, count):
    return np.random.default_rng(seed).integers(300, 600, count)


def make_branching_prompts():
    """Return prompts that diverge after 600 tokens and again after 700, so forks outgrow their shared window."""
    state, segments = make_token_ids(0, 600), [make_token_ids(seed, 100) for seed in range(1, 4)]
    suffixes = [np.concatenate([first, second]) for first in segments for second in segments]
    return [Prompt(state, suffix, cache_breakpoints=(20, 600, 700)) for suffix in suffixes]


@pytest.fixture(scope="module")
def cold_logits(gemma_dir):
    """Each prompt's logits from a single forward pass, with a KV cache as large as the context."""
    with Decider(gemma_dir, threads=1, mmproj="none", cache_bytes=0, context=1024, batch_size=1024) as decider:
        runtime = decider.pipeline.runtime
        assert runtime.placement.swa_cache_cells == 1024
        return [runtime.engine.submit([prompt]).result().outputs[0].logits for prompt in make_branching_prompts()]


@pytest.mark.parametrize(("settings", "tolerance"), [(SERIAL, 1e-5), (BATCHED, 0.01)], ids=["serial", "batched"])
def test_forks_and_snapshots_past_window_match_cold_logits(
    gemma_dir, single_scratch_sequence, cold_logits, settings, tolerance
):
    prompts = make_branching_prompts()
    with patch_costs(FAST_GPU_COSTS), Decider(gemma_dir, threads=1, mmproj="none", **settings) as decider:
        runtime = decider.pipeline.runtime
        assert runtime.placement.swa_cache_cells <= 512
        first_result = runtime.engine.submit(prompts[::2]).result()
        later_results = [runtime.engine.submit([prompt]).result() for prompt in prompts[1::2]]
    assert sum(result.tokens_computed for result in (first_result, *later_results)) < 2400  # of 7,200
    np.testing.assert_allclose([output.logits for output in first_result.outputs], cold_logits[::2], atol=tolerance)
    later_logits = [result.outputs[0].logits for result in later_results]
    np.testing.assert_allclose(later_logits, cold_logits[1::2], atol=tolerance)


@pytest.mark.parametrize("settings", [SERIAL, BATCHED], ids=["serial", "batched"])
def test_continuations_branch_past_window_and_may_exceed_it(gemma_dir, single_scratch_sequence, settings):
    with Decider(gemma_dir, threads=1, mmproj="none", **settings) as decider:
        runtime = decider.pipeline.runtime
        prompt, (a, b, c) = make_branching_prompts()[0], runtime.compiler.format.labels.tokens[:3]
        long_continuations = [[first, second, *[a, b] * SLIDING_WINDOW] for first in (b, c) for second in (a, b, c)]
        continuations = [[a, a, b], [a, b, c], [a, c, a], *long_continuations]
        actual, _ = score_continuations(runtime, prompt, continuations)
        for index in (0, 1, 2):
            expected = compute_reference_log_probs(runtime, prompt, continuations[index])
            assert actual[index] == pytest.approx(expected, abs=0.02)
        extended_prompt = Prompt(prompt.prefix, np.append(prompt.suffix, continuations[-1][:-1]))
        expected = compute_reference_log_probs(runtime, extended_prompt, continuations[-1][-1:])
        assert actual[-1][-1:] == pytest.approx(expected, abs=0.02)


def test_snapshot_stores_one_window_per_sliding_layer(gemma_dir):
    with Decider(gemma_dir, threads=1, mmproj="none", batch_size=1024) as decider:
        runtime = decider.pipeline.runtime
        runtime.runner.run([Chunk(0, make_token_ids(0, 600), 0, needs_output=False)])
        estimator, snapshot = MemoryEstimator(runtime.header), runtime.runner.save(0)
    full_bytes = 600 * sum(layer.kv_bytes_per_token for layer in estimator.layers if not layer.is_sliding_window)
    assert snapshot.size == pytest.approx(full_bytes + estimator.sliding_window_bytes, rel=0.05)
