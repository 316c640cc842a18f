"""Random-weight Gemma 4 models. Their sliding window is short, so that every prompt and image exceeds it.

"tiny-gemma4" has the 31B's architecture. "tiny-gemma4-mixed" has every feature of the other sizes: experts, per-layer
embeddings, shared KV layers, clipped linear layers in the vision encoder, and causal attention over images.
"""

import math
from collections.abc import Iterator

from convert.random_weights import Config, WeightSpec, iter_mlp_weights, make_linear_weight

SIZES = ("tiny-gemma4", "tiny-gemma4-mixed")
SLIDING_WINDOW = 64

TEMPLATE = """\
{{ bos_token }}
{%- for message in messages -%}
{{ '<|turn>' + message.role.replace('assistant', 'model') + '\\n' + message.content | trim + '<turn|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{ '<|turn>model\\n' + ('' if enable_thinking else '<|channel>thought\\n<channel|>') }}
{%- endif -%}
"""
_MEDIA_TOKENS = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
_MEDIA_TOKENS |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def build_files_and_weights(size: str, tokenizer: Config) -> tuple[dict[str, Config], list[WeightSpec]]:
    """Return the checkpoint's JSON files by name, and its weights. `tokenizer` is the content of tokenizer.json."""
    is_mixed, token_ids = size == "tiny-gemma4-mixed", tokenizer["model"]["vocab"]
    text_config, vision_config = _build_text_config(len(token_ids), is_mixed), _build_vision_config(is_mixed)
    config = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "tie_word_embeddings": True,
        **{f"{name}_token_id": token_ids[_MEDIA_TOKENS[name]] for name in ("boi", "eoi", "image", "audio")},
        "video_token_id": token_ids["<|video|>"],
        "text_config": text_config,
        "vision_config": vision_config,
    }
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {
            "tokenizer_class": "GemmaTokenizer",
            **{f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")},
            **{f"{name}_token": token for name, token in _MEDIA_TOKENS.items()},
        },
        "processor_config.json": {
            "processor_class": "Gemma4Processor",
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            "image_processor": {
                "image_processor_type": "Gemma4ImageProcessor",
                "max_soft_tokens": 140 if is_mixed else 280,
                "image_mean": [0.0] * 3,
                "image_std": [1.0] * 3,
            },
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor", "max_soft_tokens": 70},
        },
    }
    return files, [*_iter_text_weights(text_config), *_iter_vision_weights(vision_config, text_config["hidden_size"])]


def _build_text_config(vocab_size: int, is_mixed: bool) -> Config:
    config = {
        "model_type": "gemma4_text",
        "vocab_size": vocab_size,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": SLIDING_WINDOW,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "num_global_key_value_heads": 1,
        "global_head_dim": 256,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
        "final_logit_softcapping": 4.0,  # low, so that it changes the answers
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    }
    if not is_mixed:
        return config
    return config | {
        "hidden_size": 1536,  # llama.cpp selects causal image attention by this value
        "use_bidirectional_attention": None,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_global_key_value_heads": None,
        "global_head_dim": 128,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": vocab_size,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
        "final_logit_softcapping": None,
    }


def _build_vision_config(is_mixed: bool) -> Config:
    return {
        "model_type": "gemma4_vision",
        "hidden_size": 72,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 72,
        "patch_size": 16,
        "position_embedding_size": 1024,
        "standardize": not is_mixed,
        "use_clipped_linears": is_mixed,
    }


def _make_norm_weight(name: str, size: int, mean: float = 1.0) -> WeightSpec:
    return WeightSpec(f"{name}.weight", (size,), 0.1 * mean, mean)


def _iter_qk_norm_weights(prefix: str, head_dim: int) -> Iterator[WeightSpec]:
    """Yield `q_norm` and `k_norm`. They include the attention scale, because Gemma 4 does not scale its scores."""
    return (_make_norm_weight(f"{prefix}.{role}_norm", head_dim, math.sqrt(2 / math.sqrt(head_dim))) for role in "qk")


