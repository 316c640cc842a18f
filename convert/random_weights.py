"""Generates seeded random weights, and writes them as safetensors in chunks."""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

type Config = dict[str, Any]
_CHUNK_ELEMENTS = 2**20


class WeightSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    std: float
    mean: float = 0.0


def make_linear_weight(name: str, *shape: int, gain: float = 1.0) -> WeightSpec:
    """Return a linear layer's weight spec. With `gain=1`, the layer preserves the variance of its input."""
    return WeightSpec(name, shape, gain / math.sqrt(shape[-1]))


def iter_mlp_weights(prefix: str, hidden_size: int, intermediate_size: int) -> Iterator[WeightSpec]:
    yield make_linear_weight(f"{prefix}.gate_proj.weight", intermediate_size, hidden_size)
    yield make_linear_weight(f"{prefix}.up_proj.weight", intermediate_size, hidden_size)
    yield make_linear_weight(f"{prefix}.down_proj.weight", hidden_size, intermediate_size, gain=0.5)


def _iter_expert_weights(prefix: str, config: Config) -> Iterator[WeightSpec]:
    hidden_size = config["hidden_size"]
    expert_count = config["num_experts"]
    intermediate_size = config["moe_intermediate_size"]
    yield make_linear_weight(f"{prefix}.gate.weight", expert_count, hidden_size, gain=3)
    yield make_linear_weight(f"{prefix}.experts.gate_up_proj", expert_count, 2 * intermediate_size, hidden_size)
    yield make_linear_weight(f"{prefix}.experts.down_proj", expert_count, hidden_size, intermediate_size, gain=0.5)
    yield make_linear_weight(f"{prefix}.shared_expert_gate.weight", 1, hidden_size)
    yield from iter_mlp_weights(f"{prefix}.shared_expert", hidden_size, config["shared_expert_intermediate_size"])


def _iter_attention_weights(prefix: str, config: Config, is_qwen35: bool) -> Iterator[WeightSpec]:
    hidden_size, head_dim = config["hidden_size"], config["head_dim"]
    query_size, kv_size = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    yield make_linear_weight(f"{prefix}.q_proj.weight", query_size * (2 if is_qwen35 else 1), hidden_size, gain=1.5)
    yield make_linear_weight(f"{prefix}.k_proj.weight", kv_size, hidden_size)
    yield make_linear_weight(f"{prefix}.v_proj.weight", kv_size, hidden_size)
    # A high attention output gain makes the answer depend on tokens far from the end of the prompt.
    yield make_linear_weight(f"{prefix}.o_proj.weight", hidden_size, query_size, gain=4 if is_qwen35 else 1.5)
    if is_qwen35:
        yield from (WeightSpec(f"{prefix}.{role}_norm.weight", (head_dim,), 0.1, 0.4) for role in "qk")


def _iter_delta_net_weights(prefix: str, config: Config) -> Iterator[WeightSpec]:
    hidden_size = config["hidden_size"]
    head_dim = config["linear_key_head_dim"]
    value_head_count = config["linear_num_value_heads"]
    channel_count = (2 * config["linear_num_key_heads"] + value_head_count) * head_dim
    for role, row_count in (
        ("qkv", channel_count),
        ("z", value_head_count * head_dim),
        ("a", value_head_count),
        ("b", value_head_count),
    ):
        yield make_linear_weight(f"{prefix}.in_proj_{role}.weight", row_count, hidden_size)
    yield make_linear_weight(f"{prefix}.conv1d.weight", channel_count, 1, config["linear_conv_kernel_dim"])
    yield make_linear_weight(f"{prefix}.out_proj.weight", hidden_size, value_head_count * head_dim, gain=0.5)
    # Slow decay, so that the recurrent state retains information over hundreds of tokens.
    yield WeightSpec(f"{prefix}.A_log", (value_head_count,), 1.0, -3)
    yield WeightSpec(f"{prefix}.dt_bias", (value_head_count,), 0.5, -2)
    yield WeightSpec(f"{prefix}.norm.weight", (head_dim,), 0.1, 1)


