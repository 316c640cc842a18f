"""The real GPU code path, on ggml's RPC backend. Functions that load a model run in a subprocess."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

from bench.gpu.rpc_device import emulate_gpus, ensure_library, run_in_subprocess
from convert.standin_reranker import DOCUMENTS, QUERY, write_reranker
from jev_gguf import Decider, JevError
from jev_gguf.engine.fairness import Priority
from jev_gguf.engine.prompt import MediaChunk
from jev_gguf.llama import backend, devices
from jev_gguf.offline.fidelity.record import ReferenceRecord
from jev_gguf.placement.capacity import GIB, MARGIN_BYTES
from jev_gguf.placement.memory import MemoryEstimator
from jev_gguf.schema.answers import log_softmax
from tests.helpers import (
    ASSUMED_COSTS_SETUP,
    DATA_DIRECTORY,
    NOUL,
    generate_text,
    get_probabilities,
    make_data_url,
    make_test_image,
    run_server,
)

MIB = 2**20
BASE_SETTINGS = {"threads": 1, "max_image_tokens": 256}


@pytest.fixture(scope="module", autouse=True)
def rpc_library():
    if sys.platform != "linux":
        pytest.skip("the emulated GPUs are built on Linux only")
    try:
        ensure_library()
    except subprocess.CalledProcessError as error:
        if "pip" not in error.cmd:
            raise
        pytest.skip("the llama-cpp-python source cannot be downloaded")


def get_used_vram():
    return {gpu.name: gpu.total_bytes - gpu.free_bytes for gpu in devices.iter_gpus()}


def replay_reference_cases(model, record_name, **settings):
    """Submit all recorded cases concurrently. Return the maximum drift, the placement and each GPU's used bytes."""
    cases = ReferenceRecord.load(DATA_DIRECTORY / record_name).cases
    with Decider(model, **BASE_SETTINGS | settings) as decider:
        futures = [decider.submit(case.request, debug=True, readout="letters-v1") for case in cases]
        drifts = [
            np.abs(np.exp(log_softmax(np.array(logits))) - case.probabilities[question_id]).max()
            for case, future in zip(cases, futures, strict=True)
            for question_id, logits in future.result()["x_jev"]["logits"].items()
        ]
        return np.max(drifts), decider.pipeline.runtime.placement, get_used_vram()


@pytest.mark.slow
def test_offload_places_layers_and_projector_on_gpu_with_more_free_memory(model_dir):
    with emulate_gpus(900 * MIB, 8 * GIB) as gpus:
        drift, placement, used_vram = run_in_subprocess(
            gpus.environment, replay_reference_cases, model_dir, "tiny.json"
        )
    assert drift <= 2e-3
    assert placement.tensor_split == {"RPC1": 5} and placement.projector_on_gpu and placement.label_head
    assert placement.num_vision_encoders == 2
    assert used_vram["RPC0"] == 0 < used_vram["RPC1"]


@pytest.mark.slow
def test_gemma4_runs_on_gpu_with_small_sliding_window_cache_and_lm_head_on_host(gemma_dir):
    settings = {"max_image_tokens": 2048, "sequences": 4, "batch_size": 512}
    with emulate_gpus(8 * GIB) as gpus:
        drift, placement, _ = run_in_subprocess(
            gpus.environment, replay_reference_cases, gemma_dir, "tiny-gemma4.json", **settings
        )
    assert drift <= 2e-3
    assert placement.label_head and placement.projector_on_gpu and placement.swa_cache_cells < placement.n_ctx


@pytest.mark.slow
def test_partial_offload_with_full_lm_head_keeps_large_batches(model_dir):
    with emulate_gpus(8 * GIB) as gpus:
        settings = {"gpu_layers": 3, "head": "full", "projector_device": "cpu"}
        drift, placement, _ = run_in_subprocess(
            gpus.environment, replay_reference_cases, model_dir, "tiny.json", **settings
        )
    assert drift <= 2e-3
    assert placement.streams_weights and placement.pinned and placement.n_batch >= 1024


@pytest.mark.slow
def test_offload_splits_model_that_fits_neither_gpu(llama_dir):
    settings = {"context": 65536, "sequences": 4, "batch_size": 512}
    with emulate_gpus(8 * GIB) as gpus:
        _, single_gpu_placement, used_vram = run_in_subprocess(
            gpus.environment, replay_reference_cases, llama_dir, "tiny-llama.json", **settings
        )
    gpu_bytes = MARGIN_BYTES + int(0.9 * used_vram["RPC0"])
    with emulate_gpus(gpu_bytes, gpu_bytes) as gpus:
        drift, split_placement, used_vram = run_in_subprocess(
            gpus.environment, replay_reference_cases, llama_dir, "tiny-llama.json", **settings
        )
    assert drift <= 2e-3
    assert (len(split_placement.tensor_split), split_placement.gpu_layers) == (2, single_gpu_placement.gpu_layers)
    assert all(0 < used_bytes <= 1.1 * (gpu_bytes - MARGIN_BYTES) for used_bytes in used_vram.values())


