"""The placement planner, on synthetic headers of each OneJev model size."""

import itertools
import math
from dataclasses import replace

import pytest

from jev_gguf import ModelError
from jev_gguf.llama.placement import GpuDevice
from jev_gguf.models import catalog, synthetic_headers
from jev_gguf.placement import planner
from jev_gguf.placement.capacity import GIB
from jev_gguf.placement.memory import MemoryEstimator
from jev_gguf.settings import Settings

SIZES = [variant.size for variant in catalog.VARIANTS]


def make_headers(size, quant="Q4_K_M"):
    variant = catalog.GEMMA_VARIANT if size == "31B" else catalog.find_variant_by_size(size)
    model = synthetic_headers.requantize_header(synthetic_headers.build_model_header(variant), quant)
    return model, synthetic_headers.build_projector_header(variant)


def make_gpus(*sizes_gib):
    return [GpuDevice(f"CUDA{i}", "a GPU", int(size * GIB), int(size * GIB)) for i, size in enumerate(sizes_gib)]


def estimate_gpu_buffers(model, projector, placement):
    return MemoryEstimator(model, projector, Settings().max_image_tokens).estimate_buffers(placement)[0]


@pytest.fixture(autouse=True)
def fake_host(monkeypatch):
    monkeypatch.setattr(planner, "get_host_memory_bytes", lambda: 64 * GIB)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("size", "parameter_count", "state_bytes", "kv_bytes_per_token"),
    [
        ("0.8B", 852_985_920, 20_201_472, 12_288),
        ("4B", 4_539_265_536, 52_690_944, 32_768),
        ("9B", 9_409_813_744, 52_690_944, 32_768),
        ("27B", 27_356_728_560, 156_893_184, 65_536),
        ("31B", 30_697_345_596 + 575_743_536, 0, 81_920 + 819_200),
    ],
)
def test_synthetic_headers_match_published_shapes(size, parameter_count, state_bytes, kv_bytes_per_token):
    model, projector = make_headers(size)
    tensors = [*model.tensors.values(), *projector.tensors.values()]
    assert sum(math.prod(tensor.shape) for tensor in tensors) == parameter_count
    assert sum(layer.state_bytes_per_sequence for layer in MemoryEstimator(model).layers) == state_bytes
    assert sum(layer.kv_bytes_per_token for layer in MemoryEstimator(model).layers) == kv_bytes_per_token


@pytest.mark.parametrize(
    ("size", "quant", "expected_mb"), [("0.8B", "Q8_0", 812), ("4B", "Q4_K_M", 2709), ("9B", "Q4_K_M", 5629)]
)
def test_synthetic_headers_match_published_file_sizes(size, quant, expected_mb):
    vocabulary_mb = 11
    weight_bytes = sum(tensor.nbytes for tensor in make_headers(size, quant)[0].tensors.values())
    assert weight_bytes / 1e6 + vocabulary_mb == pytest.approx(expected_mb, abs=1)


@pytest.mark.parametrize(("quant", "expected_gb"), [("Q8_0", 32.6), ("Q4_K_M", 18.7), ("IQ3_M", 14.4)])
def test_synthetic_gemma_headers_match_published_file_sizes(quant, expected_gb):
    weight_bytes = sum(tensor.nbytes for tensor in make_headers("31B", quant)[0].tensors.values())
    assert weight_bytes / 1e9 == pytest.approx(expected_gb, abs=0.05)


def test_kv_cache_grows_with_context_only_in_full_attention_layers():
    model, projector = make_headers("31B")
    flags = {"sequences": 4, "batch_size": 512}

    def estimate_kv_bytes(context):
        placement = planner.plan_placement(model, projector, Settings(context=context, **flags), make_gpus(48))
        return estimate_gpu_buffers(model, projector, placement).kv

    assert estimate_kv_bytes(32768) - estimate_kv_bytes(8192) == (32768 - 8192) * 81_920


def test_planner_fits_gemma_iq3_m_in_16_gb_with_q8_kv_cache():
    placement = planner.plan_placement(*make_headers("31B", "IQ3_M"), Settings(), make_gpus(16))
    assert (placement.streams_weights, placement.kv_cache, placement.label_head) == (False, "q8_0", True)


