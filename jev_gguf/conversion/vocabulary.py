"""Converts a BPE tokenizer and its chat template to GGUF metadata. The BPE is byte-level, except in Gemma 4."""

import re

from gguf import TokenType

from jev_gguf.conversion.checkpoint import LLAMA_CPP_HINT, Checkpoint, Config
from jev_gguf.conversion.layout import Fields, add_key_prefix
from jev_gguf.errors import ModelError

_PATTERN_PREFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_PATTERN_SUFFIX = r"+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# llama.cpp does not run a tokenizer's regular expression. It has built-in pre-tokenizers with these names.
PRE_TOKENIZER_PATTERNS = {
    "qwen35": _PATTERN_PREFIX + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]" + _PATTERN_SUFFIX,
    "qwen2": _PATTERN_PREFIX + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]" + _PATTERN_SUFFIX,
    "llama-bpe": _PATTERN_PREFIX + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]" + _PATTERN_SUFFIX,
}
_PRE_TOKENIZER_NAMES: dict[tuple[str, ...], str] = {
    **{(pattern,): name for name, pattern in PRE_TOKENIZER_PATTERNS.items()},
    ("Digits", "ByteLevel"): "smollm",
    ("ByteLevel",): "gpt-2",
}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def build_vocabulary_fields(checkpoint: Checkpoint, vocab_size: int, pre_tokenizer: str | None) -> Fields:
    """Return the `tokenizer.*` fields, with the token list padded to `vocab_size`, the embedding table's row count."""
    tokenizer, tokenizer_config = checkpoint.read_json("tokenizer.json"), checkpoint.read_json("tokenizer_config.json")
    if not tokenizer:
        raise ModelError(f"{checkpoint.directory} has no tokenizer.json; copy in the base model's")
    pre_tokenizer = pre_tokenizer or _identify_pre_tokenizer(tokenizer)
    is_gemma, has_byte_fallback = pre_tokenizer == "gemma4", bool(tokenizer["model"].get("byte_fallback"))
    if pre_tokenizer is None or tokenizer["model"].get("type") != "BPE" or has_byte_fallback != is_gemma:
        raise ModelError(f"{checkpoint.directory} has an unsupported tokenizer type; {LLAMA_CPP_HINT}")
    tokens, token_types = _build_token_table(tokenizer, tokenizer_config, vocab_size)
    fields: Fields = {
        "model": "gemma4" if is_gemma else "gpt2",
        "pre": pre_tokenizer,
        "tokens": tokens,
        "token_type": token_types,
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]],
        "add_bos_token": is_gemma or _should_add_bos(tokenizer, tokenizer_config),
    }
    if (tokenizer.get("normalizer") or {}).get("type") == "NFC":
        fields["normalizer.nfc"] = True
    config = checkpoint.config | checkpoint.config.get("text_config", {})
    for hf_name, gguf_name in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        token = tokenizer_config.get(f"{hf_name}_token")
        token = token["content"] if isinstance(token, dict) else token
        token_id = tokens.index(token) if token in tokens else config.get(f"{hf_name}_token_id")
        if isinstance(token_id, int) and 0 <= token_id < vocab_size:
            fields[f"{gguf_name}_token_id"] = token_id
    fields = add_key_prefix("tokenizer.ggml", fields)
    if template := read_chat_template(checkpoint, tokenizer_config):
        fields["tokenizer.chat_template"] = template
    return fields


def _identify_pre_tokenizer(tokenizer: Config) -> str | None:
    pre_tokenizer = tokenizer.get("pre_tokenizer") or {"type": "none"}
    steps = [
        step["pattern"].get("Regex", "") if step["type"] == "Split" else step["type"]
        for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer])
        # Without its regex, ByteLevel only maps bytes to characters.
        if step.get("use_regex", True)
    ]
    return _PRE_TOKENIZER_NAMES.get(tuple(steps))


def _build_token_table(tokenizer: Config, tokenizer_config: Config, vocab_size: int) -> tuple[list[str], list[int]]:
    tokens_by_id = {token_id: (text, TokenType.NORMAL) for text, token_id in tokenizer["model"]["vocab"].items()}
    if tokenizer["model"].get("byte_fallback"):
        tokens_by_id |= {
            token_id: (text, TokenType.BYTE)
            for token_id, (text, _) in tokens_by_id.items()
            if _BYTE_TOKEN.fullmatch(text)
        }
    added_tokens = {
        int(token_id): token for token_id, token in tokenizer_config.get("added_tokens_decoder", {}).items()
    }
    added_tokens |= {token["id"]: token for token in tokenizer.get("added_tokens", [])}
    for token_id, token in added_tokens.items():
        text = token["content"]
        # Qwen does not flag some of its <|...|> tokens as special. llama.cpp treats them all as control tokens.
        is_control = token.get("special") or (text.startswith("<|") and text.endswith("|>"))
        tokens_by_id[token_id] = text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if max(tokens_by_id) >= vocab_size:
        raise ModelError(
            f"the tokenizer has ids up to {max(tokens_by_id)} but the weights have {vocab_size} rows; "
            "use the tokenizer that came with these weights"
        )
    entries = [tokens_by_id.get(token_id) or (f"[PAD{token_id}]", TokenType.UNUSED) for token_id in range(vocab_size)]
    return [text for text, _ in entries], [int(token_type) for _, token_type in entries]


def _should_add_bos(tokenizer: Config, tokenizer_config: Config) -> bool:
    processor = tokenizer.get("post_processor") or {}
    templates = [step["single"] for step in processor.get("processors", [processor]) if "single" in step]
    return any("SpecialToken" in template[0] for template in templates) or tokenizer_config.get("add_bos_token") is True


def read_chat_template(checkpoint: Checkpoint, tokenizer_config: Config) -> str | None:
    template = (
        checkpoint.read_text("chat_template.jinja")
        or checkpoint.read_json("chat_template.json").get("chat_template")
        or tokenizer_config.get("chat_template")
    )
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template if isinstance(template, str) else None