def iter_text_weights(config: Config) -> Iterator[WeightSpec]:
    is_qwen35 = "layer_types" in config
    prefix = "model.language_model" if is_qwen35 else "model"
    hidden_size = config["hidden_size"]
    vocab_size = config["vocab_size"]
    # Qwen3.5 stores a norm's scale minus one.
    norm_mean = 0 if is_qwen35 else 1
    if config["tie_word_embeddings"]:
        yield make_linear_weight(f"{prefix}.embed_tokens.weight", vocab_size, hidden_size, gain=1.5)
    else:
        yield WeightSpec(f"{prefix}.embed_tokens.weight", (vocab_size, hidden_size), 0.5)
        yield make_linear_weight("lm_head.weight", vocab_size, hidden_size, gain=1.5)
    yield WeightSpec(f"{prefix}.norm.weight", (hidden_size,), 0.1, norm_mean)
    for index in range(config["num_hidden_layers"]):
        layer = f"{prefix}.layers.{index}"
        for norm in ("input", "post_attention"):
            yield WeightSpec(f"{layer}.{norm}_layernorm.weight", (hidden_size,), 0.1, norm_mean)
        if is_qwen35 and config["layer_types"][index] == "linear_attention":
            yield from _iter_delta_net_weights(f"{layer}.linear_attn", config)
        else:
            yield from _iter_attention_weights(f"{layer}.self_attn", config, is_qwen35)
        if "num_experts" in config:
            yield from _iter_expert_weights(f"{layer}.mlp", config)
        else:
            yield from iter_mlp_weights(f"{layer}.mlp", hidden_size, config["intermediate_size"])


def iter_vision_weights(config: Config) -> Iterator[WeightSpec]:
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    patch_size = config["patch_size"]
    shapes = {"merger.norm": (hidden_size,), "merger.linear_fc1": (4 * hidden_size,) * 2}
    shapes["merger.linear_fc2"] = config["out_hidden_size"], 4 * hidden_size
    block_shapes = {
        "norm1": (hidden_size,),
        "norm2": (hidden_size,),
        "attn.qkv": (3 * hidden_size, hidden_size),
        "attn.proj": (hidden_size, hidden_size),
        "mlp.linear_fc1": (intermediate_size, hidden_size),
        "mlp.linear_fc2": (hidden_size, intermediate_size),
    }
    for index in range(config["depth"]):
        shapes |= {f"blocks.{index}.{name}": shape for name, shape in block_shapes.items()}
    for name, shape in shapes.items():
        weight_name = f"model.visual.{name}.weight"
        yield make_linear_weight(weight_name, *shape) if len(shape) == 2 else WeightSpec(weight_name, shape, 0.1, 1)
        yield WeightSpec(f"model.visual.{name}.bias", shape[:1], 0.05)
    yield WeightSpec(
        "model.visual.patch_embed.proj.weight",
        (hidden_size, 3, 2, patch_size, patch_size),
        1 / (patch_size * math.sqrt(6)),
    )
    yield WeightSpec("model.visual.patch_embed.proj.bias", (hidden_size,), 0.05)
    yield WeightSpec("model.visual.pos_embed.weight", (config["num_position_embeddings"], hidden_size), 0.3)


def _generate_bf16_chunks(weight: WeightSpec, seed: int) -> Iterator[bytes]:
    # numpy guarantees a stable stream for a bit generator but not for its distributions, and the tests' reference
    # answers depend on every weight. Raw bits are therefore scaled to a uniform distribution here.
    bit_generator = np.random.PCG64([seed, zlib.crc32(weight.name.encode())])
    scale, element_count = np.float32(weight.std * math.sqrt(3) / 2**15), math.prod(weight.shape)
    for start in range(0, element_count, _CHUNK_ELEMENTS):
        chunk_size = min(_CHUNK_ELEMENTS, element_count - start)
        random_integers = bit_generator.random_raw(-(-chunk_size // 4)).view(np.int16)[:chunk_size]
        values = random_integers * scale + np.float32(weight.mean)
        yield (values.view(np.uint32) >> 16).astype("<u2").tobytes()


def write_safetensors(path: Path, weights: Sequence[WeightSpec], seed: int) -> None:
    entries: Config = {"__metadata__": {"format": "pt"}}
    offset = 0
    for weight in weights:
        end = offset + 2 * math.prod(weight.shape)
        entries[weight.name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [offset, end]}
        offset = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for weight in weights:
            file.writelines(_generate_bf16_chunks(weight, seed))