def test_planner_sizes_batch_to_hold_non_causal_image():
    model, projector = make_headers("31B")
    assert planner.plan_placement(model, projector, Settings(batch_size=64), []).n_batch == 280
    assert planner.plan_placement(model, projector, Settings(max_image_tokens=200), []).n_batch == 200
    assert planner.plan_placement(model, None, Settings(), []).n_batch == planner.SERIAL_BATCH_SIZE


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
@pytest.mark.parametrize("size", SIZES)
def test_planner_keeps_margin_and_offload_is_monotonic_in_vram(size, quant):
    model, projector = make_headers(size, quant)
    plans = {
        gib: planner.plan_placement(model, projector, Settings(), make_gpus(gib))
        for gib in (2, 4, 6, 8, 12, 16, 24, 48)
    }
    for gib, placement in plans.items():
        assert 0 < estimate_gpu_buffers(model, projector, placement).total <= gib * GIB - planner.MARGIN_BYTES
        assert (placement.policy, placement.label_head) == ("batched", True)
        assert placement.n_batch >= (1024 if placement.streams_weights else 512)
        assert placement.pinned == placement.streams_weights
    layers = [placement.gpu_layers for placement in plans.values()]
    assert layers == sorted(layers)
    best_placement = plans[48]
    assert best_placement.gpu_layers == model.get("block_count") + 1
    assert (best_placement.n_ctx, best_placement.n_sequences, best_placement.n_batch) == (32768, 32, 2048)
    assert best_placement.projector_on_gpu


def test_partial_offload_includes_every_layer_that_fits():
    model, projector = make_headers("27B")
    placement = planner.plan_placement(model, projector, Settings(), make_gpus(8))
    larger_placement = replace(placement, gpu_layers=placement.gpu_layers + 1)
    assert estimate_gpu_buffers(model, projector, larger_placement).total > 8 * GIB - planner.MARGIN_BYTES


def test_planner_uses_q8_kv_cache_only_to_keep_all_layers_on_gpu():
    model, projector = make_headers("27B")
    sizes = [15 + step / 20 for step in range(40)]
    plans = [planner.plan_placement(model, projector, Settings(), make_gpus(size)) for size in sizes]
    stages = [stage for stage, _ in itertools.groupby((plan.streams_weights, plan.kv_cache) for plan in plans)]
    assert stages == [(True, "f16"), (False, "q8_0"), (False, "f16")]
    size = next(size for size, plan in zip(sizes, plans, strict=True) if plan.kv_cache == "q8_0")
    for flags in ({"kv_cache": "f16"}, {"policy": "serial"}):
        fixed_placement = planner.plan_placement(model, projector, Settings(**flags), make_gpus(size))
        assert (fixed_placement.streams_weights, fixed_placement.kv_cache) == (True, "f16")


def test_planner_rejects_and_never_selects_unsupported_q8_kv_cache():
    model, _ = make_headers("27B")
    with pytest.raises(ModelError, match="requires the batched policy"):
        planner.plan_placement(model, None, Settings(kv_cache="q8_0"), [])
    unaligned_model = replace(model, fields=model.fields | {"qwen35.attention.key_length": 240})
    with pytest.raises(ModelError, match="multiple of 32"):
        planner.plan_placement(unaligned_model, None, Settings(kv_cache="q8_0"), make_gpus(24))
    assert {
        planner.plan_placement(unaligned_model, None, Settings(), make_gpus(15 + step / 20)).kv_cache
        for step in range(40)
    } == {"f16"}


def test_planner_duplicates_small_vision_encoder_and_drops_copy_first():
    model, projector = make_headers("0.8B", "Q8_0")
    best_placement = planner.plan_placement(model, projector, Settings(), make_gpus(24))
    insufficient_gib = (estimate_gpu_buffers(model, projector, best_placement).total + planner.MARGIN_BYTES - 1) / GIB
    assert best_placement.num_vision_encoders == 2
    assert planner.plan_placement(model, projector, Settings(), make_gpus(insufficient_gib)) == replace(
        best_placement, num_vision_encoders=1
    )
    assert planner.shrink_placement(best_placement, model, Settings()) == replace(best_placement, num_vision_encoders=1)
    assert planner.plan_placement(*make_headers("9B"), Settings(), make_gpus(48)).num_vision_encoders == 1


