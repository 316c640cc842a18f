"""Forward passes, padding and state copies under the batched policy. The counts apply to a GPU with the same costs."""

import ctypes
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import llama_cpp
import numpy as np
import pytest

from bench.harness.min_tokens import count_min_tokens
from bench.harness.workloads import WARM_UP_REQUEST, RequestGenerator
from bench.speed.forward_passes import (
    FAST_GPU_COSTS,
    SLOW_GPU_COSTS,
    load_with_costs,
    measure_counter_deltas,
    patch_costs,
)
from jev_gguf import Decider
from jev_gguf.engine.batches import token_budget
from jev_gguf.engine.costs import CostModel
from jev_gguf.engine.prompt import Chunk
from jev_gguf.engine.request import EngineRequest
from jev_gguf.engine.scheduler import Scheduler
from jev_gguf.errors import OverloadedError
from jev_gguf.formats.compiler import PromptBuilder
from jev_gguf.inference.engine_factory import ASSUMED_COSTS
from jev_gguf.llama import backend
from jev_gguf.schema import systemone
from tests.engine.fake import run_until_idle
from tests.helpers import ASSUMED_COSTS_SETUP, NOUL, get_probabilities, make_test_image, run_server, wait_until

# So that all profiling runs complete, even on a busy machine.
LONG_PROFILING_SETUP = "from jev_gguf.engine import profiling; profiling.PROFILING_BUDGET_S = 60"
COUNTERS = ("forward_passes", "tokens_computed", "padding_tokens", "snapshots_saved", "snapshots_restored")


@pytest.fixture(scope="module")
def batched_server(word_token_models):
    with run_server(
        word_token_models["q8_0"], "--policy", "batched", "--threads", 1, setup_code=ASSUMED_COSTS_SETUP
    ) as server:
        server.post_decision(WARM_UP_REQUEST)
        wait_until(lambda: "easy question" in server.read_log())
        yield server


def measure_counters(server, bodies, client_count=1):
    before = {name: server.get_metric(f"jev_{name}_total") for name in COUNTERS}
    with ThreadPoolExecutor(client_count) as pool:
        list(pool.map(server.post_decision, bodies))
    return {name: server.get_metric(f"jev_{name}_total") - before[name] for name in COUNTERS}


@pytest.mark.parametrize(("length_range", "max_passes_per_request"), [((15, 25), 0.15), ((5, 90), 0.3)])
@pytest.mark.slow
def test_batched_policy_shares_passes_among_64_clients(batched_server, length_range, max_passes_per_request):
    rng, generator = random.Random(0), RequestGenerator(f"{length_range} 1")
    bodies = [generator.make_text_request(generator.generate_text(rng.randint(*length_range)), 1) for _ in range(384)]
    counters = measure_counters(batched_server, bodies, client_count=64)
    assert 0 < counters["forward_passes"] <= max_passes_per_request * len(bodies)
    assert 0 < counters["padding_tokens"] < counters["tokens_computed"] / 4
    assert counters["snapshots_saved"] <= 1  # the template prefix, if a batch needed its sequence


def test_batched_policy_shares_passes_among_64_queued_multi_question_requests(word_token_models, monkeypatch):
    """All requests are queued before the engine starts, because with live clients the count depends on timing."""
    monkeypatch.setattr(token_budget, "TARGET_STEP_S", 1e6)
    rng, generator, release_event = random.Random(0), RequestGenerator("three"), threading.Event()
    bodies = [generator.make_text_request(generator.generate_text(rng.randint(5, 90)), 3) for _ in range(64)]
    with load_with_costs(word_token_models["q8_0"], ASSUMED_COSTS) as decider:
        engine = decider.pipeline.runtime.engine
        engine._input_queue.put(lambda: release_event.wait(120))
        wait_until(engine._input_queue.empty)
        futures = []
        for body in bodies:  # one at a time, because concurrent tokenization would reorder them
            futures.append(decider.submit(body))
            wait_until(lambda: engine._input_queue.qsize() == len(futures))
        release_event.set()
        for future in futures:
            future.result()
        counters = decider.pipeline.get_stats()
    assert 0 < counters.forward_passes <= 0.6 * len(bodies)
    assert 0 < counters.padding_tokens < counters.tokens_computed / 4
    # Snapshots may be saved for the template prefix, and for a state whose questions find no free sequence.
    assert counters.snapshots_saved <= len(bodies) / 8


@pytest.mark.parametrize("word_count", [100, 200, 300])
def test_uncached_single_question_takes_one_pass_and_no_snapshot(batched_server, word_count):
    generator = RequestGenerator(word_count)
    batched_server.post_decision(generator.make_load_request("text"))
    counters = measure_counters(batched_server, [generator.make_text_request(generator.generate_text(word_count), 1)])
    assert (counters["forward_passes"], counters["snapshots_saved"], counters["snapshots_restored"]) == (1, 0, 0)