def _iter_text_weights(config: Config) -> Iterator[WeightSpec]:
    prefix, hidden_size, vocab_size = "model.language_model", config["hidden_size"], config["vocab_size"]
    layer_count, per_layer_size = config["num_hidden_layers"], config["hidden_size_per_layer_input"]
    yield make_linear_weight(f"{prefix}.embed_tokens.weight", vocab_size, hidden_size, gain=1.5)
    yield _make_norm_weight(f"{prefix}.norm", hidden_size)
    if per_layer_size:
        yield WeightSpec(
            f"{prefix}.embed_tokens_per_layer.weight", (vocab_size, layer_count * per_layer_size), per_layer_size**-0.5
        )
        yield make_linear_weight(
            f"{prefix}.per_layer_model_projection.weight", layer_count * per_layer_size, hidden_size
        )
        yield _make_norm_weight(f"{prefix}.per_layer_projection_norm", per_layer_size)
    for index, attention_type in enumerate(config["layer_types"]):
        layer, shares_kv = f"{prefix}.layers.{index}", index >= layer_count - config["num_kv_shared_layers"]
        yield from (_make_norm_weight(f"{layer}.{name}_layernorm", hidden_size) for name in _NORMS)
        yield WeightSpec(f"{layer}.layer_scalar", (1,), 0.1, 0.8)
        is_full_attention = attention_type == "full_attention"
        yield from _iter_attention_weights(f"{layer}.self_attn", config, is_full_attention=is_full_attention)
        yield from iter_mlp_weights(f"{layer}.mlp", hidden_size, config["intermediate_size"] * (2 if shares_kv else 1))
        if config.get("enable_moe_block"):
            yield from _iter_expert_weights(layer, config)
        if per_layer_size:
            yield make_linear_weight(f"{layer}.per_layer_input_gate.weight", per_layer_size, hidden_size)
            yield make_linear_weight(f"{layer}.per_layer_projection.weight", hidden_size, per_layer_size)
            yield _make_norm_weight(f"{layer}.post_per_layer_input_norm", hidden_size, 0.5)


def _iter_attention_weights(prefix: str, config: Config, *, is_full_attention: bool) -> Iterator[WeightSpec]:
    hidden_size, head_dim = config["hidden_size"], config["global_head_dim" if is_full_attention else "head_dim"]
    keys_equal_values = is_full_attention and config["attention_k_eq_v"]
    query_size = config["num_attention_heads"] * head_dim
    kv_size = config["num_global_key_value_heads" if keys_equal_values else "num_key_value_heads"] * head_dim
    yield make_linear_weight(f"{prefix}.q_proj.weight", query_size, hidden_size)
    for role in "k" if keys_equal_values else "kv":
        yield make_linear_weight(f"{prefix}.{role}_proj.weight", kv_size, hidden_size)
    yield make_linear_weight(f"{prefix}.o_proj.weight", hidden_size, query_size)
    yield from _iter_qk_norm_weights(prefix, head_dim)


def _iter_expert_weights(layer: str, config: Config) -> Iterator[WeightSpec]:
    hidden_size = config["hidden_size"]
    expert_count = config["num_experts"]
    intermediate_size = config["moe_intermediate_size"]
    # A high router gain gives the last selected expert little weight, so a tie at the top-k boundary has little effect.
    yield make_linear_weight(f"{layer}.router.proj.weight", expert_count, hidden_size, gain=4)
    yield WeightSpec(f"{layer}.router.scale", (hidden_size,), 0.1 * math.sqrt(hidden_size), math.sqrt(hidden_size))
    yield WeightSpec(f"{layer}.router.per_expert_scale", (expert_count,), 0.2, 1)
    yield make_linear_weight(f"{layer}.experts.gate_up_proj", expert_count, 2 * intermediate_size, hidden_size)
    yield make_linear_weight(f"{layer}.experts.down_proj", expert_count, hidden_size, intermediate_size)
    for name in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
        yield _make_norm_weight(f"{layer}.{name}", hidden_size)


def _iter_vision_weights(config: Config, text_hidden_size: int) -> Iterator[WeightSpec]:
    prefix, hidden_size, intermediate_size = "model.vision_tower", config["hidden_size"], config["intermediate_size"]
    yield make_linear_weight(f"{prefix}.patch_embedder.input_proj.weight", hidden_size, 3 * config["patch_size"] ** 2)
    yield WeightSpec(
        f"{prefix}.patch_embedder.position_embedding_table", (2, config["position_embedding_size"], hidden_size), 0.3
    )
    yield make_linear_weight("model.embed_vision.embedding_projection.weight", text_hidden_size, hidden_size, gain=1.5)
    if config["standardize"]:
        yield WeightSpec(f"{prefix}.std_bias", (hidden_size,), 2.0)
        yield WeightSpec(f"{prefix}.std_scale", (hidden_size,), 0.02, 0.1)
    shapes = {f"self_attn.{role}_proj": (hidden_size, hidden_size) for role in "qkvo"}
    shapes |= {
        "mlp.gate_proj": (intermediate_size, hidden_size),
        "mlp.up_proj": (intermediate_size, hidden_size),
        "mlp.down_proj": (hidden_size, intermediate_size),
    }
    bounds = {"input_min": -2, "input_max": 2, "output_min": -1.5, "output_max": 1.5}
    for index in range(config["num_hidden_layers"]):
        layer = f"{prefix}.encoder.layers.{index}"
        yield from (_make_norm_weight(f"{layer}.{name}_layernorm", hidden_size) for name in _NORMS)
        yield from _iter_qk_norm_weights(f"{layer}.self_attn", config["head_dim"])
        for name, shape in shapes.items():
            yield make_linear_weight(f"{layer}.{name}.linear.weight", *shape)
            if config["use_clipped_linears"]:
                yield from (WeightSpec(f"{layer}.{name}.{bound}", (), 0.1, limit) for bound, limit in bounds.items())