def test_label_head_keeps_entire_lm_head_off_gpu():
    model, projector = make_headers("9B", "Q8_0")
    full, labels = (
        planner.plan_placement(model, projector, Settings(head=head), make_gpus(24)) for head in ("full", None)
    )
    saved_bytes = (
        estimate_gpu_buffers(model, projector, full).total - estimate_gpu_buffers(model, projector, labels).total
    )
    hidden_state_bytes = (labels.n_batch + labels.n_sequences) * 4096 * 4
    assert saved_bytes == model.tensors["output.weight"].nbytes - hidden_state_bytes
    llama_model = replace(
        model,
        fields={
            key.replace("qwen35", "llama"): "llama" if value == "qwen35" else value
            for key, value in model.fields.items()
        },
    )
    assert not planner.plan_placement(llama_model, None, Settings(), make_gpus(24)).label_head
    with pytest.raises(ModelError, match="--head labels requires"):
        planner.plan_placement(llama_model, None, Settings(head="labels"), [])


def test_planner_honors_flags_and_adapts_other_parameters():
    model, projector = make_headers("9B")
    default_placement = planner.plan_placement(model, projector, Settings(), make_gpus(6))
    flags = Settings(context=32768, sequences=8, projector_device="gpu")
    fixed_placement = planner.plan_placement(model, projector, flags, make_gpus(6))
    assert (fixed_placement.n_ctx, fixed_placement.n_sequences, fixed_placement.projector_on_gpu) == (32768, 8, True)
    assert 0 < fixed_placement.gpu_layers < default_placement.gpu_layers
    assert planner.plan_placement(model, projector, Settings(gpu_layers=99), make_gpus(2)).gpu_layers == 33
    assert planner.plan_placement(model, projector, Settings(vram_bytes=6 * GIB), make_gpus(24)) == default_placement
    assert (
        planner.plan_placement(model, projector, Settings(policy="serial", sequences=8), make_gpus(24)).n_sequences == 1
    )


def test_planner_splits_model_across_unequal_gpus():
    model, projector = make_headers("27B")
    assert planner.plan_placement(model, projector, Settings(), make_gpus(12)).gpu_layers < 65
    assert planner.plan_placement(model, projector, Settings(), make_gpus(12, 8)).gpu_layers == 65


@pytest.mark.parametrize(
    ("size", "gpu_sizes_gib", "expected_gpus"),
    [
        ("0.8B", (0.9, 23), ["CUDA1"]),
        ("0.8B", (23, 0.9), ["CUDA0"]),
        ("9B", (24, 24), ["CUDA0"]),
        ("9B", (6, 7), ["CUDA1"]),
        ("27B", (8, 0.9, 12, 6), ["CUDA2", "CUDA0"]),
    ],
)
def test_planner_uses_fewest_gpus_that_fit_model(size, gpu_sizes_gib, expected_gpus):
    model, projector = make_headers(size)
    placement = planner.plan_placement(model, projector, Settings(), make_gpus(*gpu_sizes_gib))
    assert list(placement.tensor_split) == expected_gpus
    assert sum(placement.tensor_split.values()) == placement.gpu_layers == model.get("block_count") + 1


@pytest.mark.parametrize(("flags", "unqueried_count"), [({"gpu_layers": 0}, 3), ({}, 1)])
def test_planner_queries_only_needed_gpus(flags, unqueried_count):
    available = iter(make_gpus(2, 24, 24))
    planner.plan_placement(*make_headers("4B"), Settings(**flags), available)
    assert len(list(available)) == unqueried_count


def test_margin_counts_driver_context_once():
    measured = [GpuDevice("CUDA0", "a GPU", 6 * GIB - 2**28, 6 * GIB, context_bytes=2**28)]
    assert planner.plan_placement(*make_headers("27B"), Settings(), measured) == planner.plan_placement(
        *make_headers("27B"), Settings(), make_gpus(6)
    )