@pytest.mark.parametrize("word_count", [5, 100, 500])
def test_batched_policy_answers_16_questions_in_at_most_three_passes(batched_server, word_count):
    generator = RequestGenerator(f"sixteen {word_count}")
    counters = measure_counters(batched_server, [generator.make_text_request(generator.generate_text(word_count), 16)])
    assert counters["forward_passes"] <= 3 and counters["snapshots_saved"] == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("name", "max_excess_ratio"), [("follow-up", 0.25), ("growing-log", 0.6)])
def test_batched_policy_stays_near_token_lower_bound_on_incremental_workloads(
    word_token_models, name, max_excess_ratio, seed
):
    workload = RequestGenerator(seed).make_workloads()[name]
    with load_with_costs(word_token_models["q8_0"], ASSUMED_COSTS) as decider:
        for body in (WARM_UP_REQUEST, *workload.setup_requests):
            decider.submit(body).result()
        before = decider.pipeline.get_stats()
        for body in workload.timed_requests:
            decider.submit(body).result()
        after = decider.pipeline.get_stats()
        min_tokens = count_min_tokens(
            decider.pipeline.runtime, [WARM_UP_REQUEST, *workload.setup_requests], workload.timed_requests
        )
    tokens = (after.tokens_computed - after.padding_tokens) - (before.tokens_computed - before.padding_tokens)
    assert 0.95 * min_tokens <= tokens <= (1 + max_excess_ratio) * min_tokens


def test_state_is_cached_on_second_use_for_hybrid_and_first_use_for_attention(word_token_models, llama_dir):
    def get_cache_misses(model):
        generator = RequestGenerator(5)
        state = generator.generate_text(200)
        with load_with_costs(model, ASSUMED_COSTS) as decider:
            results = [decider.submit(generator.make_text_request(state, 1), debug=True).result() for _ in range(3)]
            assert decider.pipeline.get_stats().snapshots_saved == 0
        return [result["x_jev"]["tokens_reused"] < 200 for result in results]

    assert get_cache_misses(word_token_models["q8_0"]) == [True, True, False]
    assert get_cache_misses(llama_dir) == [True, False, False]


def make_varied_bodies(body_count):
    rng, generator = random.Random(0), RequestGenerator("varied")
    return [generator.make_text_request(generator.generate_text(rng.randint(5, 90)), 1) for _ in range(body_count)]


def run_closed_loop(model, costs, client_count, request_count):
    """Step the scheduler directly over llama.cpp, so that the counts do not depend on thread timing.

    Returns the fraction of forward passes that reused a graph, and the fraction of tokens that were padding.
    """
    with load_with_costs(model, costs, mmproj="none") as decider:
        runtime = decider.pipeline.runtime
        runtime.engine.close()
        runner = runtime.runner
        scheduler = Scheduler(runner, runtime.engine.limits, CostModel(costs), 2**30, wake=lambda: None)
        for sequence in range(runtime.placement.n_sequences):
            runner.clear(sequence)
        parsed = [systemone.parse_request(body).request for body in make_varied_bodies(1 + request_count)]
        engine_requests = [
            EngineRequest([PromptBuilder(runtime.compiler, request, ()).build_prompt(request.questions[0], (0, 1))])
            for request in parsed
        ]
        scheduler.add(engine_requests.pop())  # caches the template prefix
        run_until_idle(scheduler)
        runner.forward_passes = runner.graphs_reused = scheduler.tokens_computed = scheduler.padding_tokens = 0
        while engine_requests:
            while engine_requests and len(scheduler.requests) < client_count:
                scheduler.add(engine_requests.pop())
            scheduler.step()
        run_until_idle(scheduler)
        scheduler.close()
    return runner.graphs_reused / runner.forward_passes, scheduler.padding_tokens / scheduler.tokens_computed


@pytest.mark.parametrize(("client_count", "request_count", "min_reuse_ratio"), [(1, 40, 0.85), (64, 640, 0.5)])
@pytest.mark.slow
def test_fast_gpu_reuses_graph_across_prompt_lengths(word_token_models, client_count, request_count, min_reuse_ratio):
    reuse_ratio, _ = run_closed_loop(word_token_models["q8_0"], FAST_GPU_COSTS, client_count, request_count)
    assert reuse_ratio >= min_reuse_ratio


@pytest.mark.parametrize(("client_count", "request_count", "max_padding_ratio"), [(1, 20, 0), (64, 128, 0.1)])
def test_slow_gpu_uses_little_padding(word_token_models, client_count, request_count, max_padding_ratio):
    _, padding_ratio = run_closed_loop(word_token_models["q8_0"], SLOW_GPU_COSTS, client_count, request_count)
    assert padding_ratio <= max_padding_ratio


def test_server_logs_profiled_costs_and_exports_graph_reuse(word_token_models):
    flags = ["--policy", "batched", "--threads", 1, "--mmproj", "none"]
    with run_server(word_token_models["q8_0"], *flags, setup_code=LONG_PROFILING_SETUP) as server:
        for word in ("late", "help", "blue", "week"):
            server.post_decision({"state": word, "questions": NOUL})
        assert re.search(r"Measured costs: per token [\d.]+ ms; forward overhead [\d.]+ ms", server.read_log())
        assert 2 <= server.get_metric("jev_graphs_reused_total") < server.get_metric("jev_forward_passes_total")


