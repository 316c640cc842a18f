"""Maps SmolVLM (Idefics3) to GGUF: a SigLIP vision encoder and a linear connector, followed by a Llama text model."""

from collections.abc import Iterator

from jev_gguf.conversion.architectures import llama
from jev_gguf.conversion.checkpoint import Checkpoint, Config
from jev_gguf.conversion.layout import (
    Fields,
    ModelLayout,
    Tensor,
    build_projector_layout,
    map_weight_and_bias,
    require_config_values,
)

# transformers omits a key from a nested config when it has its default value.
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "layer_norm_eps": 1e-6,
}


def build_layout(checkpoint: Checkpoint) -> ModelLayout:
    text_config, config = checkpoint.config["text_config"], _DEFAULTS | checkpoint.config["vision_config"]
    require_config_values(config, hidden_act="gelu_pytorch_tanh")
    scale_factor = checkpoint.config.get("scale_factor", 2)
    vision_fields: Fields = {
        "projection_dim": text_config["hidden_size"],
        "image_size": config["image_size"],
        "patch_size": config["patch_size"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": float(config["layer_norm_eps"]),
        "projector.scale_factor": scale_factor,
        # Encode an image as one tile. By default the processor makes up to 17, each with the same token count.
        "preproc_image_size": config["image_size"],
    }
    connector = checkpoint.consume_tensor(
        "model.connector.modality_projection.proj.weight",
        text_config["hidden_size"],
        config["hidden_size"] * scale_factor**2,
    )
    tensors = [*_map_vision_encoder(checkpoint, config), Tensor("mm.model.fc.weight", [connector])]
    projector = build_projector_layout("idefics3", vision_fields, tensors)
    return ModelLayout(llama.build_text_layout(checkpoint, text_config, "model.text_model"), projector, format="plain")


def _map_vision_encoder(checkpoint: Checkpoint, config: Config) -> Iterator[Tensor]:
    root, hidden_size, patch_size = "model.vision_model", config["hidden_size"], config["patch_size"]
    for hf_name, gguf_name, shape in (
        ("patch_embedding.weight", "patch_embd.weight", (hidden_size, 3, patch_size, patch_size)),
        ("patch_embedding.bias", "patch_embd.bias", (hidden_size,)),
        ("position_embedding.weight", "position_embd.weight", ((config["image_size"] // patch_size) ** 2, hidden_size)),
    ):
        values = checkpoint.consume_tensor(f"{root}.embeddings.{hf_name}", *shape)
        yield Tensor(f"v.{gguf_name}", [values], keep_f32=True)
    intermediate_size = config["intermediate_size"]
    for layer in range(config["num_hidden_layers"]):
        for hf_name, gguf_name, shape in (
            ("layer_norm1", "ln1", (hidden_size,)),
            ("layer_norm2", "ln2", (hidden_size,)),
            ("self_attn.q_proj", "attn_q", (hidden_size, hidden_size)),
            ("self_attn.k_proj", "attn_k", (hidden_size, hidden_size)),
            ("self_attn.v_proj", "attn_v", (hidden_size, hidden_size)),
            ("self_attn.out_proj", "attn_out", (hidden_size, hidden_size)),
            ("mlp.fc1", "ffn_up", (intermediate_size, hidden_size)),
            ("mlp.fc2", "ffn_down", (hidden_size, intermediate_size)),
        ):
            yield from map_weight_and_bias(
                checkpoint, f"{root}.encoder.layers.{layer}.{hf_name}", f"v.blk.{layer}.{gguf_name}", *shape
            )
    yield from map_weight_and_bias(checkpoint, f"{root}.post_layernorm", "v.post_ln", hidden_size)
