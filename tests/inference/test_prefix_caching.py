"""Prefix caching on real llama.cpp: which tokens are computed, and that reuse never changes an answer."""

import contextlib
import random
from concurrent.futures import CancelledError

import llama_cpp
import numpy as np
import pytest

from bench.harness.min_tokens import count_min_tokens
from bench.harness.workloads import WARM_UP_REQUEST, WORDS, RequestGenerator
from bench.speed.forward_passes import FAST_GPU_COSTS, patch_costs
from convert.standin import write_checkpoint
from jev_gguf import Decider
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.engine.batches import token_budget
from jev_gguf.inference.engine_factory import ASSUMED_COSTS
from tests.helpers import NOUL, generate_text, get_probabilities, make_test_image, wait_until
from tests.inference.helpers import compute_cold_logits, get_label_logits, run_debug_request


def count_computed_tokens(decider, body):
    return run_debug_request(decider, body)["x_jev"]["tokens_computed"]


def generate_overlapping_requests(rng, media):
    generator = RequestGenerator(rng.random())
    states = [generator.generate_text(word_count) for word_count in (0, 6, 70, 150)]
    questions = list(generator.make_text_request("", 9)["questions"].items())
    images = [make_test_image(seed) for seed in range(3)]
    for _ in range(24):
        body = {"state": rng.choice(states) + rng.choice(["", "\nlate.", " is"])}
        if media and rng.random() < 0.4:
            pair = rng.sample(images, 2)
            body |= rng.choice([{"images": pair[:1]}, {"images": pair}, {"videos": [{"frames": pair}]}])
        yield body | {"questions": dict(rng.sample(questions, rng.randint(1, 3)))}


def get_llama_cpp_sequence_ids(decider):
    runner = decider.pipeline.runtime.runner
    ids = range(llama_cpp.llama_n_seq_max(runner._context))
    return {id for id in ids if llama_cpp.llama_memory_seq_pos_max(runner._memory, id) >= 0}


@pytest.mark.parametrize(
    ("model", "settings", "costs", "tolerance"),
    [
        ("q8_0", {}, None, 0),
        ("q8_0", {"kernels": "off"}, None, 0),
        ("q4_k_m", {}, None, 0),
        ("q4_k_m", {"cache_bytes": 0}, None, 0),
        ("llama", {}, None, 0),
        ("f32", {"policy": "batched", "sequences": 4, "context": 512, "head": "labels"}, ASSUMED_COSTS, 0.02),
        ("f32", {"policy": "batched", "sequences": 12, "context": 1024}, FAST_GPU_COSTS, 0.02),
        ("llama", {"policy": "batched", "context": 1280}, FAST_GPU_COSTS, 0.02),
        ("gemma-q8_0", {}, None, 0),
        ("gemma-q8_0", {"cache_bytes": 0}, None, 0),
        ("gemma-f32", {"policy": "batched", "sequences": 3, "batch_size": 512}, ASSUMED_COSTS, 0.02),
        ("gemma-f32", {"policy": "batched", "sequences": 12, "context": 1024, "head": "labels"}, FAST_GPU_COSTS, 0.02),
    ],
)
@pytest.mark.slow
def test_logits_match_cold_run_under_overlap_cancellation_and_eviction(
    word_token_models,
    word_token_gemma_models,
    llama_dir,
    single_scratch_sequence,
    monkeypatch,
    model,
    settings,
    costs,
    tolerance,
):
    rng = random.Random(f"{model} {settings}")
    path = (word_token_models | word_token_gemma_models).get(model, llama_dir)
    bodies = list(generate_overlapping_requests(rng, media=model != "llama"))
    expected = compute_cold_logits(path, bodies, settings.get("kernels"))
    if not tolerance:
        # Use the smallest chunks, so that preemption occurs inside images.
        monkeypatch.setattr(token_budget, "TARGET_STEP_S", 1e-6)
    with patch_costs(costs), Decider(path, threads=1, **{"cache_bytes": 6 * 2**20} | settings) as decider:
        scheduler = decider.pipeline.runtime.engine.scheduler
        futures = []
        for index in [*range(len(bodies)), *rng.choices(range(len(bodies)), k=8)]:
            futures.append((index, decider.submit(bodies[index], debug=True)))
            if rng.random() < 0.2:
                rng.choice(futures[-3:])[1].cancel()
            if rng.random() < 0.3:
                with contextlib.suppress(CancelledError):
                    rng.choice(futures)[1].result()
        answered = [(index, future.result()) for index, future in futures if not future.cancelled()]
        wait_until(lambda: not scheduler.requests and scheduler.pool.count_busy_sequences() == 0)
        idle_sequence_ids = {sequence.id for sequence, _ in scheduler.pool.get_idle_sequences()}
        assert get_llama_cpp_sequence_ids(decider) == idle_sequence_ids
    assert len(answered) > 20
    for index, result in answered:
        assert get_label_logits(result) == pytest.approx(expected[index], rel=0, abs=tolerance)