def measure_buffers(model, **settings):
    """Return the estimated buffer sizes, the sizes that llama.cpp logs, and the GPU's used bytes."""
    with Decider(model, threads=1, **settings) as decider:
        runtime = decider.pipeline.runtime
        estimator = MemoryEstimator(runtime.header, runtime.projector_header, 2048)
        estimated = estimator.estimate_buffers(runtime.placement)[0]
        sizes = re.findall(r"RPC0\S* (\w+) buffer size = +([\d.]+) MiB", "\n".join(backend.get_recent_log()))
        return estimated, {name: float(size) * MIB for name, size in sizes}, get_used_vram()["RPC0"]


@pytest.mark.parametrize("settings", [{}, {"gpu_layers": 3, "sequences": 4, "mmproj": "none", "head": "full"}])
@pytest.mark.slow
def test_gpu_memory_estimate_is_within_10_percent(model_dir, settings):
    with emulate_gpus(8 * GIB, threads=2) as gpus:
        estimated, reported, used_vram = run_in_subprocess(gpus.environment, measure_buffers, model_dir, **settings)
    assert estimated.weights == pytest.approx(reported["model"], rel=0.1)
    assert estimated.kv == pytest.approx(reported["KV"], rel=0.1)
    assert estimated.recurrent == pytest.approx(reported["RS"], rel=0.1)
    assert estimated.compute == pytest.approx(reported["compute"] + reported.get("h_nextn", 0), rel=0.1)
    assert estimated.total == pytest.approx(used_vram, rel=0.1)


@pytest.mark.slow
def test_engine_forks_states_on_gpu_and_uses_snapshots_when_sequences_run_out(model_dir, decider):
    states = [generate_text(seed, 120) for seed in range(4)]
    questions = [{"q": {"type": "noul", "instructions": f"Is it {word}?"}} for word in ("late", "blue", "open")]
    flags = ["--threads", 1, "--sequences", 3, "--mmproj", "none"]
    with (
        emulate_gpus(8 * GIB) as gpus,
        run_server(model_dir, *flags, env=gpus.environment, setup_code=ASSUMED_COSTS_SETUP) as server,
    ):
        for question in questions:
            results = [server.post_decision({"state": state, "questions": question}, debug=1) for state in states]
            for state, result in zip(states, results, strict=True):
                expected = get_probabilities(decider.decide(state, question))
                assert get_probabilities(result) == pytest.approx(expected, abs=2e-3)
        assert all(result["x_jev"]["tokens_computed"] < result["usage"]["input_tokens"] / 5 for result in results)
        # One sequence holds the template prefix and one is running, which leaves one for the four states.
        assert server.get_metric("jev_snapshots_saved_total") == server.get_metric("jev_snapshots_restored_total") == 3
        assert "4 of 4 layers on the GPU" in server.read_log()


@pytest.mark.slow
def test_fallback_model_classifies_text_and_image_on_gpu_over_http(fallback_model_dir):
    drawing = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(drawing).ellipse((160, 80, 480, 400), fill="green")
    color_question = {
        "type": "choice",
        "instructions": "What colour is the shape?",
        "criteria": ["red", "green", "blue"],
    }
    intents = ["a refund", "to track a parcel", "to reset a password"]
    intent_question = {"type": "choice", "instructions": "What does the customer want?", "criteria": intents}
    with (
        emulate_gpus(8 * GIB, threads=2) as gpus,
        run_server(fallback_model_dir, "--batch-size", 256, env=gpus.environment) as server,
    ):
        image_result = server.post_decision(
            {"state": "", "images": [make_data_url(drawing)], "questions": {"q": color_question}}
        )
        text_result = server.post_decision(
            {"state": "I forgot my password and cannot sign in.", "questions": {"q": intent_question}}
        )
        assert "30 of 30 layers on the GPU, 2 copies of the projector on the GPU" in server.read_log()
    assert image_result["answers"]["q"]["choice"] == "green"
    assert text_result["answers"]["q"]["choice"] == "to reset a password"


@pytest.mark.slow
def test_q8_kv_cache_drift_is_small_on_gpu(model_dir):
    with emulate_gpus(8 * GIB) as gpus:
        drift, placement, _ = run_in_subprocess(
            gpus.environment, replay_reference_cases, model_dir, "tiny.json", kv_cache="q8_0"
        )
    assert placement.kv_cache == "q8_0"
    assert drift <= 0.02


