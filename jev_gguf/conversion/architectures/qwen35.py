"""Maps Qwen3.5 and 3.6, dense or MoE, to GGUF: Gated DeltaNet layers, attention layers and a vision encoder."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from jev_gguf.conversion.checkpoint import Array, Checkpoint, Config, as_float
from jev_gguf.conversion.layout import (
    Fields,
    GgufLayout,
    ModelLayout,
    Tensor,
    add_key_prefix,
    build_projector_layout,
    get_rope_config,
    map_embeddings,
    map_feed_forward,
    map_weight_and_bias,
    require_config_values,
)


def build_layout(checkpoint: Checkpoint) -> ModelLayout:
    config = checkpoint.config.get("text_config", checkpoint.config)
    require_config_values(
        config, hidden_act="silu", attn_output_gate=True, linear_value_head_dim=config["linear_key_head_dim"]
    )
    architecture = "qwen35moe" if "num_experts" in config else "qwen35"
    fields = add_key_prefix(architecture, _build_fields(config))
    projector = None
    if "model.visual.patch_embed.proj.weight" in checkpoint:
        projector = _build_projector(checkpoint, checkpoint.config["vision_config"])
        fields |= _build_pixel_limit_fields(checkpoint)
    text_layout = GgufLayout(architecture, fields, list(_map_tensors(checkpoint, config)))
    # transformers uses the Qwen3.5 pre-tokenizer for this model type, regardless of tokenizer.json.
    return ModelLayout(text_layout, projector, format="onejev", pre_tokenizer="qwen35")


def _get_recurrent_layer_mask(config: Config) -> list[bool]:
    layers = range(config["num_hidden_layers"])
    if "layer_types" in config:
        return [config["layer_types"][layer] == "linear_attention" for layer in layers]
    return [(layer + 1) % config.get("full_attention_interval", 4) != 0 for layer in layers]


def _build_fields(config: Config) -> Fields:
    rope = get_rope_config(config)
    require_config_values(rope, rope_type="default")
    fields: Fields = {
        # The multi-token prediction layer only generates draft tokens, so it is omitted even if the checkpoint has it.
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "attention.recurrent_layers": _get_recurrent_layer_mask(config),
        "full_attention_interval": config.get("full_attention_interval", 4),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(config["head_dim"] * rope.get("partial_rotary_factor", 0.25)),
        "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0][:4],
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
    }
    if "num_experts" not in config:
        return fields | {"feed_forward_length": config["intermediate_size"]}
    return fields | {
        "expert_count": config["num_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
    }


def _build_pixel_limit_fields(checkpoint: Checkpoint) -> Fields:
    fields: Fields = {}
    for modality in ("image", "video"):
        processor = checkpoint.read_processor_config(modality)
        for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            if pixels := processor.get(key) or (processor.get("size") or {}).get(edge):
                fields[f"jev.{modality}.{key}"] = int(pixels)
    return fields


def _map_norm(name: str, zero_centered_weight: Array) -> Tensor:
    """Return an RMSNorm weight with 1 added, because the checkpoint stores the scale minus 1."""
    return Tensor(name, [as_float(zero_centered_weight) + 1])


def _map_tensors(checkpoint: Checkpoint, config: Config) -> Iterator[Tensor]:
    root = "model" if "model.embed_tokens.weight" in checkpoint else "model.language_model"
    hidden_size = config["hidden_size"]
    yield from map_embeddings(checkpoint, root, config)
    yield _map_norm("output_norm.weight", checkpoint.consume_tensor(f"{root}.norm.weight", hidden_size))
    for layer, is_recurrent in enumerate(_get_recurrent_layer_mask(config)):
        hf_prefix, gguf_prefix = f"{root}.layers.{layer}", f"blk.{layer}"
        for hf_name, gguf_name in (("input", "attn"), ("post_attention", "post_attention")):
            weight = checkpoint.consume_tensor(f"{hf_prefix}.{hf_name}_layernorm.weight", hidden_size)
            yield _map_norm(f"{gguf_prefix}.{gguf_name}_norm.weight", weight)
        if is_recurrent:
            yield from _map_delta_net(checkpoint, config, f"{hf_prefix}.linear_attn", gguf_prefix)
        else:
            yield from _map_attention(checkpoint, config, f"{hf_prefix}.self_attn", gguf_prefix)
        if "num_experts" in config:
            yield from _map_experts(checkpoint, config, f"{hf_prefix}.mlp", gguf_prefix)
        else:
            yield from map_feed_forward(
                checkpoint, f"{hf_prefix}.mlp", gguf_prefix, hidden_size, config["intermediate_size"]
            )


def _map_attention(checkpoint: Checkpoint, config: Config, hf_prefix: str, gguf_prefix: str) -> Iterator[Tensor]:
    hidden_size, head_dim = config["hidden_size"], config["head_dim"]
    query_size, kv_size = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    # The query projection also contains the output gate.
    for role, row_count in (("q", 2 * query_size), ("k", kv_size), ("v", kv_size)):
        weight = checkpoint.consume_tensor(f"{hf_prefix}.{role}_proj.weight", row_count, hidden_size)
        yield Tensor(f"{gguf_prefix}.attn_{role}.weight", [weight])
    output_weight = checkpoint.consume_tensor(f"{hf_prefix}.o_proj.weight", hidden_size, query_size)
    yield Tensor(f"{gguf_prefix}.attn_output.weight", [output_weight])
    for role in "qk":
        weight = checkpoint.consume_tensor(f"{hf_prefix}.{role}_norm.weight", head_dim)
        yield _map_norm(f"{gguf_prefix}.attn_{role}_norm.weight", weight)


def _map_delta_net(checkpoint: Checkpoint, config: Config, hf_prefix: str, gguf_prefix: str) -> Iterator[Tensor]:
    hidden_size, head_dim = config["hidden_size"], config["linear_key_head_dim"]
    key_head_count, value_head_count = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_size, value_size = key_head_count * head_dim, value_head_count * head_dim
    channel_count = 2 * key_size + value_size

    # The checkpoint stores the value heads of each key head contiguously. ggml pairs value head i with key head
    # i % key_head_count, so everything indexed by value head is reordered to match.
    head_order = np.arange(value_head_count).reshape(key_head_count, -1).T.ravel()
    value_order = (head_order[:, None] * head_dim + np.arange(head_dim)).ravel()
    channel_order = np.concatenate([np.arange(2 * key_size), 2 * key_size + value_order])

    def consume_tensor(name: str, *shape: int) -> Array:
        return checkpoint.consume_tensor(f"{hf_prefix}.{name}", *shape)

    def split_rows(name: str, order: Array, rows_per_view: int) -> list[Array]:
        """Return the weight's rows in `order`, as views of `rows_per_view` consecutive rows each."""
        rows = consume_tensor(f"{name}.weight", len(order), hidden_size)
        return [rows[start : start + rows_per_view] for start in order[::rows_per_view]]

    input_projections = {
        "attn_qkv": split_rows("in_proj_qkv", channel_order, head_dim),
        "attn_gate": split_rows("in_proj_z", value_order, head_dim),
        "ssm_beta": split_rows("in_proj_b", head_order, 1),
        "ssm_alpha": split_rows("in_proj_a", head_order, 1),
    }
    if "num_experts" not in config:  # fuse four matmuls into two, which llama.cpp supports only for dense models
        input_projections = {
            "attn_qkv_gate": input_projections["attn_qkv"] + input_projections["attn_gate"],
            "ssm_beta_alpha": input_projections["ssm_beta"] + input_projections["ssm_alpha"],
        }
    for name, views in input_projections.items():
        yield Tensor(f"{gguf_prefix}.{name}.weight", views, concatenate=True)
    output_weight = consume_tensor("out_proj.weight", hidden_size, value_size)
    yield Tensor(f"{gguf_prefix}.ssm_out.weight", [output_weight], partial(np.take, indices=value_order, axis=1))
    kernel = consume_tensor("conv1d.weight", channel_count, 1, config["linear_conv_kernel_dim"])
    yield Tensor(f"{gguf_prefix}.ssm_conv1d.weight", [kernel[channel_order, 0]], keep_f32=True)
    decay = -np.exp(as_float(consume_tensor("A_log", value_head_count)).astype(np.float64))
    yield Tensor(f"{gguf_prefix}.ssm_a", [decay[head_order]])
    yield Tensor(f"{gguf_prefix}.ssm_dt.bias", [consume_tensor("dt_bias", value_head_count)[head_order]])
    yield Tensor(f"{gguf_prefix}.ssm_norm.weight", [consume_tensor("norm.weight", head_dim)])


