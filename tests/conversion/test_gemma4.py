"""Conversion of each saved layout of Gemma 4 checkpoints. tests/fidelity checks their answers."""

import pytest

from jev_gguf.conversion import convert_checkpoint
from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import read_header
from tests.conversion.checkpoint_edits import add_tensor, remove_file, rename_tensors, set_config, set_text_config
from tests.models.hub import read_files


def set_processor_config(modality, **values):
    return lambda source: source.edit_json(
        "processor_config.json", lambda content: content[f"{modality}_processor"].update(values)
    )


def use_per_layer_config(source):
    """Store the full-attention head sizes in `per_layer_config`, as transformers 5.20 does."""

    def move_head_sizes(content):
        text_config = content["text_config"]
        overrides = {
            "head_dim": text_config.pop("global_head_dim"),
            "num_key_value_heads": text_config.pop("num_global_key_value_heads"),
        }
        text_config["per_layer_config"] = {"01": overrides, "03": overrides}

    source.edit_json("config.json", move_head_sizes)


@pytest.mark.parametrize(
    "apply_edit", [use_per_layer_config, add_tensor("model.audio_tower.output_proj.bias", "BF16", [2], bytes(4))]
)
def test_gemma4_output_is_identical_with_per_layer_config_or_audio_encoder(
    copy_checkpoint, get_checkpoint, tmp_path, apply_edit
):
    apply_edit(source := copy_checkpoint("tiny-gemma4"))
    convert_checkpoint(source.directory, tmp_path / "changed", "bf16")
    convert_checkpoint(get_checkpoint("tiny-gemma4"), tmp_path / "clean", "bf16")
    assert read_files(tmp_path / "changed") == read_files(tmp_path / "clean")


def test_gemma4_text_only_checkpoint_converts_without_projector(copy_checkpoint, get_checkpoint, tmp_path):
    def drop_vision_encoder(tensors):
        for name in [name for name in tensors if "vision" in name]:
            del tensors[name]

    def keep_text_config(content):
        text_config = content["text_config"]
        content.clear()
        content.update(text_config, architectures=["Gemma4ForCausalLM"])

    source = copy_checkpoint("tiny-gemma4")
    source.edit_tensors(drop_vision_encoder)
    rename_tensors("model.language_model.", "model.")(source)
    source.edit_json("config.json", keep_text_config)
    model, projector = convert_checkpoint(source.directory, tmp_path / "text", "bf16")
    full_model, _ = convert_checkpoint(get_checkpoint("tiny-gemma4"), tmp_path / "full", "bf16")
    assert projector is None
    assert read_header(model).tensors.keys() == read_header(full_model).tensors.keys()


def test_gemma4_records_processor_token_limits(copy_checkpoint, tmp_path):
    set_processor_config("image", max_soft_tokens=1120)(source := copy_checkpoint("tiny-gemma4"))
    fields = read_header(convert_checkpoint(source.directory, tmp_path / "out", "q4_k_m")[0]).fields
    assert (fields["jev.format"], fields["jev.image.tokens"], fields["jev.video.tokens"]) == ("chat", 1120, 70)


INVALID_CHECKPOINTS = {
    "unified": (
        set_config(architectures=["Gemma4UnifiedForConditionalGeneration"]),
        "is Gemma4Unified.*convert_hf_to_gguf",
    ),
    "non-causal": (set_text_config(use_bidirectional_attention="all"), "non-causal model"),
    "causal-images": (set_text_config(use_bidirectional_attention=None), "uses the opposite image attention"),
    "shared-kv": (set_text_config(num_kv_shared_layers=1), "sets num_kv_shared_layers to 1, but llama.cpp needs"),
    "per-layer-window": (
        set_text_config(per_layer_config={"0": {"sliding_window": 8}}),
        "sliding_window for a single layer",
    ),
    "scaled-rope": (set_text_config(rope_parameters={"full_attention": {"factor": 8.0}}), "factor to 8.0"),
    "normalized": (set_processor_config("video", image_mean=[0.5] * 3), "the video processor sets image_mean"),
    "no-processor": (remove_file("processor_config.json"), "no image processor config.*--mmproj none"),
    "learned-head": (add_tensor("score.weight", "BF16", [2, 256], bytes(1024)), "score.weight"),
}


@pytest.mark.parametrize("case", INVALID_CHECKPOINTS)
def test_gemma4_rejects_checkpoint_that_llama_cpp_would_run_differently(copy_checkpoint, tmp_path, case):
    corrupt, message = INVALID_CHECKPOINTS[case]
    corrupt(source := copy_checkpoint("tiny-gemma4"))
    with pytest.raises(ModelError, match=message):
        convert_checkpoint(source.directory, tmp_path / "out", "f16")
