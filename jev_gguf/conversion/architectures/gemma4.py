"""Maps Gemma 4 to GGUF. It interleaves sliding-window and full-attention layers, which differ in `head_dim`.

The 31B model is dense. The 26B adds experts in parallel with each feed-forward block. E2B and E4B add per-layer
embeddings, and their last layers share the KV cache of preceding layers.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jev_gguf.conversion.architectures import gemma4_vision
from jev_gguf.conversion.checkpoint import LLAMA_CPP_HINT, Array, Checkpoint, Config
from jev_gguf.conversion.layout import (
    Fields,
    GgufLayout,
    ModelLayout,
    Tensor,
    add_key_prefix,
    map_embeddings,
    map_feed_forward,
    require_config_values,
)
from jev_gguf.errors import ModelError

# transformers omits a key from a nested config when it has its default value.
_DEFAULTS: Config = {
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 256,
}
_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_EXPERT_NORMS = {
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_NO_ROTATION_DIVISOR = 1e30  # dividing a RoPE frequency by this disables the rotation


class _LayerConfig(NamedTuple):
    is_sliding: bool
    head_dim: int
    kv_head_count: int
    shares_kv: bool  # reuses a preceding layer's keys and values
    intermediate_size: int


def build_layout(checkpoint: Checkpoint) -> ModelLayout:
    config = _DEFAULTS | checkpoint.config.get("text_config", checkpoint.config)
    require_config_values(config, hidden_activation="gelu_pytorch_tanh", attention_bias=False, pad_token_id=0)
    layers = _build_layer_configs(config)
    fields = add_key_prefix("gemma4", _build_fields(config, layers))
    tensors = list(_map_tensors(checkpoint, config, layers))
    projector = None
    if checkpoint.config.get("vision_config"):
        projector = gemma4_vision.build_projector(checkpoint, config)
        fields |= gemma4_vision.build_token_limit_fields(checkpoint)
    checkpoint.skip_tensors("model.audio_tower.", "model.embed_audio.")  # audio input is not supported
    return ModelLayout(GgufLayout("gemma4", fields, tensors), projector, format="chat", pre_tokenizer="gemma4")


def _build_layer_configs(config: Config) -> list[_LayerConfig]:
    layer_count = config["num_hidden_layers"]
    first_shared_index = layer_count - config["num_kv_shared_layers"]
    # transformers always uses full attention in the last layer, regardless of `layer_types`.
    sliding_pattern = [config["layer_types"][index] == "sliding_attention" for index in range(layer_count - 1)]
    sliding_pattern.append(False)
    kv_source_pattern = sliding_pattern[first_shared_index - 2 : first_shared_index]
    if first_shared_index < layer_count and kv_source_pattern != [True, False]:
        raise ModelError(
            f"config.json sets num_kv_shared_layers to {config['num_kv_shared_layers']}, but llama.cpp needs a "
            "sliding_attention and then a full_attention layer just before the shared layers; use a published Gemma 4"
        )
    layers = []
    for index, overrides in enumerate(_get_layer_overrides(config, sliding_pattern)):
        if unsupported_keys := overrides.keys() - {"head_dim", "num_key_value_heads"}:
            raise ModelError(f"config.json sets {min(unsupported_keys)} for a single layer; {LLAMA_CPP_HINT}")
        layer_config, shares_kv = config | overrides, index >= first_shared_index
        head_dim, kv_head_count = layer_config["head_dim"], layer_config["num_key_value_heads"]
        intermediate_size = config["intermediate_size"] * (2 if shares_kv and config.get("use_double_wide_mlp") else 1)
        layers.append(_LayerConfig(sliding_pattern[index], head_dim, kv_head_count, shares_kv, intermediate_size))
    return layers


def _get_layer_overrides(config: Config, sliding_pattern: list[bool]) -> list[Config]:
    """Return each layer's config overrides. Checkpoints store them per layer, or (older ones) per attention type."""
    if "per_layer_config" in config:
        overrides_by_index = {int(index): overrides for index, overrides in config["per_layer_config"].items()}
        return [overrides_by_index.get(index, {}) for index in range(len(sliding_pattern))]
    full_attention_overrides = {"head_dim": config["global_head_dim"]}
    if config["attention_k_eq_v"] and config.get("num_global_key_value_heads"):
        full_attention_overrides["num_key_value_heads"] = config["num_global_key_value_heads"]
    return [{} if is_sliding else full_attention_overrides for is_sliding in sliding_pattern]