def run_image_request(model, **settings):
    with Decider(model, **BASE_SETTINGS | settings) as decider:
        result = decider.decide("", NOUL, images=[make_test_image(1)])
        return get_probabilities(result), decider.pipeline.runtime.placement, get_used_vram()


@pytest.mark.slow
def test_zero_gpu_layers_allocates_no_gpu_memory(model_dir):
    with emulate_gpus(8 * GIB) as gpus:
        _, placement, used_vram = run_in_subprocess(gpus.environment, run_image_request, model_dir, gpu_layers=0)
    assert (placement.tensor_split, used_vram) == ({}, {"RPC0": 0})


@pytest.mark.parametrize("gpu_bytes", [200 * MIB, 60 * MIB, 2 * MIB])
@pytest.mark.slow
def test_load_falls_back_to_smaller_placement_when_vram_is_overestimated(model_dir, decider, gpu_bytes):
    with emulate_gpus(gpu_bytes) as gpus:
        actual, placement, _ = run_in_subprocess(gpus.environment, run_image_request, model_dir, vram_bytes=8 * GIB)
    assert actual == pytest.approx(get_probabilities(decider.decide("", NOUL, images=[make_test_image(1)])), abs=2e-3)
    assert placement.n_sequences < 32 and bool(placement.gpu_layers) == (gpu_bytes > 2 * MIB)


def encode_images_with_varying_vram(model, gpus):
    def encode_image(side_length, seed):
        """Return the number of embedding rows, or the error message."""
        pixels = np.asarray(make_test_image(seed, (side_length, side_length)))
        try:
            parts = decider.pipeline.runtime.vision.build_prompt_parts([pixels], Priority(0, 0))
            return next(part for part in parts if isinstance(part, MediaChunk)).encode().result().shape[0]
        except JevError as error:
            return str(error)

    with Decider(model, **BASE_SETTINGS) as decider:
        gpus.resize(get_used_vram()["RPC0"])
        outcomes = [encode_image(512, 0), encode_image(1024, 1)]  # the largest planned size, then a larger one
        gpus.resize(0)
        outcomes.append(encode_image(256, 2))
        gpus.resize(8 * GIB)
        outcomes.append(encode_image(1024, 3))
        return outcomes, get_probabilities(decider.decide("", NOUL, images=[make_test_image(1)]))


@pytest.mark.slow
def test_vision_encoder_reports_oom_and_recovers(model_dir, decider):
    with emulate_gpus(8 * GIB) as gpus:
        outcomes, actual = run_in_subprocess(gpus.environment, encode_images_with_varying_vram, model_dir, gpus)
    planned_size_result, oversized_error, no_encoder_error, recovered_result = outcomes
    assert (planned_size_result, recovered_result) == (256, 1024)
    assert "failed to allocate" in oversized_error
    assert "not enough memory to load the vision encoder" in no_encoder_error
    assert actual == pytest.approx(get_probabilities(decider.decide("", NOUL, images=[make_test_image(1)])), abs=2e-3)


def encode_images_with_full_vram(model, gpus):
    with Decider(model, **BASE_SETTINGS) as decider:
        vision = decider.pipeline.runtime.vision
        gpus.resize(get_used_vram()["RPC0"])
        # Larger than the planned size, but the excess is less than one vision encoder's memory.
        parts_by_image = [
            vision.build_prompt_parts([np.asarray(make_test_image(seed, (544, 544)))], Priority(0, 0))
            for seed in range(3)
        ]
        media_chunks = [part for parts in parts_by_image for part in parts if isinstance(part, MediaChunk)]
        return [media_chunk.encode().result().shape[0] for media_chunk in media_chunks], len(vision._encoders)


@pytest.mark.slow
def test_second_vision_encoder_is_freed_on_oom(model_dir):
    with emulate_gpus(8 * GIB) as gpus:
        assert run_in_subprocess(gpus.environment, encode_images_with_full_vram, model_dir, gpus) == ([289] * 3, 1)


@pytest.mark.slow
def test_reranker_matches_reference_scores_on_gpu(tmp_path):
    body = {"query": QUERY, "documents": DOCUMENTS}
    checkpoint = write_reranker(tmp_path, "tied")
    with emulate_gpus(8 * GIB) as gpus, run_server(checkpoint, "--quant", "f32", env=gpus.environment) as server:
        results = server.client.post("/v1/rerank", json=body).json()["results"]
        assert "2 of 2 layers on the GPU" in server.read_log()
    expected = json.loads((DATA_DIRECTORY / "rerankers.json").read_bytes())["tied"]["default"]
    scores = {result["index"]: result["relevance_score"] for result in results}
    assert scores == pytest.approx(dict(enumerate(expected)), abs=2e-3)
