"""Write a checkpoint with a real architecture and seeded random weights: python -m convert.standin SIZE DIR

Its answers are meaningless, but they depend on every token and pixel, and transformers loads it. The tiny sizes are
for correctness tests. "0.8b" and "4b" have the shapes, and so the compute cost, of OneJev 0.8B and 4B.
"""

import json
from collections.abc import Iterable
from pathlib import Path

import click

from convert import random_gemma4
from convert.random_model_tokenizer import build_gemma_tokenizer, build_tokenizer
from convert.random_weights import Config, WeightSpec, iter_text_weights, iter_vision_weights, write_safetensors

FULL_SIZES = ("0.8b", "4b")  # the sizes with the shapes of published OneJev models
SIZES = ("tiny", "tiny-moe", "tiny-llama", *random_gemma4.SIZES, *FULL_SIZES)

_TURNS_TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\\n' + message.content | trim + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{ '<|im_start|>assistant\\n' }}
"""
_QWEN_TEMPLATE = (
    _TURNS_TEMPLATE
    + "{{- '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}\n{%- endif -%}\n"
)
_LLAMA_TEMPLATE = "{{ bos_token }}\n" + _TURNS_TEMPLATE + "{%- endif -%}\n"

_TINY_TEXT_CONFIG = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 2}
_TINY_VISION_CONFIG = {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2}
_VISION_CONFIGS = {
    "0.8b": {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12},
    "4b": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16},
}
_TEXT_CONFIGS: dict[str, Config] = {
    # Three linear-attention value heads per key head, and an untied LM head, as in OneJev 27B.
    "tiny": _TINY_TEXT_CONFIG | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "tie_word_embeddings": False},
    "tiny-moe": _TINY_TEXT_CONFIG
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128},
    "0.8b": {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8}
    | {"num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "4b": {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32, "num_attention_heads": 16}
    | {"num_key_value_heads": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
}


def _build_qwen_config(size: str, vocab_size: int, token_ids: dict[str, int]) -> Config:
    family, model_type = ("Qwen3_5Moe", "qwen3_5_moe") if size == "tiny-moe" else ("Qwen3_5", "qwen3_5")
    text_config: Config = {
        "model_type": f"{model_type}_text",
        "vocab_size": vocab_size,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
        "eos_token_id": token_ids["<|endoftext|>"],
        # The multi-token prediction layer is declared but has no weights, as in OneJev.
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        **_TEXT_CONFIGS[size],
    }
    layer_pattern = ["linear_attention"] * 3 + ["full_attention"]
    text_config["layer_types"] = layer_pattern * (text_config["num_hidden_layers"] // 4)
    return {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text_config["tie_word_embeddings"],
        **{f"{modality}_token_id": token_ids[f"<|{modality}_pad|>"] for modality in ("image", "video")},
        **{f"{marker}_token_id": token_ids[f"<|{marker}|>"] for marker in ("vision_start", "vision_end")},
        "text_config": text_config,
        "vision_config": {
            **_VISION_CONFIGS.get(size, _TINY_VISION_CONFIG),
            "patch_size": 16,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
            "num_position_embeddings": 2304,
            "out_hidden_size": text_config["hidden_size"],
        },
    }


def _build_llama_config(vocab_size: int, token_ids: dict[str, int]) -> Config:
    return {
        **_TINY_TEXT_CONFIG,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "bos_token_id": token_ids["<|endoftext|>"],
        "eos_token_id": token_ids["<|im_end|>"],
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            # Short, so that RoPE scaling changes the answers even to short prompts.
            "original_max_position_embeddings": 256,
        },
    }


def _build_processor_config() -> Config:
    shared = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    normalization = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    config: Config = {"processor_class": "Qwen3VLProcessor"}
    for modality, name, min_pixels, max_pixels in (
        ("image", "Qwen2VLImageProcessor", 65_536, 16_777_216),
        ("video", "Qwen3VLVideoProcessor", 4096, 25_165_824),
    ):
        size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
        config[f"{modality}_processor"] = {f"{modality}_processor_type": name, "size": size, **shared, **normalization}
    return config


def _build_files_and_weights(size: str, tokenizer: Config) -> tuple[dict[str, Config], list[WeightSpec]]:
    is_llama = size == "tiny-llama"
    token_ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocab_size = 248_320 if size in FULL_SIZES else (max(token_ids.values()) // 64 + 1) * 64
    config = _build_llama_config(vocab_size, token_ids) if is_llama else _build_qwen_config(size, vocab_size, token_ids)
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast" if is_llama else "Qwen3_5Tokenizer",
            "bos_token": "<|endoftext|>" if is_llama else None,
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
        },
    }
    weights = list(iter_text_weights(config.get("text_config", config)))
    if not is_llama:
        files["processor_config.json"] = _build_processor_config()
        weights += iter_vision_weights(config["vision_config"])
    return files, weights


def write_checkpoint(
    output_directory: Path,
    size: str = "tiny",
    seed: int = 0,
    *,
    words: Iterable[str] = (),
    tokenizer: Path | None = None,
) -> Path:
    """Write the checkpoint to `output_directory`, and return that path.

    The 256 option labels, the words of OneJev's prompt format and `words` are single tokens, with and without a
    leading space.
    `tokenizer` is the path of a tokenizer.json to use instead, which must have the model family's special tokens.
    """
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    custom_tokenizer = json.loads(tokenizer.read_bytes()) if tokenizer else None
    if size in random_gemma4.SIZES:
        template = random_gemma4.TEMPLATE
        files, weights = random_gemma4.build_files_and_weights(size, custom_tokenizer or build_gemma_tokenizer(words))
    else:
        is_llama, min_vocab_size = size == "tiny-llama", 248_044 if size in FULL_SIZES else 0
        template = _LLAMA_TEMPLATE if is_llama else _QWEN_TEMPLATE
        files, weights = _build_files_and_weights(
            size, custom_tokenizer or build_tokenizer(words, min_vocab_size, is_llama=is_llama)
        )
    shards = {"model.safetensors": weights}
    if size == "tiny-moe":
        shards = {f"model-0000{index + 1}-of-00002.safetensors": weights[index::2] for index in range(2)}
        weight_map = {weight.name: shard for shard, shard_weights in shards.items() for weight in shard_weights}
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": weight_map}

    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "chat_template.jinja").write_bytes(template.encode())
    for name, content in files.items():
        (output_directory / name).write_text(json.dumps(content, indent=None if name == "tokenizer.json" else 2))
    for shard, shard_weights in shards.items():
        write_safetensors(output_directory / shard, shard_weights, seed)
    return output_directory


@click.command(help=__doc__)
@click.argument("size", type=click.Choice(SIZES))
@click.argument("output_directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seed", type=click.IntRange(min=0), default=0)
def main(size: str, output_directory: Path, seed: int) -> None:
    if output_directory.exists() and any(output_directory.iterdir()):
        raise click.ClickException(f"{output_directory} is not empty; specify a new directory")
    click.echo(write_checkpoint(output_directory, size, seed))


if __name__ == "__main__":
    main()
