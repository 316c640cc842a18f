"""Synthetic GGUF headers for memory planning: a OneJev variant before its download, or a model at another quant."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jev_gguf.gguf_header import GGML_BLOCK_SIZES, Header, TensorInfo, compute_tensor_bytes
from jev_gguf.models.catalog import Variant

F32, F16, Q4_0, Q5_0, Q5_1, Q8_0, Q3_K, Q4_K, Q5_K, Q6_K = 0, 1, 2, 6, 7, 8, 11, 12, 13, 14
IQ4_NL, IQ3_S = 20, 21
QUANTS = {"F16": F16, "Q8_0": Q8_0, "Q6_K": Q6_K, "Q5_K_M": Q5_K, "Q4_K_M": Q4_K, "Q3_K_M": Q3_K}
_BASE_TYPES = QUANTS | {"IQ3_M": IQ3_S}  # quant name -> the ggml type of most of its tensors
# The type to use when the row length is not a multiple of the target type's block size.
_FALLBACK_TYPES = {IQ3_S: IQ4_NL, Q3_K: Q4_0, Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}
_UNQUANTIZED_NAME_PARTS = ("conv1d", "ffn_gate_inp", "patch_embd", "position_embd")
QWEN_VOCABULARY_SIZE, ATTN_HEAD_SIZE, SSM_STATE_SIZE, SSM_GROUP_COUNT = 248_320, 256, 128, 16
GEMMA_VOCABULARY_SIZE = 262_144

type Shapes = dict[str, tuple[int, ...]]


def build_model_header(variant: Variant) -> Header:
    return _build_gemma_model_header(variant) if variant.architecture == "gemma4" else _build_qwen_model_header(variant)


def build_projector_header(variant: Variant) -> Header:
    return (
        _build_gemma_projector_header(variant)
        if variant.architecture == "gemma4"
        else _build_qwen_projector_header(variant)
    )


def _build_qwen_model_header(variant: Variant) -> Header:
    n_embd, n_ff, inner_size = variant.hidden_size, variant.feed_forward_size, variant.value_head_count * SSM_STATE_SIZE
    conv_channels, query_size = inner_size + 2 * SSM_GROUP_COUNT * SSM_STATE_SIZE, variant.head_count * ATTN_HEAD_SIZE
    common_shapes: Shapes = {"attn_norm": (n_embd,), "post_attention_norm": (n_embd,)}
    common_shapes |= {"ffn_gate": (n_embd, n_ff), "ffn_up": (n_embd, n_ff), "ffn_down": (n_ff, n_embd)}
    full_attention: Shapes = {"attn_q": (n_embd, 2 * query_size), "attn_output": (query_size, n_embd)}
    full_attention |= dict.fromkeys(("attn_k", "attn_v"), (n_embd, variant.kv_head_count * ATTN_HEAD_SIZE))
    full_attention |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (ATTN_HEAD_SIZE,))
    linear_attention: Shapes = {
        "attn_qkv": (n_embd, conv_channels),
        "attn_gate": (n_embd, inner_size),
        "ssm_out": (inner_size, n_embd),
    }
    linear_attention |= {"ssm_conv1d": (4, conv_channels), "ssm_norm": (SSM_STATE_SIZE,)}
    linear_attention |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (n_embd, variant.value_head_count))

    shapes: Shapes = {"token_embd.weight": (n_embd, QWEN_VOCABULARY_SIZE), "output_norm.weight": (n_embd,)}
    if not variant.has_tied_embeddings:
        shapes["output.weight"] = (n_embd, QWEN_VOCABULARY_SIZE)
    for layer in range(variant.layer_count):
        layer_shapes = full_attention if layer % 4 == 3 else linear_attention
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in (common_shapes | layer_shapes).items()}
        if layer_shapes is linear_attention:
            shapes |= dict.fromkeys((f"blk.{layer}.ssm_a", f"blk.{layer}.ssm_dt.bias"), (variant.value_head_count,))
    fields = {
        "block_count": variant.layer_count,
        "context_length": 262_144,
        "embedding_length": n_embd,
        "feed_forward_length": n_ff,
        "attention.head_count": variant.head_count,
        "attention.head_count_kv": variant.kv_head_count,
        "attention.key_length": ATTN_HEAD_SIZE,
        "attention.value_length": ATTN_HEAD_SIZE,
        "ssm.conv_kernel": 4,
        "ssm.state_size": SSM_STATE_SIZE,
        "ssm.group_count": SSM_GROUP_COUNT,
        "ssm.time_step_rank": variant.value_head_count,
        "ssm.inner_size": inner_size,
    }
    return _build_header(variant, "qwen35", fields, shapes)


def _build_qwen_projector_header(variant: Variant) -> Header:
    layer_count, n_embd, n_ff = variant.vision_encoder_dimensions
    linears = {"mm.0": (4 * n_embd, 4 * n_embd), "mm.2": (4 * n_embd, variant.hidden_size)}
    norms = ["v.post_ln"]
    for layer in range(layer_count):
        block = {"attn_qkv": (n_embd, 3 * n_embd), "attn_out": (n_embd, n_embd), "ffn_up": (n_embd, n_ff)}
        linears |= {f"v.blk.{layer}.{name}": shape for name, shape in (block | {"ffn_down": (n_ff, n_embd)}).items()}
        norms += [f"v.blk.{layer}.ln1", f"v.blk.{layer}.ln2"]
    shapes: Shapes = {"v.position_embd.weight": (n_embd, 2304), "v.patch_embd.bias": (n_embd,)}
    shapes |= dict.fromkeys(("v.patch_embd.weight", "v.patch_embd.weight.1"), (16, 16, 3, n_embd))
    shapes |= {f"{name}.{part}": (n_embd,) for name in norms for part in ("weight", "bias")}
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[1:]}
    fields = {"vision.embedding_length": n_embd, "vision.feed_forward_length": n_ff, "vision.spatial_merge_size": 2}
    return _build_header(variant, "clip", fields, shapes)


def _build_gemma_model_header(variant: Variant) -> Header:
    """Build a Gemma 4 header. Every sixth layer has full attention, with fewer, larger KV heads and no V projection."""
    n_embd, n_ff, full_head_size = variant.hidden_size, variant.feed_forward_size, 2 * ATTN_HEAD_SIZE
    sliding_pattern = [layer % 6 != 5 for layer in range(variant.layer_count)]
    kv_heads = [variant.kv_head_count if is_sliding else variant.kv_head_count // 4 for is_sliding in sliding_pattern]
    shapes: Shapes = {"token_embd.weight": (n_embd, GEMMA_VOCABULARY_SIZE), "output_norm.weight": (n_embd,)}
    shapes["rope_freqs.weight"] = (full_head_size // 2,)
    for layer, is_sliding in enumerate(sliding_pattern):
        head_size = ATTN_HEAD_SIZE if is_sliding else full_head_size
        layer_shapes: Shapes = dict.fromkeys(
            ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (n_embd,)
        )
        layer_shapes |= {
            "ffn_gate": (n_embd, n_ff),
            "ffn_up": (n_embd, n_ff),
            "ffn_down": (n_ff, n_embd),
            "layer_output_scale": (1,),
        }
        layer_shapes |= {
            "attn_q": (n_embd, variant.head_count * head_size),
            "attn_output": (variant.head_count * head_size, n_embd),
        }
        layer_shapes |= dict.fromkeys(
            ("attn_k", "attn_v") if is_sliding else ("attn_k",), (n_embd, kv_heads[layer] * head_size)
        )
        layer_shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head_size,))
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in layer_shapes.items()}
    fields = {
        "block_count": variant.layer_count,
        "context_length": 262_144,
        "embedding_length": n_embd,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": n_ff,
        "attention.head_count": variant.head_count,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": full_head_size,
        "attention.value_length": full_head_size,
        "attention.key_length_swa": ATTN_HEAD_SIZE,
        "attention.value_length_swa": ATTN_HEAD_SIZE,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": sliding_pattern,
    }
    return _build_header(variant, "gemma4", fields, shapes)


def _build_gemma_projector_header(variant: Variant) -> Header:
    layer_count, n_embd, n_ff = variant.vision_encoder_dimensions
    block: Shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (n_embd, n_embd))
    block |= {"ffn_gate": (n_embd, n_ff), "ffn_up": (n_embd, n_ff), "ffn_down": (n_ff, n_embd)}
    block |= dict.fromkeys(("ln1", "ln2", "attn_post_norm", "ffn_post_norm"), (n_embd,))
    block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (72,))
    shapes: Shapes = {"v.patch_embd.weight": (16, 16, 3, n_embd), "v.position_embd.weight": (n_embd, 10_240, 2)}
    shapes |= {
        "v.std_bias": (n_embd,),
        "v.std_scale": (n_embd,),
        "mm.input_projection.weight": (n_embd, variant.hidden_size),
    }
    shapes |= {f"v.blk.{layer}.{name}.weight": shape for layer in range(layer_count) for name, shape in block.items()}
    fields = {"projector_type": "gemma4v", "vision.embedding_length": n_embd, "vision.feed_forward_length": n_ff}
    return _build_header(variant, "clip", fields, shapes)


def requantize_header(header: Header, quant: str) -> Header:
    """Return `header` with the tensor types that llama-quantize selects for `quant`, a key of `_BASE_TYPES`."""
    lm_head_name = "output.weight" if "output.weight" in header.tensors else "token_embd.weight"
    tensors = {}
    for name, tensor in header.tensors.items():
        tensor_type = _BASE_TYPES[quant]
        if tensor_type in _FALLBACK_TYPES:
            tensor_type = (
                Q6_K if name == lm_head_name else _select_mixed_type(tensor_type, name, header.get("block_count"))
            )
        if len(tensor.shape) < 2 or any(part in name for part in _UNQUANTIZED_NAME_PARTS):
            tensor_type = F32
        while tensor.shape[0] % GGML_BLOCK_SIZES[tensor_type][0]:
            tensor_type = _FALLBACK_TYPES.get(tensor_type, F16)
        tensors[name] = replace(tensor, type=tensor_type, nbytes=compute_tensor_bytes(tensor.shape, tensor_type))
    return replace(header, tensors=tensors)


def _select_mixed_type(tensor_type: int, name: str, layer_count: int) -> int:
    """Return the ggml type of the tensor `name` in a mixed quant such as Q4_K_M, whose base type is `tensor_type`."""
    if not name.startswith("blk."):
        return tensor_type
    _, layer_text, role, *_ = name.split(".")
    layer = int(layer_text)
    is_sensitive = role.startswith(("attn_v", "attn_qkv", "ffn_down"))
    if tensor_type == IQ3_S:
        needs_q4_k = layer < layer_count // 8 if role.startswith("ffn_down") else is_sensitive or role == "attn_output"
        return Q4_K if needs_q4_k else tensor_type
    if tensor_type == Q3_K:
        return Q4_K if is_sensitive or role == "attn_output" else tensor_type
    # The first and last eighths of the layers get more bits, as does every third layer between them.
    middle_index = layer - layer_count // 8
    use_more_bits = middle_index < 0 or layer >= 7 * layer_count // 8 or middle_index % 3 == 2
    return Q6_K if is_sensitive and use_more_bits else tensor_type


def _build_header(variant: Variant, architecture: str, fields: dict[str, Any], shapes: Shapes) -> Header:
    path = Path(variant.display_name)
    prefixed_fields = {f"{architecture}.{key}": value for key, value in fields.items()}
    tensors = {name: TensorInfo(path, shape, F32, 0, 0) for name, shape in shapes.items()}
    return requantize_header(Header(path, {"general.architecture": architecture, **prefixed_fields}, tensors), "F16")
