import json

import llama_cpp
import pytest

from convert.random_model_tokenizer import LABELS, build_tokenizer
from convert.standin import write_checkpoint
from jev_gguf.conversion import convert_checkpoint

WORDS = ["refund", "refunded", "fund", "café", "12"]


@pytest.fixture(scope="module")
def count_tokens(tmp_path_factory):
    directory = tmp_path_factory.mktemp("words")
    model, _ = convert_checkpoint(write_checkpoint(directory / "tiny", words=WORDS), directory)
    vocabulary = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    return lambda text: len(vocabulary.tokenize(text.encode(), add_bos=False))


def test_tokenizer_encodes_labels_and_selected_words_as_single_tokens(count_tokens):
    words = [*LABELS, *WORDS[:4], "explanation"]
    assert [word for word in words if (count_tokens(word), count_tokens(f" {word}")) != (1, 1)] == []
    assert count_tokens("BQ") == count_tokens("12") == 2


def test_labels_match_onejev(shared_directory):
    text = (shared_directory / "data/onejev/labels.json").read_text()
    assert list(json.loads(text)) == LABELS


def test_full_size_tokenizer_has_onejev_token_ids():
    tokenizer = build_tokenizer(WORDS, 248_044, is_llama=False)
    token_ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    assert sorted(token_ids.values()) == list(range(248_070))
    expected = {"A": 32, "<|im_start|>": 248045, "<|video_pad|>": 248057, "</think>": 248069}
    assert {token: token_ids[token] for token in expected} == expected
