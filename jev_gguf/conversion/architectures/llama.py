"""Maps Llama checkpoints with a byte-level BPE vocabulary to GGUF: Llama 3, SmolLM, and SmolVLM's text model."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from jev_gguf.conversion.checkpoint import Array, Checkpoint, Config
from jev_gguf.conversion.layout import (
    Fields,
    GgufLayout,
    ModelLayout,
    Tensor,
    add_key_prefix,
    get_rope_config,
    map_embeddings,
    map_feed_forward,
    require_config_values,
)

# transformers omits a key from a nested config when it has its default value.
_DEFAULTS = {"num_attention_heads": 32, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}


def build_layout(checkpoint: Checkpoint) -> ModelLayout:
    return ModelLayout(build_text_layout(checkpoint, checkpoint.config, "model"), None, format="chat")


def build_text_layout(checkpoint: Checkpoint, config: Config, root: str) -> GgufLayout:
    config = _DEFAULTS | config
    require_config_values(config, model_type="llama", hidden_act="silu", attention_bias=False, mlp_bias=False)
    head_count = config["num_attention_heads"]
    kv_head_count = config.get("num_key_value_heads") or head_count
    head_dim = config.get("head_dim") or config["hidden_size"] // head_count
    rope: Config = {"rope_theta": 10000} | get_rope_config(config)
    fields: Fields = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "vocab_size": config["vocab_size"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": head_count,
        "attention.head_count_kv": kv_head_count,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": head_dim,
    }
    tensors = list(_map_tensors(checkpoint, config, root, head_count * head_dim, kv_head_count * head_dim, head_dim))
    if rope["rope_type"] == "llama3":
        tensors.append(Tensor("rope_freqs.weight", [_compute_frequency_divisors(rope, head_dim)]))
    else:
        require_config_values(rope, rope_type="default")
    return GgufLayout("llama", add_key_prefix("llama", fields), tensors)


def _compute_frequency_divisors(rope: Config, head_dim: int) -> Array:
    """Llama 3.1 RoPE scaling: divide low frequencies by `factor`, keep high ones, and interpolate in between."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    rotations = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    scales = np.interp(rotations, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return np.asarray(1 / scales)


def _permute_for_rope(weight: Array, head_dim: int) -> Array:
    """Reorder rows for RoPE: transformers pairs dimension i with i + head_dim/2, and llama.cpp pairs adjacent ones."""
    order = np.arange(len(weight)).reshape(-1, 2, head_dim // 2).transpose(0, 2, 1).ravel()
    return np.take(weight, order, axis=0)


def _map_tensors(
    checkpoint: Checkpoint, config: Config, root: str, query_size: int, kv_size: int, head_dim: int
) -> Iterator[Tensor]:
    hidden_size, consume = config["hidden_size"], checkpoint.consume_tensor
    yield from map_embeddings(checkpoint, root, config)
    yield Tensor("output_norm.weight", [consume(f"{root}.norm.weight", hidden_size)])
    for layer in range(config["num_hidden_layers"]):
        hf_prefix, gguf_prefix = f"{root}.layers.{layer}", f"blk.{layer}"
        yield Tensor(f"{gguf_prefix}.attn_norm.weight", [consume(f"{hf_prefix}.input_layernorm.weight", hidden_size)])
        yield Tensor(
            f"{gguf_prefix}.ffn_norm.weight", [consume(f"{hf_prefix}.post_attention_layernorm.weight", hidden_size)]
        )
        for role, row_count in (("q", query_size), ("k", kv_size), ("v", kv_size)):
            weight = consume(f"{hf_prefix}.self_attn.{role}_proj.weight", row_count, hidden_size)
            transform = None if role == "v" else partial(_permute_for_rope, head_dim=head_dim)
            yield Tensor(f"{gguf_prefix}.attn_{role}.weight", [weight], transform)
        output_weight = consume(f"{hf_prefix}.self_attn.o_proj.weight", hidden_size, query_size)
        yield Tensor(f"{gguf_prefix}.attn_output.weight", [output_weight])
        yield from map_feed_forward(
            checkpoint, f"{hf_prefix}.mlp", gguf_prefix, hidden_size, config["intermediate_size"]
        )
