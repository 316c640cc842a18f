"""Maps a dense Qwen3 checkpoint, either a chat model or a reranker, to GGUF metadata and tensors."""

from collections.abc import Iterator

from jev_gguf.conversion.architectures import reranker
from jev_gguf.conversion.checkpoint import Checkpoint, Config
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


def build_layout(checkpoint: Checkpoint) -> ModelLayout:
    config = checkpoint.config
    require_config_values(config, hidden_act="silu", attention_bias=False, use_sliding_window=False)
    rope = get_rope_config(config)
    require_config_values(rope, rope_type="default")
    fields: Fields = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    fields = add_key_prefix("qwen3", fields)
    if not reranker.is_reranker(checkpoint):
        tensors = [*map_embeddings(checkpoint, "model", config), *_map_layers(checkpoint, config)]
        return ModelLayout(GgufLayout("qwen3", fields, tensors), None, format="chat")
    embedding_table = checkpoint.consume_tensor(
        "model.embed_tokens.weight", config["vocab_size"], config["hidden_size"]
    )
    tensors = [
        Tensor("token_embd.weight", [embedding_table]),
        reranker.map_classifier_head(checkpoint, embedding_table),
        *_map_layers(checkpoint, config),
    ]
    return ModelLayout(GgufLayout("qwen3", fields | reranker.build_fields(checkpoint), tensors), None, format="rerank")


def _map_layers(checkpoint: Checkpoint, config: Config) -> Iterator[Tensor]:
    hidden_size, head_dim, consume = config["hidden_size"], config["head_dim"], checkpoint.consume_tensor
    query_size, kv_size = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {
        ("input_layernorm", "attn_norm"): (hidden_size,),
        ("post_attention_layernorm", "ffn_norm"): (hidden_size,),
        ("self_attn.q_proj", "attn_q"): (query_size, hidden_size),
        ("self_attn.k_proj", "attn_k"): (kv_size, hidden_size),
        ("self_attn.v_proj", "attn_v"): (kv_size, hidden_size),
        ("self_attn.o_proj", "attn_output"): (hidden_size, query_size),
        ("self_attn.q_norm", "attn_q_norm"): (head_dim,),
        ("self_attn.k_norm", "attn_k_norm"): (head_dim,),
    }
    yield Tensor("output_norm.weight", [consume("model.norm.weight", hidden_size)])
    for layer in range(config["num_hidden_layers"]):
        hf_prefix, gguf_prefix = f"model.layers.{layer}", f"blk.{layer}"
        for (hf_name, gguf_name), shape in shapes.items():
            yield Tensor(f"{gguf_prefix}.{gguf_name}.weight", [consume(f"{hf_prefix}.{hf_name}.weight", *shape)])
        yield from map_feed_forward(
            checkpoint, f"{hf_prefix}.mlp", gguf_prefix, hidden_size, config["intermediate_size"]
        )