def _build_fields(config: Config, layers: list[_LayerConfig]) -> Fields:
    fields: Fields = {
        "block_count": len(layers),
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"] or 0,
        "feed_forward_length": [layer.intermediate_size for layer in layers],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": [layer.kv_head_count for layer in layers],
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": [layer.is_sliding for layer in layers],
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        # Always written, because llama.cpp defaults to 30. Zero disables the cap.
        "final_logit_softcapping": float(config.get("final_logit_softcapping") or 0),
    }
    for attention_type, rope_type, suffix in (
        ("full_attention", "proportional", ""),
        ("sliding_attention", "default", "_swa"),
    ):
        rope = config["rope_parameters"][attention_type]
        require_config_values(rope, rope_type=rope_type, factor=1.0)
        (head_dim,) = {layer.head_dim for layer in layers if layer.is_sliding == bool(suffix)}
        fields[f"rope.freq_base{suffix}"] = float(rope["rope_theta"])
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            fields[key + suffix] = head_dim
    if not config.get("enable_moe_block"):
        return fields
    return fields | {
        "expert_count": config["num_experts"],
        "expert_used_count": config["top_k_experts"],
        "expert_feed_forward_length": _get_expert_size(config),
    }


def _get_expert_size(config: Config) -> int:
    return int(config.get("moe_intermediate_size") or config["expert_intermediate_size"])


