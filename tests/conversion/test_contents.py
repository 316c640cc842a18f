"""The contents of converted files. tests/fidelity checks their answers against transformers."""

import json
import tracemalloc

import gguf
import numpy as np
import pytest

from convert.compare import iter_tensor_differences
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.conversion.layout import GgufLayout, Tensor
from jev_gguf.conversion.writer import write_gguf
from jev_gguf.gguf_header import read_header
from jev_gguf.models import resolve_model
from jev_gguf.settings import Settings

Type = gguf.GGMLQuantizationType


def diff_tensors(first, second):
    return list(iter_tensor_differences(gguf.GGUFReader(first), gguf.GGUFReader(second)))


def test_convert_records_format_pixel_limits_and_calibration(copy_checkpoint, tmp_path):
    source, calibration = copy_checkpoint(), '{"temperatures": {"choice:4": 1.2}, "source": "étalonnage"}'
    (source.directory / "calibration.json").write_bytes(calibration.encode("utf-8-sig"))
    source.edit_json(
        "processor_config.json", lambda content: content["image_processor"]["size"].update(longest_edge=1_000_000)
    )
    model, projector = convert_checkpoint(source.directory, tmp_path / "out", name="Org/One mmproj:4b")

    assert (model.name, projector.name) == ("Org-One---4b.Q8_0.gguf", "Org-One---4b.mmproj-F16.gguf")
    fields = read_header(model).fields
    assert fields["general.name"] == "Org/One mmproj:4b"
    assert {key: value for key, value in fields.items() if key.startswith("jev.")} == {
        "jev.version": 2,
        "jev.format": "onejev",
        "jev.calibration": calibration,
        "jev.image.min_pixels": 65_536,
        "jev.image.max_pixels": 1_000_000,
        "jev.video.min_pixels": 4096,
        "jev.video.max_pixels": 25_165_824,
    }


def test_convert_reads_pixel_limits_from_legacy_preprocessor_config(copy_checkpoint, tmp_path):
    source = copy_checkpoint()
    processor_config = json.loads((source.directory / "processor_config.json").read_text())["image_processor"]
    (source.directory / "processor_config.json").unlink()
    (source.directory / "preprocessor_config.json").write_text(json.dumps(processor_config | {"max_pixels": 200_704}))
    fields = read_header(convert_checkpoint(source.directory, tmp_path / "out")[0]).fields
    assert (fields["jev.image.min_pixels"], fields["jev.image.max_pixels"]) == (65_536, 200_704)
    assert "jev.video.max_pixels" not in fields


@pytest.mark.parametrize("has_mtp_weights", [False, True])
def test_convert_omits_mtp_layer(copy_checkpoint, tmp_path, has_mtp_weights):
    source = copy_checkpoint()
    assert json.loads((source.directory / "config.json").read_text())["text_config"]["mtp_num_hidden_layers"] == 1
    if has_mtp_weights:
        source.edit_tensors(lambda tensors: tensors.update({"mtp.norm.weight": ("BF16", [256], bytes(512))}))
    fields = read_header(convert_checkpoint(source.directory, tmp_path / "out")[0]).fields
    assert fields["qwen35.block_count"] == 4
    assert "qwen35.nextn_predict_layers" not in fields


@pytest.mark.parametrize(
    ("quant", "matrix_type", "projector_type", "tolerance"),
    [
        ("f16", Type.F16, Type.F16, 1e-6),
        ("bf16", Type.BF16, Type.BF16, 0),
        ("q8_0", Type.Q8_0, Type.F16, 0.01),
        ("Q6_k", Type.Q6_K, Type.F16, 0.03),
        ("q4_k_m", Type.Q4_K, Type.F16, 0.1),
        ("q4_0", Type.Q4_0, Type.F16, 0.1),
    ],
)
def test_quantized_weights_match_f32_within_tolerance(
    get_checkpoint, tmp_path, quant, matrix_type, projector_type, tolerance
):
    f32_tensors = gguf.GGUFReader(convert_checkpoint(get_checkpoint("tiny"), tmp_path, "f32")[0]).tensors
    model, projector = convert_checkpoint(get_checkpoint("tiny"), tmp_path, quant)
    quantized = {tensor.name: tensor for tensor in gguf.GGUFReader(model).tensors}

    assert quantized["blk.0.ffn_up.weight"].tensor_type == matrix_type
    assert quantized["blk.0.ssm_conv1d.weight"].tensor_type == Type.F32
    assert read_header(projector).tensors["mm.0.weight"].type == projector_type
    for tensor in f32_tensors:
        values = gguf.dequantize(quantized[tensor.name].data, quantized[tensor.name].tensor_type)
        assert np.linalg.norm(values - tensor.data) <= tolerance * np.linalg.norm(tensor.data), tensor.name


