"""A model's tokenizer."""

import ctypes
from itertools import repeat
from typing import Any

import llama_cpp
import numpy as np

from jev_gguf.engine.prompt import TokenIds
from jev_gguf.llama import backend

_SPECIAL_ATTRIBUTES = (
    llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
)
# These pre-tokenizers always start a new word at a space that follows text, and at text that follows a line feed.
_WORD_SPLITTING_PRE_TOKENIZERS = ("qwen2", "qwen35")


class LlamaVocabulary:
    """A llama_vocab. Thread-safe for as long as the model is loaded."""

    def __init__(self, model: Any, pre_tokenizer: str | None) -> None:
        """`pre_tokenizer` is the GGUF's `tokenizer.ggml.pre`, which names the regex that splits text into words."""
        # If true, tokenizing a text word by word gives the same tokens as tokenizing it at once.
        self.has_independent_words = pre_tokenizer in _WORD_SPLITTING_PRE_TOKENIZERS
        self._vocab: Any = llama_cpp.llama_model_get_vocab(model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self._vocab)
        # Called once per token. Without argument type checks it is three times as fast as the llama_cpp binding.
        get_attributes = backend.bind_gil_holding_function("llama_vocab_get_attr", ctypes.c_int)
        attributes = np.fromiter(map(get_attributes, repeat(ctypes.c_void_p(self._vocab)), range(self.size)), np.int32)
        special_token_ids = np.flatnonzero(attributes & _SPECIAL_ATTRIBUTES).tolist()
        token_texts = map(self._get_token_text, special_token_ids)
        # The texts of the special tokens. Some vocabularies list whitespace runs as user-defined; those are excluded.
        self.special = [text for text in token_texts if len(text) > 1 and text.strip(" \t\r\n▁")]
        self.bos = self._get_token_text(llama_cpp.llama_vocab_bos(self._vocab))
        self.eos = self._get_token_text(llama_cpp.llama_vocab_eos(self._vocab))
        self.adds_bos: bool = llama_cpp.llama_vocab_get_add_bos(self._vocab)

    def tokenize(self, text: str) -> TokenIds:
        """Tokenize with parse_special=True and add_special=False."""
        data = text.encode()
        token_ids = np.empty(len(data) + 8, dtype=np.int32)
        while True:
            buffer: Any = token_ids.ctypes.data_as(ctypes.POINTER(llama_cpp.llama_token))
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), buffer, len(token_ids), False, True)
            if count >= 0:
                return token_ids[:count].astype(np.int64)
            token_ids = np.empty(-count, dtype=np.int32)

    def _get_token_text(self, token_id: int) -> str:
        if token_id < 0:
            return ""
        return str(llama_cpp.llama_vocab_get_text(self._vocab, token_id).decode(errors="replace"))
