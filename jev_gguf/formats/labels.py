"""Finds the token id that a model would generate for each label."""

from collections.abc import Iterable

from jev_gguf.errors import ModelError
from jev_gguf.formats.base import Labels
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.schema import limits


def find_labels(
    tokenizer: Tokenizer, texts: Iterable[str], *, context: str = "", prefix: str = "", require_all: bool
) -> Labels:
    """Return the labels in `texts` that add exactly one distinct token when `prefix + label` is appended to `context`.

    Any other label raises ModelError if `require_all` is set, and is skipped otherwise.
    """
    context_token_ids = tokenizer.vocabulary.tokenize(context).tolist()
    labels_by_token_id: dict[int, str] = {}
    for text in texts:
        token_ids = tokenizer.vocabulary.tokenize(context + prefix + text).tolist()
        if token_ids and token_ids[:-1] == context_token_ids and token_ids[-1] not in labels_by_token_id:
            labels_by_token_id[token_ids[-1]] = text
        elif require_all:
            raise ModelError(f"the label {prefix + text!r} is not one distinct token in this model; use --format chat")
        if len(labels_by_token_id) == limits.MAX_OPTIONS:
            break
    if len(labels_by_token_id) < 2:
        raise ModelError("this model's vocabulary has no single-token labels; set `labels` in a --format file")
    return Labels(tuple(labels_by_token_id.values()), tuple(labels_by_token_id))
