"""Estimated buffer sizes, compared with the allocations that llama.cpp logs on the CPU."""

import os
import re
from dataclasses import replace

import gguf
import llama_cpp
import numpy as np
import pytest

from convert.standin import write_checkpoint
from jev_gguf import Decider, ModelError
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.engine.continuations import MAX_TRIE_NODES
from jev_gguf.gguf_header import read_header
from jev_gguf.llama import backend
from jev_gguf.llama.kernels.dispatch import choose_kernels
from jev_gguf.llama.runner import LlamaRunner
from jev_gguf.models import catalog, resolve_model, synthetic_headers
from jev_gguf.placement import planner
from jev_gguf.placement.memory import MemoryEstimator
from jev_gguf.settings import Settings

SETTINGS = [
    {"policy": "serial", "context": 32768, "batch_size": 128, "kernels": "off"},
    {"policy": "batched", "context": 16384, "batch_size": 512, "sequences": 4},
    {"policy": "batched", "context": 5000, "batch_size": 512, "sequences": 12},
    {"policy": "batched", "context": 32768, "batch_size": 2048, "sequences": 32},
]


def parse_logged_bytes(pattern):
    """Sum the bytes in the last consecutive run of matching log lines. Weights are logged per mapped range."""
    runs = re.findall(rf"(?:.*{pattern}.*\n)+", "\n".join(backend.get_recent_log()) + "\n")
    return sum(map(float, re.findall(r"([\d.]+) MiB", runs[-1]))) * 2**20


def estimate_host_buffers(header, flags):
    placement = planner.plan_placement(header, None, Settings(gpu_layers=0, **flags), [])
    return MemoryEstimator(header).estimate_buffers(placement)[1]


@pytest.mark.parametrize("flags", [*SETTINGS, SETTINGS[1] | {"kv_cache": "q8_0"}])
def test_buffer_estimates_are_within_10_percent(flags, model_dir):
    expected = estimate_host_buffers(read_header(resolve_model(model_dir, Settings()).model), flags)
    with Decider(model_dir, mmproj="none", gpu_layers=0, threads=1, **flags):
        assert expected.weights == pytest.approx(parse_logged_bytes("model buffer size ="), rel=0.1)
        assert expected.kv == pytest.approx(parse_logged_bytes("KV buffer size ="), rel=0.1)
        assert expected.recurrent == pytest.approx(parse_logged_bytes("RS buffer size ="), rel=0.1)
        assert expected.compute == pytest.approx(parse_logged_bytes("compute buffer size ="), rel=0.1)


def test_compute_estimate_with_custom_attention_kernel_is_within_10_percent(model_dir):
    with Decider(model_dir, mmproj="none", gpu_layers=0, threads=1) as decider:
        runtime = decider.pipeline.runtime
        expected = MemoryEstimator(runtime.header).estimate_buffers(runtime.placement)[1]
        assert expected.compute == pytest.approx(parse_logged_bytes("compute buffer size ="), rel=0.1)


def write_sparse_gguf(header, path):
    """Write a GGUF file with the tensor shapes of `header`, whose weights are a hole in a sparse file."""
    writer = gguf.GGUFWriter(path, header.architecture)
    for key, value in header.fields.items():
        if isinstance(value, int):
            writer.add_uint32(key, value)
        elif isinstance(value, list):
            writer.add_array(key, value)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(header.tensors["token_embd.weight"].shape[1])
    writer.add_layer_norm_rms_eps(1e-6)
    if header.architecture == "qwen35":
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    for name, tensor in header.tensors.items():
        tensor_type = gguf.GGMLQuantizationType(tensor.type)
        writer.add_tensor_info(name, tensor.shape[::-1], np.dtype("float32"), tensor.nbytes, tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + sum(tensor.nbytes + 32 for tensor in header.tensors.values()))


def load_sparse_model(header, path):
    write_sparse_gguf(header, path)
    backend.init_backend()
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers, params.no_alloc, params.use_extra_bufts = 0, True, False
    params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    path.unlink()
    assert model, backend.pop_errors()
    return model


def fuse_tensors(header):
    """Fuse tensors as jev-gguf's converter does. The published files store them separately."""
    tensors = dict(header.tensors)
    for first, second, fused_name in (
        ("attn_qkv", "attn_gate", "attn_qkv_gate"),
        ("ssm_beta", "ssm_alpha", "ssm_beta_alpha"),
    ):
        for name in [name for name in tensors if f".{first}." in name]:
            first_tensor, second_tensor = tensors.pop(name), tensors.pop(name.replace(first, second))
            tensors[name.replace(first, fused_name)] = replace(
                first_tensor, shape=(first_tensor.shape[0], first_tensor.shape[1] + second_tensor.shape[1])
            )
    return replace(header, tensors=tensors)