@pytest.mark.parametrize("name", list(RequestGenerator(0).make_workloads()))
def test_benchmark_workload_stays_near_token_lower_bound(word_token_models, name):
    workload = RequestGenerator(7).make_workloads()[name]
    with Decider(word_token_models["q8_0"], threads=1) as decider:
        for body in (WARM_UP_REQUEST, *workload.setup_requests):
            run_debug_request(decider, body)
        tokens = sum(count_computed_tokens(decider, body) for body in workload.timed_requests)
        min_tokens = count_min_tokens(
            decider.pipeline.runtime, [WARM_UP_REQUEST, *workload.setup_requests], workload.timed_requests
        )
    assert min_tokens * 0.95 <= tokens <= min_tokens * (1.5 if name == "growing-log" else 1.1)


@pytest.mark.parametrize("settings", [{}, {"cache_bytes": 0}, {"policy": "batched", "sequences": 3}])
def test_state_is_evaluated_once_for_16_questions(word_token_models, settings):
    generator = RequestGenerator(1)
    with Decider(word_token_models["f32"], threads=1, **settings) as decider:
        result = run_debug_request(decider, generator.make_text_request(generator.generate_text(1000), 16))
    assert 1000 < result["x_jev"]["tokens_computed"] < result["usage"]["input_tokens"] + 200 < 3000


@pytest.mark.parametrize("policy", ["serial", "batched"])
@pytest.mark.parametrize(
    "make_state",
    [
        "\n".join,
        list,
        lambda lines: {"messages": [{"role": "user", "content": line} for line in lines]},
    ],
    ids=["log", "list", "chat"],
)
def test_growing_state_computes_only_new_suffix(word_token_models, policy, make_state):
    generator = RequestGenerator(2)
    lines = [generator.generate_text(20) for _ in range(13)]
    with patch_costs(ASSUMED_COSTS), Decider(word_token_models["f32"], threads=1, policy=policy) as decider:
        results = [
            run_debug_request(decider, {"state": make_state(lines[:count]), "questions": NOUL})
            for count in (10, 11, 12, 13)
        ]
        one_line_result = run_debug_request(decider, {"state": make_state(lines[:1]), "questions": NOUL})
    one_line_tokens = one_line_result["usage"]["input_tokens"]
    first_cached_index = 1 if policy == "serial" else 2  # the batched policy caches a state on its second occurrence
    assert all(result["x_jev"]["tokens_computed"] < one_line_tokens for result in results[first_cached_index:])


def test_repeated_request_and_duplicate_question_are_served_from_cache(decider):
    body = {"state": generate_text(11, 30), "questions": {"a": NOUL["q"], "b": NOUL["q"]}}
    first, repeated = run_debug_request(decider, body), run_debug_request(decider, body)
    assert first["answers"]["a"] == first["answers"]["b"] == repeated["answers"]["a"] == repeated["answers"]["b"]
    assert first["x_jev"]["tokens_reused"] > 50
    assert (repeated["x_jev"]["tokens_computed"], repeated["usage"]) == (0, first["usage"])