def test_planner_moves_experts_to_cpu_before_layers():
    dense, _ = make_headers("27B")
    tensors = {
        name.replace("ffn_up", "ffn_up_exps").replace("ffn_gate", "ffn_gate_exps"): tensor
        for name, tensor in dense.tensors.items()
    }
    moe_model = replace(dense, tensors=tensors)
    assert not planner.plan_placement(moe_model, None, Settings(), make_gpus(24)).cpu_experts
    assert planner.plan_placement(moe_model, None, Settings(cpu_experts=True), make_gpus(24)).cpu_experts
    low_vram_placement = planner.plan_placement(moe_model, None, Settings(), make_gpus(12))
    assert (low_vram_placement.cpu_experts, low_vram_placement.gpu_layers) == (True, 65)


def test_unloaded_mtp_layer_counts_in_gpu_layers_but_uses_no_memory():
    model, _ = make_headers("4B")
    mtp_model = replace(model, fields=model.fields | {"qwen35.block_count": 33, "qwen35.nextn_predict_layers": 1})
    base_placement, mtp_placement = (
        planner.plan_placement(header, None, Settings(), make_gpus(8)) for header in (model, mtp_model)
    )
    assert mtp_placement.gpu_layers == base_placement.gpu_layers + 1
    assert estimate_gpu_buffers(mtp_model, None, mtp_placement) == estimate_gpu_buffers(model, None, base_placement)


def test_cpu_placement_is_serial_and_reduces_context_on_low_memory(monkeypatch, caplog):
    model, projector = make_headers("9B")
    placement = planner.plan_placement(model, projector, Settings(), [])
    assert (placement.gpu_layers, placement.policy, placement.n_sequences, placement.n_ctx) == (0, "serial", 1, 32768)
    assert not placement.label_head
    assert caplog.text == ""
    monkeypatch.setattr(planner, "get_host_memory_bytes", lambda: 8 * GIB)
    assert planner.plan_placement(model, projector, Settings(), []).n_ctx < 32768


@pytest.mark.parametrize("flags", [{"gpu_layers": 99}, {"vram_bytes": 8 * GIB}, {"projector_device": "gpu"}, {}])
def test_planner_warns_when_gpu_is_requested_from_cpu_build(flags, caplog, monkeypatch):
    if not flags:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    placement = planner.plan_placement(*make_headers("4B"), Settings(**flags), [])
    assert (placement.gpu_layers, placement.projector_on_gpu) == (0, False)
    assert "THE GPU IS NOT USED" in caplog.text
    assert "`jev-gguf doctor --fix`" in caplog.text


def test_planner_warns_when_gpu_is_full(caplog):
    assert planner.plan_placement(*make_headers("4B"), Settings(), make_gpus(0.5)).gpu_layers == 0
    assert "THE GPU IS NOT USED: 0.5 GiB" in caplog.text


@pytest.mark.parametrize("size", [*SIZES, "31B"])
def test_retries_use_decreasing_vram_and_end_on_cpu(size):
    model, projector = make_headers(size)
    attempts = [planner.plan_placement(model, projector, Settings(), make_gpus(48))]
    while next_placement := planner.shrink_placement(attempts[-1], model, Settings()):
        attempts.append(next_placement)
        assert len(attempts) < 20
    vram_sizes = [
        estimate_gpu_buffers(model, projector, placement).total for placement in attempts if placement.gpu_layers
    ]
    assert vram_sizes == sorted(set(vram_sizes), reverse=True)
    assert (attempts[-1].gpu_layers, attempts[-1].policy, attempts[-1].n_ctx) == (0, "serial", 2048)


def test_retry_never_overrides_flag():
    model, projector = make_headers("9B")
    settings = Settings(
        context=32768, sequences=8, batch_size=2048, gpu_layers=33, projector_device="gpu", kv_cache="f16"
    )
    placement = planner.plan_placement(model, projector, settings, make_gpus(24))
    assert planner.shrink_placement(placement, model, settings) is None