@pytest.mark.parametrize("layout", [lambda header: header, fuse_tensors], ids=["published", "fused"])
@pytest.mark.skipif(os.name == "nt", reason="needs sparse files")
@pytest.mark.parametrize("variant", catalog.VARIANTS, ids=lambda variant: variant.size)
def test_compute_estimate_is_within_10_percent_for_published_shapes(variant, layout, tmp_path):
    header = synthetic_headers.requantize_header(layout(synthetic_headers.build_model_header(variant)), "Q4_K_M")
    model = load_sparse_model(header, tmp_path / "sparse.gguf")
    for flags in SETTINGS:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.kv_unified, options.op_offload = flags["context"], True, False
        options.n_seq_max = flags.get("sequences", 1)
        options.n_outputs_max = max(options.n_seq_max, MAX_TRIE_NODES)
        options.n_batch = options.n_ubatch = flags["batch_size"]
        options.flash_attn_type = int(flags["policy"] == "batched")
        llama_cpp.llama_free(llama_cpp.llama_init_from_model(model, options))
        assert estimate_host_buffers(header, flags).compute == pytest.approx(
            parse_logged_bytes("compute buffer size ="), rel=0.1
        )
    llama_cpp.llama_model_free(model)


def parse_logged_kv_bytes(log):
    """Sum the bytes of the last two logged KV caches: full attention and sliding window."""
    sizes = re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log)
    return sum(map(float, sizes[-2:])) * 2**20


@pytest.mark.skipif(os.name == "nt", reason="needs sparse files")
def test_kv_and_compute_estimates_match_gemma4_31b(tmp_path, caplog):
    caplog.set_level("DEBUG", "jev_gguf.llama")
    header = synthetic_headers.requantize_header(synthetic_headers.build_model_header(catalog.GEMMA_VARIANT), "Q4_K_M")
    model = load_sparse_model(header, tmp_path / "sparse.gguf")
    for flags in [*SETTINGS, SETTINGS[1] | {"kv_cache": "q8_0"}]:
        placement = planner.plan_placement(header, None, Settings(gpu_layers=0, **flags), [])
        LlamaRunner(model, placement, 1, [0], None, choose_kernels("off")).close()
        assert estimate_host_buffers(header, flags).kv == pytest.approx(parse_logged_kv_bytes(caplog.text), rel=0.001)
        assert estimate_host_buffers(header, flags).compute == pytest.approx(
            parse_logged_bytes("compute buffer size ="), rel=0.1
        )
    llama_cpp.llama_model_free(model)


def test_kv_estimate_excludes_layers_that_share_kv(tmp_path, caplog):
    caplog.set_level("DEBUG", "jev_gguf.llama")
    model, _ = convert_checkpoint(
        write_checkpoint(tmp_path / "mixed", "tiny-gemma4-mixed"), tmp_path, "f16", projector=False
    )
    with Decider(model, gpu_layers=0, threads=1, readout="letters", policy="batched"):
        assert estimate_host_buffers(read_header(model), {"policy": "batched"}).kv == pytest.approx(
            parse_logged_kv_bytes(caplog.text), rel=0.001
        )


def test_load_retries_smaller_placement_and_logs_after_allocation_failure(model_dir, monkeypatch, caplog):
    original_init = llama_cpp.llama_init_from_model
    monkeypatch.setattr(
        llama_cpp,
        "llama_init_from_model",
        lambda model, params: original_init(model, params) if params.n_ctx <= 8192 else None,
    )
    with Decider(model_dir, mmproj="none", gpu_layers=0, threads=1) as decider:
        assert decider.pipeline.runtime.placement.n_ctx == 8192
    assert caplog.text.count("retrying with a smaller placement") == 2
    with pytest.raises(ModelError, match="--context"):
        Decider(model_dir, mmproj="none", gpu_layers=0, threads=1, context=16384)


def test_unreadable_projector_is_not_treated_as_oom(model_file, projector_file, write_community_gguf, tmp_path, caplog):
    write_community_gguf(projector_file, path := tmp_path / "mmproj.gguf", {"clip.projector_type": "unknown_type"})
    with pytest.raises(ModelError, match=r"cannot load .*mmproj.gguf.*unknown_type"):
        Decider(model_file, mmproj=path, threads=1)
    assert "retrying with a smaller placement" not in caplog.text


def test_llama_warnings_are_logged_once_and_absent_for_valid_model(model_dir, caplog):
    Decider(model_dir, threads=1, policy="batched", head="labels").close()
    assert "llama.cpp:" not in caplog.text
    for _ in range(2):
        backend.log_callback(3, b"sched_reserve: Flash Attention not supported, set to disabled\n", None)
    assert caplog.text.count("llama.cpp: sched_reserve: Flash Attention not supported") == 1
