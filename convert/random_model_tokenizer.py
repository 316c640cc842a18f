"""BPE tokenizers for random-weight models, with only the merges that make selected words single tokens."""

import itertools
import re
import string
from collections.abc import Iterable
from typing import Any

from jev_gguf.conversion.vocabulary import PRE_TOKENIZER_PATTERNS

# The added tokens in OneJev's order, so that a full-size vocabulary has OneJev's ids. Only <|...|> are control tokens.
_QWEN_ADDED_TEXT = """<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|>
<|box_end|> <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>
<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>
<tool_response> </tool_response> <think> </think>"""
ADDED_TOKENS = _QWEN_ADDED_TEXT.split()
_GEMMA_ADDED_TEXT = """<pad> <eos> <bos> <unk> <mask> <|think|> <|channel> <channel|> <|turn> <turn|> <|image> <|audio>
<|image|> <|audio|> <image|> <audio|> <|video|>"""
_ADDED_TOKEN_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)

# OneJev labels options with A to Z, then with letter pairs, except these, which are not one token in its vocabulary.
_MULTI_TOKEN_PAIRS = "BQ BZ CJ CQ CZ DQ DZ EJ EY FJ FQ FV FZ GJ GK GQ GZ HJ IY JF JG JH JL JN JQ"
_PAIRS = ("".join(pair) for pair in itertools.product(string.ascii_uppercase, repeat=2))
LABELS = [*string.ascii_uppercase, *(pair for pair in _PAIRS if pair not in _MULTI_TOKEN_PAIRS.split())][:256]

# The words of OneJev's prompt format.
_PROMPT_TEXT = """system user assistant seconds Apply the question to the state. Choose exactly one of the listed
options. Respond with only its uppercase letter, with no explanation or reasoning. Question Options Rate Answer
label level Is the statement true, or is the answer yes? false Which option applies describes"""
# Runs of punctuation and whitespace that are also single tokens in OneJev's vocabulary.
_PUNCTUATION_TOKENS = (
    "\n\n",
    ">\n",
    ">\n\n",
    "</",
    ".\n",
    ".\n\n",
    "?\n\n",
    ":\n",
    " /",
    "  ",
    "   ",
    ' "',
    '":',
    '",\n',
    "{\n",
)

_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_TO_CHARACTER = {byte: chr(byte) for byte in _PRINTABLE_BYTES} | {
    byte: chr(256 + i) for i, byte in enumerate(_UNPRINTABLE_BYTES)
}


def _list_single_token_texts(words: Iterable[str]) -> list[str]:
    unspaced_words = [*LABELS, *re.findall(r"\w+", _PROMPT_TEXT), *words]
    return [*unspaced_words, *(f" {word}" for word in unspaced_words), *_PUNCTUATION_TOKENS]


def _build_merges(texts: Iterable[Iterable[str]]) -> list[tuple[str, str]]:
    """Return the BPE merges that make each of `texts`, a sequence of base symbols, a single token.

    A new merge has lower priority than all existing ones, so it never splits a word that is already one token.
    """
    ranks: dict[tuple[str, str], int] = {}
    for text in texts:
        symbols = list(text)
        while len(symbols) > 1:
            pairs = list(itertools.pairwise(symbols))
            merge_index = min(range(len(pairs)), key=lambda index: ranks.get(pairs[index], len(ranks)))
            ranks.setdefault(pairs[merge_index], len(ranks))
            symbols[merge_index : merge_index + 2] = [symbols[merge_index] + symbols[merge_index + 1]]
    return list(ranks)


def _build_padding_merges(count: int) -> list[tuple[str, str]]:
    """Return `count` merges that take as long to load as real ones, but never apply, as UTF-8 has no byte 0xFF."""
    suffixes = (suffix for length in (1, 2, 3) for suffix in itertools.product(string.printable[:94], repeat=length))
    return [
        (_BYTE_TO_CHARACTER[0xFF] + "".join(suffix[:-1]), suffix[-1]) for suffix in itertools.islice(suffixes, count)
    ]


def build_tokenizer(words: Iterable[str], min_vocab_size: int, *, is_llama: bool) -> dict[str, Any]:
    """Return a tokenizer.json like Qwen3.5's, or if `is_llama` like Llama 3's: three-digit groups and a BOS token."""
    merges = _build_merges(
        map(_BYTE_TO_CHARACTER.__getitem__, text.encode()) for text in _list_single_token_texts(words)
    )
    tokens = list(dict.fromkeys([*_BYTE_TO_CHARACTER.values(), *(left + right for left, right in merges)]))
    padding_merges = _build_padding_merges(max(0, min_vocab_size - len(tokens)))
    tokens += [left + right for left, right in padding_merges]

    added_tokens = [
        {"id": len(tokens) + index, "content": text, "special": "|" in text, **_ADDED_TOKEN_FLAGS}
        for index, text in enumerate(ADDED_TOKENS)
    ]
    pattern = PRE_TOKENIZER_PATTERNS["llama-bpe" if is_llama else "qwen35"]
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": added_tokens,
        "normalizer": None if is_llama else {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": _build_bos_post_processor(ADDED_TOKENS[0], len(tokens)) if is_llama else None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": is_llama,
            "vocab": {text: index for index, text in enumerate(tokens)},
            "merges": merges + padding_merges,
        },
    }


def build_gemma_tokenizer(words: Iterable[str]) -> dict[str, Any]:
    """Return a tokenizer.json like Gemma 4's, which merges characters and falls back to bytes for unknown ones."""
    # As in Gemma's vocabulary, a line feed merges only with other line feeds.
    texts = [text for text in _list_single_token_texts(words) if "\n" not in text or text.isspace()]
    merges = _build_merges(text.replace(" ", "▁") for text in texts)
    added_tokens = _GEMMA_ADDED_TEXT.split()
    tokens = [*added_tokens, *(f"<0x{byte:02X}>" for byte in range(256)), *string.printable[:94], *"▁\né"]
    tokens += [symbol for left, right in merges for symbol in (left, right, left + right)]
    space_decoder = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": text, "special": True, **_ADDED_TOKEN_FLAGS}
            for index, text in enumerate(added_tokens)
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "post_processor": _build_bos_post_processor("<bos>", added_tokens.index("<bos>")),
        "decoder": {"type": "Sequence", "decoders": [space_decoder, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {text: index for index, text in enumerate(dict.fromkeys(tokens))},
            "merges": merges,
        },
    }


def _build_bos_post_processor(token: str, token_id: int) -> dict[str, Any]:
    single = [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }
