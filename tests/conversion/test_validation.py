import os

import pytest

from jev_gguf.conversion import convert_checkpoint
from jev_gguf.errors import ModelError
from tests.conversion.checkpoint_edits import (
    add_tensor,
    remove_file,
    rename_tensors,
    set_config,
    set_text_config,
    write_file,
)
from tests.models.hub import read_files

NORM_TENSOR, UP_PROJ_TENSOR = "model.language_model.norm.weight", "model.language_model.layers.3.mlp.up_proj.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 1746942600\n"


def add_mlx_metadata(source):
    source.edit_tensors(lambda tensors: None, metadata={"format": "mlx"})


def replace_with_adapter(source):
    for name in ("config.json", "model.safetensors"):
        (source.directory / name).rename(source.directory / f"adapter_{name}")


INVALID_CHECKPOINTS = {
    "adapter": (write_file("adapter_config.json", b"{}"), r"has an adapter \(adapter_config.json\).*merge_and_unload"),
    "adapter-weights": (write_file("adapter_model.bin", b""), "has an adapter"),
    "mlx-adapter": (write_file("adapters.safetensors", b""), "has an adapter"),
    "only-an-adapter": (replace_with_adapter, "only an adapter.*merge_and_unload"),
    "adapter-inside": (
        add_tensor(UP_PROJ_TENSOR.replace("weight", "lora_A.default.weight"), "BF16", [1], bytes(2)),
        "merge_and",
    ),
    "mlx-metadata": (add_mlx_metadata, "is an MLX checkpoint"),
    "mlx-names": (rename_tensors("model.language_model.", "language_model.model."), "is an MLX checkpoint"),
    "mlx-quantized": (set_config(quantization={"bits": 4}, quantization_config={"bits": 4}), "is an MLX checkpoint"),
    "unknown-names": (rename_tensors("model.", "backbone."), "has names such as backbone.*save_pretrained"),
    "duplicate-tensor": (add_tensor(f"module.{NORM_TENSOR}", "BF16", [256], bytes(512)), "under two names"),
    "architecture": (set_config(architectures=["Gemma3ForCausalLM"]), "Gemma3ForCausalLM.*convert_hf_to_gguf.py"),
    "readout": (write_file("readout.json", b"{}"), "has readout.json"),
    "overrides": (set_config(modeling_overrides={"causal": False}), "has modeling_overrides"),
    "quantized": (set_config(quantization_config={"quant_method": "fp8"}), "already quantized"),
    "yarn": (set_text_config(rope_parameters={"rope_type": "yarn"}), "rope_type to 'yarn'"),
    "mismatched-config": (set_text_config(intermediate_size=640), r"\(512, 256\) but config.json implies \(640, 256\)"),
    "null-size": (set_text_config(num_hidden_layers=None), "invalid value"),
    "empty-config": (set_config(text_config={}), "lacks 'linear_key_head_dim'"),
    "no-config": (remove_file("config.json"), "has no config.json"),
    "truncated-config": (write_file("config.json", b'{"architectures": ['), "not valid JSON"),
    "no-tokenizer": (remove_file("tokenizer.json"), "has no tokenizer.json"),
    "no-processor": (remove_file("processor_config.json"), "no image processor config.*--mmproj none"),
    "no-weights": (remove_file("model.safetensors"), "has no model.safetensors"),
    "lfs-weights": (
        write_file("model.safetensors", LFS_POINTER),
        "model.safetensors is only a Git LFS pointer.*git lfs pull",
    ),
    "lfs-tokenizer": (write_file("tokenizer.json", LFS_POINTER), "tokenizer.json is only a Git LFS pointer"),
    "lfs-index": (write_file("model.safetensors.index.json", LFS_POINTER), "index.json is only a Git LFS pointer"),
    "lfs-template": (write_file("chat_template.jinja", LFS_POINTER), "chat_template.jinja is only a Git LFS pointer"),
    "empty-weights": (write_file("model.safetensors", b""), "not a safetensors file"),
    "truncated-weights": (
        lambda source: os.truncate(source.directory / "model.safetensors", 5_000_000),
        "is truncated",
    ),
    "untied-without-head": (
        lambda source: source.edit_tensors(lambda tensors: tensors.pop("lm_head.weight")),
        "lm_head.weight",
    ),
    "learned-head": (add_tensor("score.weight", "BF16", [2, 256], bytes(1024)), "such as score.weight"),
    "integers": (add_tensor(NORM_TENSOR, "I8", [256], bytes(256)), "is I8"),
    "nan": (
        add_tensor(UP_PROJ_TENSOR, "BF16", [512, 256], b"\xc0\x7f" * 512 * 256),
        "blk.3.ffn_up.weight contains NaN",
    ),
    "f16-overflow": (add_tensor(UP_PROJ_TENSOR, "BF16", [512, 256], b"\x00\x49" * 512 * 256), "--quant BF16"),
    "calibration": (write_file("calibration.json", b'{"temperatures": {"noul": -1}}'), "positive numbers"),
}


@pytest.mark.parametrize("case", INVALID_CHECKPOINTS)
def test_invalid_checkpoint_raises_one_line_error_and_leaves_no_files(copy_checkpoint, tmp_path, case):
    corrupt, message = INVALID_CHECKPOINTS[case]
    source = copy_checkpoint()
    corrupt(source)
    with pytest.raises(ModelError, match=message) as error_info:
        convert_checkpoint(source.directory, tmp_path / "out", "f16")
    assert "\n" not in str(error_info.value)
    assert list(tmp_path.glob("out/*")) == []


@pytest.mark.parametrize(
    ("size", "edits"),
    [
        ("tiny", [rename_tensors("model.visual.", "model.language_model.visual.")]),
        (
            "tiny-moe",
            [
                rename_tensors("model.language_model.", "model.language_model.language_model.language_model."),
                rename_tensors("model.visual.", "model.language_model.visual."),
            ],
        ),
        (
            "tiny-llama",
            [rename_tensors("model.", "_orig_mod.module.model."), rename_tensors("lm_head", "_orig_mod.lm_head")],
        ),
        ("tiny-llama", [add_mlx_metadata]),
    ],
)
def test_output_is_identical_with_trainer_prefixes_or_metadata(copy_checkpoint, get_checkpoint, tmp_path, size, edits):
    source = copy_checkpoint(size)
    for apply_edit in edits:
        apply_edit(source)
    convert_checkpoint(source.directory, tmp_path / "changed", "bf16")
    convert_checkpoint(get_checkpoint(size), tmp_path / "clean", "bf16")
    assert read_files(tmp_path / "changed") == read_files(tmp_path / "clean")


def test_missing_shard_error_names_shard(copy_checkpoint, tmp_path):
    source = copy_checkpoint("tiny-moe")
    (source.directory / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelError, match="lacks the shard model-00002"):
        convert_checkpoint(source.directory, tmp_path / "out")


def test_convert_rejects_unsupported_pre_tokenizer(copy_checkpoint, tmp_path):
    source = copy_checkpoint("tiny-llama")
    source.edit_json("tokenizer.json", lambda content: content.update(pre_tokenizer={"type": "Metaspace"}))
    with pytest.raises(ModelError, match=r"unsupported tokenizer type.*convert_hf_to_gguf\.py"):
        convert_checkpoint(source.directory, tmp_path / "out")


def test_unknown_quant_error_lists_supported_quants(get_checkpoint, tmp_path):
    with pytest.raises(ModelError, match=r"'q4'.*Q8_0.*Q4_K_M"):
        convert_checkpoint(get_checkpoint("tiny"), tmp_path, "q4")