def _map_experts(checkpoint: Checkpoint, config: Config, hf_prefix: str, gguf_prefix: str) -> Iterator[Tensor]:
    hidden_size = config["hidden_size"]
    expert_count = config["num_experts"]
    intermediate_size = config["moe_intermediate_size"]
    router_weight = checkpoint.consume_tensor(f"{hf_prefix}.gate.weight", expert_count, hidden_size)
    yield Tensor(f"{gguf_prefix}.ffn_gate_inp.weight", [router_weight], keep_f32=True)
    # Published checkpoints stack the experts. Fine-tunes may have one tensor per expert.
    if f"{hf_prefix}.experts.gate_up_proj" in checkpoint:
        gate_up = checkpoint.consume_tensor(
            f"{hf_prefix}.experts.gate_up_proj", expert_count, 2 * intermediate_size, hidden_size
        )
        down = checkpoint.consume_tensor(f"{hf_prefix}.experts.down_proj", expert_count, hidden_size, intermediate_size)
        experts = {
            "gate": list(gate_up[:, :intermediate_size]),
            "up": list(gate_up[:, intermediate_size:]),
            "down": list(down),
        }
    else:
        experts = {
            role: [
                checkpoint.consume_tensor(f"{hf_prefix}.experts.{index}.{role}_proj.weight", *shape)
                for index in range(expert_count)
            ]
            for role, shape in (
                ("gate", (intermediate_size, hidden_size)),
                ("up", (intermediate_size, hidden_size)),
                ("down", (hidden_size, intermediate_size)),
            )
        }
    for role, views in experts.items():
        yield Tensor(f"{gguf_prefix}.ffn_{role}_exps.weight", views)
    gate = checkpoint.consume_tensor(f"{hf_prefix}.shared_expert_gate.weight", 1, hidden_size)
    yield Tensor(f"{gguf_prefix}.ffn_gate_inp_shexp.weight", [gate[0]])
    shared_expert_size = config["shared_expert_intermediate_size"]
    yield from map_feed_forward(
        checkpoint, f"{hf_prefix}.shared_expert", gguf_prefix, hidden_size, shared_expert_size, "_shexp"
    )