def test_convert_omits_tied_lm_head(get_checkpoint, tmp_path):
    assert "output.weight" in read_header(convert_checkpoint(get_checkpoint("tiny"), tmp_path)[0]).tensors
    assert "output.weight" not in read_header(convert_checkpoint(get_checkpoint("tiny-moe"), tmp_path)[0]).tensors


def test_convert_gives_same_tensors_for_separate_and_stacked_experts(get_checkpoint, copy_checkpoint, tmp_path):
    def unstack_experts(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            dtype, (expert_count, row_count, column_count), data = tensors.pop(name)
            root, roles = name.rpartition(".")[0], ["gate", "up"] if "gate_up" in name else ["down"]
            experts = np.frombuffer(data, np.uint16).reshape(expert_count, len(roles), -1, column_count)
            for index, expert in enumerate(experts):
                for role, weight in zip(roles, expert, strict=True):
                    shape = [row_count // len(roles), column_count]
                    tensors[f"{root}.{index}.{role}_proj.weight"] = dtype, shape, weight.tobytes()

    source = copy_checkpoint("tiny-moe")
    source.edit_tensors(unstack_experts)
    stacked = convert_checkpoint(get_checkpoint("tiny-moe"), tmp_path / "stacked", "f32")[0]
    assert diff_tensors(convert_checkpoint(source.directory, tmp_path / "separate", "f32")[0], stacked) == []


def test_convert_gives_same_tensors_for_text_only_f32_export(get_checkpoint, copy_checkpoint, tmp_path):
    def export_text_as_f32(tensors):
        for name in list(tensors):
            _, shape, data = tensors.pop(name)
            if "visual" not in name:
                f32_bits = np.frombuffer(data, np.uint16).astype(np.uint32) << 16
                tensors[name.replace("language_model.", "")] = "F32", shape, f32_bits.tobytes()

    source = copy_checkpoint()
    source.edit_tensors(export_text_as_f32)
    source.edit_json(
        "config.json", lambda content: content.update(content.pop("text_config"), architectures=["Qwen3_5ForCausalLM"])
    )
    model, projector = convert_checkpoint(source.directory, tmp_path / "text", "f32")
    assert projector is None
    assert diff_tensors(model, convert_checkpoint(get_checkpoint("tiny"), tmp_path / "full", "f32")[0]) == []


def test_compare_reports_differing_tensor(get_checkpoint, copy_checkpoint, tmp_path):
    source = copy_checkpoint()
    source.edit_tensors(
        lambda tensors: tensors.update({"model.language_model.norm.weight": ("BF16", [256], bytes(512))})
    )
    differences = diff_tensors(
        convert_checkpoint(source.directory, tmp_path / "a")[0],
        convert_checkpoint(get_checkpoint("tiny"), tmp_path / "b")[0],
    )
    assert [line.split(":")[0] for line in differences] == ["output_norm.weight"]


def test_vocabulary_preserves_token_types_and_pads_with_unused_tokens(get_checkpoint, tmp_path):
    fields = gguf.GGUFReader(convert_checkpoint(get_checkpoint("tiny"), tmp_path)[0]).fields
    tokens, token_types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    type_by_token = dict(zip(tokens, token_types, strict=True))
    assert [type_by_token[token] for token in ("JU", "<|im_end|>", "</think>", tokens[-1])] == [
        gguf.TokenType.NORMAL,
        gguf.TokenType.CONTROL,
        gguf.TokenType.USER_DEFINED,
        gguf.TokenType.UNUSED,
    ]
    assert tokens[fields["tokenizer.ggml.eos_token_id"].contents()] == "<|im_end|>"


def test_writer_peak_memory_is_independent_of_tensor_size(tmp_path):
    table = np.full((16384, 1024), 0x3F80, np.uint16)  # 64 MiB as f32
    tracemalloc.start()
    try:
        write_gguf(tmp_path / "big", GgufLayout("llama", {}, [Tensor("token_embd.weight", [table])]), Type.Q8_0, float)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
    [stored] = gguf.GGUFReader(tmp_path / "big").tensors
    assert np.allclose(gguf.dequantize(stored.data[-1], Type.Q8_0), 1, atol=1e-3)


@pytest.mark.slow
def test_smolvlm_converts_with_plain_format_and_one_tile(fallback_model_dir):
    files = resolve_model(fallback_model_dir, Settings())
    fields = read_header(files.model).fields
    assert (fields["jev.format"], fields["tokenizer.ggml.pre"]) == ("plain", "smollm")
    assert read_header(files.mmproj).fields["clip.vision.preproc_image_size"] == 512