def _compute_frequency_divisors(config: Config, head_dim: int) -> Array:
    """Return the RoPE frequency divisors of full-attention layers, which rotate only the first dimension pairs.

    The rotated pairs keep the frequencies of the full `head_dim`.
    """
    rotary_factor = config["rope_parameters"]["full_attention"].get("partial_rotary_factor", 1.0)
    rotated_pair_count = int(rotary_factor * head_dim // 2)
    return np.where(np.arange(head_dim // 2) < rotated_pair_count, 1.0, _NO_ROTATION_DIVISOR)


def _map_tensors(checkpoint: Checkpoint, config: Config, layers: list[_LayerConfig]) -> Iterator[Tensor]:
    root = "model" if "model.embed_tokens.weight" in checkpoint else "model.language_model"
    hidden_size, consume = config["hidden_size"], checkpoint.consume_tensor
    yield from map_embeddings(checkpoint, root, config)
    yield Tensor("output_norm.weight", [consume(f"{root}.norm.weight", hidden_size)])
    yield Tensor("rope_freqs.weight", [_compute_frequency_divisors(config, layers[-1].head_dim)])
    norms = _NORMS | (_EXPERT_NORMS if config.get("enable_moe_block") else {})
    for index, layer in enumerate(layers):
        hf_prefix, gguf_prefix = f"{root}.layers.{index}", f"blk.{index}"
        for hf_name, gguf_name in norms.items():
            yield Tensor(f"{gguf_prefix}.{gguf_name}.weight", [consume(f"{hf_prefix}.{hf_name}.weight", hidden_size)])
        yield Tensor(f"{gguf_prefix}.layer_output_scale.weight", [consume(f"{hf_prefix}.layer_scalar", 1)])
        yield from _map_attention(checkpoint, config, layer, f"{hf_prefix}.self_attn", gguf_prefix)
        yield from map_feed_forward(checkpoint, f"{hf_prefix}.mlp", gguf_prefix, hidden_size, layer.intermediate_size)
        if config.get("enable_moe_block"):
            yield from _map_experts(checkpoint, config, hf_prefix, gguf_prefix)
    if config["hidden_size_per_layer_input"]:
        yield from _map_per_layer_embeddings(checkpoint, config, root)


def _map_attention(
    checkpoint: Checkpoint, config: Config, layer: _LayerConfig, hf_prefix: str, gguf_prefix: str
) -> Iterator[Tensor]:
    hidden_size, consume = config["hidden_size"], checkpoint.consume_tensor
    query_size, kv_size = config["num_attention_heads"] * layer.head_dim, layer.kv_head_count * layer.head_dim
    yield Tensor(f"{gguf_prefix}.attn_q.weight", [consume(f"{hf_prefix}.q_proj.weight", query_size, hidden_size)])
    yield Tensor(f"{gguf_prefix}.attn_q_norm.weight", [consume(f"{hf_prefix}.q_norm.weight", layer.head_dim)])
    yield Tensor(f"{gguf_prefix}.attn_output.weight", [consume(f"{hf_prefix}.o_proj.weight", hidden_size, query_size)])
    if layer.shares_kv:  # published checkpoints have these weights, and transformers ignores them
        checkpoint.skip_tensors(f"{hf_prefix}.k_", f"{hf_prefix}.v_")
        return
    yield Tensor(f"{gguf_prefix}.attn_k.weight", [consume(f"{hf_prefix}.k_proj.weight", kv_size, hidden_size)])
    yield Tensor(f"{gguf_prefix}.attn_k_norm.weight", [consume(f"{hf_prefix}.k_norm.weight", layer.head_dim)])
    if layer.is_sliding or not config["attention_k_eq_v"]:
        yield Tensor(f"{gguf_prefix}.attn_v.weight", [consume(f"{hf_prefix}.v_proj.weight", kv_size, hidden_size)])


def _map_experts(checkpoint: Checkpoint, config: Config, hf_prefix: str, gguf_prefix: str) -> Iterator[Tensor]:
    hidden_size = config["hidden_size"]
    expert_count = config["num_experts"]
    intermediate_size = _get_expert_size(config)
    consume = checkpoint.consume_tensor
    router_weight = consume(f"{hf_prefix}.router.proj.weight", expert_count, hidden_size)
    yield Tensor(f"{gguf_prefix}.ffn_gate_inp.weight", [router_weight], keep_f32=True)
    yield Tensor(f"{gguf_prefix}.ffn_gate_inp.scale", [consume(f"{hf_prefix}.router.scale", hidden_size)])
    yield Tensor(f"{gguf_prefix}.ffn_down_exps.scale", [consume(f"{hf_prefix}.router.per_expert_scale", expert_count)])
    for role, shape in (("gate_up", (2 * intermediate_size, hidden_size)), ("down", (hidden_size, intermediate_size))):
        expert_weights = consume(f"{hf_prefix}.experts.{role}_proj", expert_count, *shape)
        yield Tensor(f"{gguf_prefix}.ffn_{role}_exps.weight", list(expert_weights))


def _map_per_layer_embeddings(checkpoint: Checkpoint, config: Config, root: str) -> Iterator[Tensor]:
    hidden_size = config["hidden_size"]
    per_layer_size = config["hidden_size_per_layer_input"]
    layer_count = config["num_hidden_layers"]
    tensor_specs: list[tuple[str, str, tuple[int, ...]]] = [
        ("embed_tokens_per_layer", "per_layer_token_embd", (config["vocab_size"], layer_count * per_layer_size)),
        ("per_layer_model_projection", "per_layer_model_proj", (layer_count * per_layer_size, hidden_size)),
        ("per_layer_projection_norm", "per_layer_proj_norm", (per_layer_size,)),
    ]
    for index in range(layer_count):
        tensor_specs += [
            (f"layers.{index}.per_layer_input_gate", f"blk.{index}.inp_gate", (per_layer_size, hidden_size)),
            (f"layers.{index}.per_layer_projection", f"blk.{index}.proj", (hidden_size, per_layer_size)),
            (f"layers.{index}.post_per_layer_input_norm", f"blk.{index}.post_norm", (hidden_size,)),
        ]
    for hf_name, gguf_name, shape in tensor_specs:
        yield Tensor(f"{gguf_name}.weight", [checkpoint.consume_tensor(f"{root}.{hf_name}.weight", *shape)])