def _build_projector(checkpoint: Checkpoint, config: Config) -> GgufLayout:
    require_config_values(config, temporal_patch_size=2, deepstack_visual_indexes=[], hidden_act="gelu_pytorch_tanh")
    vision_fields: Fields = {
        "projection_dim": config["out_hidden_size"],
        "image_size": math.isqrt(config["num_position_embeddings"]) * config["patch_size"],
        "patch_size": config["patch_size"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["depth"],
        "attention.head_count": config["num_heads"],
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": config["spatial_merge_size"],
        "is_deepstack_layers": [False] * config["depth"],
    }
    return build_projector_layout("qwen3vl_merger", vision_fields, list(_map_vision_encoder(checkpoint, config)))


def _map_vision_encoder(checkpoint: Checkpoint, config: Config) -> Iterator[Tensor]:
    root = "model.visual"
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    patch_size = config["patch_size"]
    # The 3D convolution is split into 2D convolutions for ggml: one kernel slice for each of the two frames.
    kernel = checkpoint.consume_tensor(f"{root}.patch_embed.proj.weight", hidden_size, 3, 2, patch_size, patch_size)
    yield Tensor("v.patch_embd.weight", [kernel[:, :, 0]], keep_f32=True)
    yield Tensor("v.patch_embd.weight.1", [kernel[:, :, 1]], keep_f32=True)
    yield Tensor("v.patch_embd.bias", [checkpoint.consume_tensor(f"{root}.patch_embed.proj.bias", hidden_size)])
    position_embeddings = checkpoint.consume_tensor(
        f"{root}.pos_embed.weight", config["num_position_embeddings"], hidden_size
    )
    yield Tensor("v.position_embd.weight", [position_embeddings], keep_f32=True)
    for layer in range(config["depth"]):
        for hf_name, gguf_name, shape in (
            ("norm1", "ln1", (hidden_size,)),
            ("norm2", "ln2", (hidden_size,)),
            ("attn.qkv", "attn_qkv", (3 * hidden_size, hidden_size)),
            ("attn.proj", "attn_out", (hidden_size, hidden_size)),
            ("mlp.linear_fc1", "ffn_up", (intermediate_size, hidden_size)),
            ("mlp.linear_fc2", "ffn_down", (hidden_size, intermediate_size)),
        ):
            yield from map_weight_and_bias(
                checkpoint, f"{root}.blocks.{layer}.{hf_name}", f"v.blk.{layer}.{gguf_name}", *shape
            )
    merged_size = hidden_size * config["spatial_merge_size"] ** 2
    yield from map_weight_and_bias(checkpoint, f"{root}.merger.norm", "v.post_ln", hidden_size)
    yield from map_weight_and_bias(checkpoint, f"{root}.merger.linear_fc1", "mm.0", merged_size, merged_size)
    yield from map_weight_and_bias(
        checkpoint, f"{root}.merger.linear_fc2", "mm.2", config["out_hidden_size"], merged_size
    )
