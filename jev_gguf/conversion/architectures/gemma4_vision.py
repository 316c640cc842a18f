"""Maps Gemma 4's vision encoder, and its processor's token limits for images and video frames, to GGUF."""

from collections.abc import Iterator

import numpy as np

from jev_gguf.conversion.checkpoint import Checkpoint, Config, as_float
from jev_gguf.conversion.layout import Fields, GgufLayout, Tensor, build_projector_layout, require_config_values
from jev_gguf.errors import ModelError

# transformers omits a key from a nested config when it has its default value.
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "rms_norm_eps": 1e-6,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10_240,
}
# mtmd_decode_use_non_causal identifies E2B and E4B, which attend to images causally, by their hidden size.
_CAUSAL_HIDDEN_SIZES = (1536, 2560)
_IMAGE_NORMALIZATION = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
_BICUBIC = 3  # PIL.Image.Resampling.BICUBIC
_CLAMP_BOUNDS = ("input_min", "input_max", "output_min", "output_max")  # a linear layer's activation limits


def build_projector(checkpoint: Checkpoint, text_config: Config) -> GgufLayout:
    config = _DEFAULTS | checkpoint.config["vision_config"]
    require_config_values(config, hidden_activation="gelu_pytorch_tanh", attention_bias=False)
    require_config_values(config.get("rope_parameters") or {}, rope_theta=100.0)
    attention = text_config.get("use_bidirectional_attention")
    if (attention is None) != (text_config["hidden_size"] in _CAUSAL_HIDDEN_SIZES):
        raise ModelError(
            f"config.json sets use_bidirectional_attention to {attention!r}, but llama.cpp uses the opposite image "
            "attention for a Gemma 4 with this hidden_size; use the config that came with these weights"
        )
    vision_fields: Fields = {
        "projection_dim": text_config["hidden_size"],
        "image_size": 224,  # mtmd requires this key but does not use it
        "patch_size": config["patch_size"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": float(config["rms_norm_eps"]),
        "projector.scale_factor": config["pooling_kernel_size"],
    }
    for modality in ("image", "video"):
        _check_processor(checkpoint.read_processor_config(modality), config, modality)
    if checkpoint.read_processor_config("image"):
        vision_fields |= _IMAGE_NORMALIZATION
    tensors = list(_map_vision_encoder(checkpoint, config, text_config["hidden_size"]))
    return build_projector_layout("gemma4v", vision_fields, tensors)


def build_token_limit_fields(checkpoint: Checkpoint) -> Fields:
    token_limits = {
        modality: checkpoint.read_processor_config(modality).get("max_soft_tokens") for modality in ("image", "video")
    }
    return {f"jev.{modality}.tokens": int(max_tokens) for modality, max_tokens in token_limits.items() if max_tokens}


def _check_processor(processor: Config, vision_config: Config, modality: str) -> None:
    supported = {key: vision_config[key] for key in ("patch_size", "pooling_kernel_size")}
    supported |= {"do_resize": True, "do_rescale": True, "resample": _BICUBIC}
    if processor.get("do_normalize", modality == "video"):
        supported |= _IMAGE_NORMALIZATION
    require_config_values(processor, f"the {modality} processor", **supported)


def _map_vision_encoder(checkpoint: Checkpoint, config: Config, text_hidden_size: int) -> Iterator[Tensor]:
    root = "model.vision_tower"
    hidden_size = config["hidden_size"]
    patch_size = config["patch_size"]
    consume = checkpoint.consume_tensor
    # The checkpoint has a linear layer over interleaved pixels, whereas mtmd convolves planar color channels.
    patch_weight = consume(f"{root}.patch_embedder.input_proj.weight", hidden_size, 3 * patch_size**2)
    kernel = patch_weight.reshape(hidden_size, patch_size, patch_size, 3)
    yield Tensor("v.patch_embd.weight", [kernel.transpose(0, 3, 1, 2)], keep_f32=True)
    position_count = config["position_embedding_size"]
    position_embeddings = consume(f"{root}.patch_embedder.position_embedding_table", 2, position_count, hidden_size)
    yield Tensor("v.position_embd.weight", [position_embeddings], keep_f32=True)
    for layer in range(config["num_hidden_layers"]):
        yield from _map_encoder_block(checkpoint, config, f"{root}.encoder.layers.{layer}", f"v.blk.{layer}")
    for name in ("std_bias", "std_scale") if config.get("standardize") else ():
        yield Tensor(f"v.{name}", [consume(f"{root}.{name}", hidden_size)])
    connector = consume("model.embed_vision.embedding_projection.weight", text_hidden_size, hidden_size)
    yield Tensor("mm.input_projection.weight", [connector])


def _map_encoder_block(checkpoint: Checkpoint, config: Config, hf_prefix: str, gguf_prefix: str) -> Iterator[Tensor]:
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    consume = checkpoint.consume_tensor
    head_dim = hidden_size // config["num_attention_heads"]
    for hf_name, gguf_name, size in (
        ("input_layernorm", "ln1", hidden_size),
        ("post_attention_layernorm", "attn_post_norm", hidden_size),
        ("pre_feedforward_layernorm", "ln2", hidden_size),
        ("post_feedforward_layernorm", "ffn_post_norm", hidden_size),
        ("self_attn.q_norm", "attn_q_norm", head_dim),
        ("self_attn.k_norm", "attn_k_norm", head_dim),
    ):
        yield Tensor(f"{gguf_prefix}.{gguf_name}.weight", [consume(f"{hf_prefix}.{hf_name}.weight", size)])
    for hf_name, gguf_name, shape in (
        *((f"self_attn.{role}_proj", f"attn_{role}", (hidden_size, hidden_size)) for role in "qkv"),
        ("self_attn.o_proj", "attn_out", (hidden_size, hidden_size)),
        ("mlp.gate_proj", "ffn_gate", (intermediate_size, hidden_size)),
        ("mlp.up_proj", "ffn_up", (intermediate_size, hidden_size)),
        ("mlp.down_proj", "ffn_down", (hidden_size, intermediate_size)),
    ):
        yield Tensor(f"{gguf_prefix}.{gguf_name}.weight", [consume(f"{hf_prefix}.{hf_name}.linear.weight", *shape)])
        for bound in _CLAMP_BOUNDS if config.get("use_clipped_linears") else ():
            limit = as_float(consume(f"{hf_prefix}.{hf_name}.{bound}").reshape(1))
            if np.isfinite(limit).all():  # omit an infinite bound: mtmd does not clamp if the tensor is missing
                yield Tensor(f"{gguf_prefix}.{gguf_name}.{bound}", [limit])
