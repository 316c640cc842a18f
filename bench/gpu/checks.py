"""The checks run by `python -m bench.gpu`. Each loads models, so it is called in a subprocess."""

import logging
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from bench.harness.workloads import RequestGenerator
from jev_gguf import Decider
from jev_gguf.llama import devices
from jev_gguf.offline.fidelity.corpus import build_corpus
from jev_gguf.placement import planner
from jev_gguf.placement.memory import MemoryEstimator
from jev_gguf.schema.answers import log_softmax

# Drift is a question's largest absolute difference in option probability from the f32 model on the CPU.
# A GPU may multiply f32 weights in half precision. A wrong position, attention mask or sequence copy drifts above 0.1.
F32_TOLERANCE = 0.01
# At Q8_0, summation order alone can change a probability by 0.08, so the GPU's mean drift is compared with the CPU's.
Q8_RELATIVE_TOLERANCE, Q8_ABSOLUTE_TOLERANCE = 1.5, 0.002
_BASE_SETTINGS = {"context": 8192, "max_image_tokens": 256}


class DriftResult(NamedTuple):
    name: str
    drift: float
    tolerance: float


class MemoryUsage(NamedTuple):
    placement_summary: str  # the planner's description of how the model is loaded
    load_s: float
    estimated_bytes: int
    post_load_bytes: int
    post_inference_bytes: int


def measure_drift(f32_model: Path, q8_model: Path) -> list[DriftResult]:
    _disable_label_mass_warning()
    reference_probabilities = _compute_probabilities(f32_model, gpu_layers=0)

    def compute_drifts(model: Path, **settings: Any) -> list[float]:
        pairs = zip(reference_probabilities, _compute_probabilities(model, **settings), strict=True)
        return [float(np.abs(reference - actual).max()) for reference, actual in pairs]

    configurations: dict[str, dict[str, Any]] = {
        "sequential, no cache": {"concurrent": False, "cache_bytes": 0},
        "concurrent": {},
        "full LM head, 3 sequences": {"head": "full", "sequences": 3},
        "half of the layers": {"gpu_layers": 3},
    }
    results = []
    for name, configuration in configurations.items():
        drifts = compute_drifts(f32_model, **{"gpu_layers": 999} | configuration)
        results.append(DriftResult(f"f32, max: {name}", float(np.max(drifts)), F32_TOLERANCE))
    cpu_drift = fmean(compute_drifts(q8_model, gpu_layers=0, kernels="off"))
    tolerance = Q8_RELATIVE_TOLERANCE * cpu_drift + Q8_ABSOLUTE_TOLERANCE
    q8_drift = fmean(compute_drifts(q8_model, gpu_layers=999))
    q8_kv_cache_drift = fmean(compute_drifts(f32_model, gpu_layers=999, kv_cache="q8_0"))
    return [
        *results,
        DriftResult("Q8_0, mean", q8_drift, tolerance),
        DriftResult("f32 with a Q8_0 KV cache, mean", q8_kv_cache_drift, tolerance),
    ]


def _disable_label_mass_warning() -> None:
    """Silence the startup warning that the label tokens have low probability, as they do with random weights."""
    logging.getLogger("jev_gguf.inference.warm_up").disabled = True


def _compute_probabilities(model: Path, concurrent: bool = True, **settings: Any) -> list[Any]:
    """Return the option probabilities of each question in the corpus that `jev-gguf verify` uses."""
    with Decider(model, **_BASE_SETTINGS | settings) as decider:
        futures = (decider.submit(body, debug=True) for body in build_corpus().values())
        results = [future.result() for future in (list(futures) if concurrent else futures)]
    return [np.exp(log_softmax(np.array(row))) for result in results for row in result["x_jev"]["logits"].values()]


def measure_memory(model: Path) -> MemoryUsage:
    """Measure GPU memory use, excluding the driver context. Other processes' GPU memory use must stay constant."""
    _disable_label_mass_warning()

    def sum_free_vram() -> int:
        return sum(gpu.free_bytes for gpu in devices.iter_gpus())

    generator = RequestGenerator("memory")
    initial_free_bytes, start_time = sum_free_vram(), time.perf_counter()
    with Decider(model) as decider:
        load_s = time.perf_counter() - start_time
        post_load_bytes = initial_free_bytes - sum_free_vram()
        runtime, settings = decider.pipeline.runtime, decider.pipeline.settings
        word_counts = (*range(20, 84), 6000)
        bodies = [generator.make_text_request(generator.generate_text(word_count), 2) for word_count in word_counts]
        if runtime.vision:
            bodies += [generator.make_image_request(1, (2048, 1536)), generator.make_video_request(1)]
        for future in [decider.submit(body) for body in bodies]:
            future.result()
        estimator = MemoryEstimator(runtime.header, runtime.projector_header, settings.max_image_tokens)
        placement_summary = planner.describe_placement(
            runtime.placement, runtime.header, runtime.projector_header, settings
        )
        return MemoryUsage(
            placement_summary=placement_summary,
            load_s=load_s,
            estimated_bytes=estimator.estimate_buffers(runtime.placement)[0].total,
            post_load_bytes=post_load_bytes,
            post_inference_bytes=initial_free_bytes - sum_free_vram(),
        )


def list_gpu_names() -> list[str]:
    return [gpu.description for gpu in devices.iter_gpus()]