def test_cache_distinguishes_near_duplicate_requests(model_dir, decider):
    first_image, second_image = make_test_image(21, (256, 256)), make_test_image(22, (256, 256))
    modified_image = first_image.copy()
    modified_image.putpixel((100, 100), (255, 255, 255))
    bodies = [
        *({"state": state} for state in ("door is open", "door is shut", "door is", "door is open")),
        *(
            {"images": images}
            for images in ([first_image, second_image], [second_image, first_image], [modified_image, second_image])
        ),
        *({"videos": [{"frames": [first_image, second_image], "fps": fps}]} for fps in (1, 4)),
    ]
    bodies = [body | {"questions": NOUL} for body in bodies]
    actual = [get_label_logits(run_debug_request(decider, body)) for body in bodies]
    assert actual == compute_cold_logits(model_dir, bodies)
    assert len({tuple(values) for values in actual}) == len(bodies) - 1


def test_cache_reuses_image_prefix_with_different_text(decider):
    image = make_test_image(23, (256, 256))
    run_debug_request(decider, {"state": "late", "images": [image], "questions": NOUL})
    result = run_debug_request(decider, {"state": "help", "images": [image], "questions": NOUL})
    text_only_tokens = count_computed_tokens(decider, {"state": "crash", "questions": NOUL})
    assert result["x_jev"]["tokens_computed"] < text_only_tokens + 4


def test_overlapping_video_encodes_only_new_frames(decider):
    vision, frames = decider.pipeline.runtime.vision, [make_test_image(100 + index) for index in range(8)]
    counts = []
    for start in (0, 2):
        before = vision.encode_count
        decider.decide("", NOUL, videos=[{"frames": frames[start : start + 6]}])
        counts.append(vision.encode_count - before)
    assert counts == [3, 1]


@pytest.mark.slow
def test_state_larger_than_batch_supports_400_questions(word_token_models):
    questions = {
        f"q{index}": {"type": "choice", "instructions": f"{index}?", "criteria": ["late", "help"]}
        for index in range(400)
    }
    with Decider(word_token_models["q8_0"], threads=1) as decider:
        result = run_debug_request(decider, {"state": RequestGenerator(3).generate_text(3000), "questions": questions})
    assert len(result["answers"]) == 400
    assert result["x_jev"]["tokens_computed"] <= result["usage"]["input_tokens"]


@pytest.mark.parametrize("size", ["tiny", "tiny-moe", "tiny-gemma4"])
def test_label_head_matches_full_head(tmp_path, size):
    model = convert_checkpoint(write_checkpoint(tmp_path / "checkpoint", size), tmp_path / "f32", "f32")[0]
    body = {
        "state": "late",
        "questions": NOUL | {"c": {"type": "choice", "criteria": [str(index) for index in range(255)]}},
    }
    with Decider(model, threads=1, head="full") as full_head, Decider(model, threads=1, head="labels") as label_head:
        expected, actual = (get_label_logits(run_debug_request(decider, body)) for decider in (full_head, label_head))
    assert np.abs(np.subtract(expected, actual)).max() < 1e-4


def test_label_head_matches_full_head_when_quantized(word_token_models):
    body = {"state": "late", "questions": {"c": {"type": "choice", "criteria": WORDS}}}
    with (
        Decider(word_token_models["q4_k_m"], threads=1) as full_head,
        Decider(word_token_models["q4_k_m"], threads=1, head="labels") as label_head,
    ):
        actual, expected = (get_probabilities(run_debug_request(decider, body)) for decider in (label_head, full_head))
    assert actual == pytest.approx(expected, abs=0.01)