@pytest.fixture(scope="module")
def image_requests():
    """Request bodies with images, each with its expected number of forward passes."""
    generator = RequestGenerator("pictures")
    two_image_body = generator.make_text_request(generator.generate_text(8), 6) | {
        "images": [make_test_image(1, (640, 352)), make_test_image(2, (256, 256))]
    }
    return [(generator.make_image_request(1, (320, 224)), 1), (generator.make_video_request(1), 1), (two_image_body, 2)]


@pytest.mark.parametrize("costs", [FAST_GPU_COSTS, SLOW_GPU_COSTS, None], ids=["fast", "slow", "measured"])
def test_images_need_no_extra_forward_pass(word_token_models, image_requests, costs):
    with (
        patch_costs(costs) if costs else nullcontext(),
        Decider(word_token_models["q8_0"], threads=1, policy="batched") as decider,
    ):
        for body, expected_pass_count in image_requests:
            assert measure_counter_deltas(decider, [body]).forward_passes == expected_pass_count


@pytest.mark.parametrize("costs", [FAST_GPU_COSTS, SLOW_GPU_COSTS], ids=["fast", "slow"])
def test_images_in_shared_pass_match_serial_answers(word_token_models, image_requests, costs):
    image_bodies, text_bodies = [body for body, _ in image_requests], make_varied_bodies(9)
    # New questions on the same states, which recur often enough to be cached.
    follow_ups = [
        image_body | {"questions": text_body["questions"]}
        for image_body, text_body in zip(image_bodies * 3, text_bodies, strict=True)
    ]
    bodies = image_bodies + follow_ups + text_bodies
    with Decider(word_token_models["f32"], threads=1) as serial_decider:
        expected = [get_probabilities(serial_decider.submit(body).result()) for body in bodies]
    with load_with_costs(word_token_models["f32"], costs) as decider:
        sequential_results = [decider.submit(body, debug=True).result() for body in bodies]
        assert sequential_results[len(image_bodies + follow_ups) - 1]["x_jev"]["tokens_reused"] > 128
    with load_with_costs(word_token_models["f32"], costs) as decider:
        futures = [decider.submit(body) for body in bodies]
        concurrent_results = [future.result() for future in futures]
    for results in sequential_results, concurrent_results:
        for result, expected_probabilities in zip(results, expected, strict=True):
            assert get_probabilities(result) == pytest.approx(expected_probabilities, rel=0, abs=1e-4)


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that llama.cpp evaluates. `cb_eval` sees every node, and each graph has one named attn_norm-0."""
    graph_nodes, create_context = [], llama_cpp.llama_init_from_model
    get_tensor_name = backend.bind_ggml_function("ggml_get_name", ctypes.c_char_p, ctypes.c_void_p)

    @llama_cpp.ggml_backend_sched_eval_callback
    def on_eval(tensor, is_query, _):
        if is_query and get_tensor_name(tensor) == b"attn_norm-0":
            graph_nodes.append(tensor)
        return False

    def create_instrumented_context(model, params):
        params.cb_eval = on_eval
        return create_context(model, params)

    monkeypatch.setattr(llama_cpp, "llama_init_from_model", create_instrumented_context)
    return graph_nodes


@pytest.mark.parametrize(("model", "policy"), [("hybrid", "batched"), ("hybrid", "serial"), ("attention", "batched")])
def test_forward_pass_counter_matches_llama_cpp_graph_count(word_token_models, llama_dir, graphs, model, policy):
    rng, generator = random.Random(1), RequestGenerator(1)
    bodies = [
        generator.make_text_request(generator.generate_text(rng.randint(5, 150)), rng.randint(1, 4)) for _ in range(12)
    ]
    bodies += [generator.make_image_request(2, (128, 96)), generator.make_video_request(1)] if model == "hybrid" else []
    with Decider(word_token_models["q8_0"] if model == "hybrid" else llama_dir, threads=1, policy=policy) as decider:
        runner = decider.pipeline.runtime.runner
        del graphs[: len(graphs) - runner.forward_passes]  # the profiling runs at load time
        for future in [decider.submit(body) for body in bodies]:
            future.result()
        assert runner.forward_passes == len(graphs) > 2
        if policy == "batched":  # also check a ragged batch, which the scheduler never builds for a hybrid model
            for sequence in range(3):
                runner.clear(sequence)
            runner.run(
                [
                    Chunk(sequence_id, np.ones(size, dtype=np.int64), 0, needs_output=True)
                    for sequence_id, size in enumerate((9, 20, 9))
                ]
            )
            assert runner.forward_passes == len(graphs)


def test_engine_recovers_after_batch_runs_out_of_memory(model_dir, decider, monkeypatch):
    with Decider(model_dir, threads=1, policy="batched") as batched_decider:
        with monkeypatch.context() as patch:
            patch.setattr(llama_cpp, "llama_decode", lambda context, batch: -2)
            with pytest.raises(OverloadedError, match="ran out of memory"):
                batched_decider.decide("late", NOUL)
        actual = get_probabilities(batched_decider.decide("late", NOUL))
    assert actual == pytest.approx(get_probabilities(decider.decide("late", NOUL)), abs=2e-3)
