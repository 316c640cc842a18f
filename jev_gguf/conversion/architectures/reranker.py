"""Converts a Qwen3 reranker's classifier head and prompt template to the same layout as llama.cpp's converter.

The classifier head is either the checkpoint's `score` layer, or the LM head's rows for the yes and no tokens.
sentence-transformers specifies those tokens in a LogitScore module, and vLLM in `classifier_from_token`.
"""

import json
from collections.abc import Callable

import numpy as np
from jinja2 import TemplateError

from jev_gguf.conversion.checkpoint import Array, Checkpoint, as_float, get_checkpoint_name
from jev_gguf.conversion.layout import Fields, Tensor
from jev_gguf.conversion.vocabulary import read_chat_template
from jev_gguf.errors import ModelError
from jev_gguf.formats import jinja
from jev_gguf.formats.reranker import (
    HEAD_TENSOR,
    LABELS,
    QWEN_NAME_PATTERN,
    QWEN_TEMPLATE,
    RANK_POOLING,
    TEMPLATE_KEY,
    is_rerank_template,
)

# Maps a classifier's two labels to the row indices of yes and no. By convention, LABEL_1 is the positive class.
_LABEL_ROWS = {("yes", "no"): [0, 1], ("no", "yes"): [1, 0], ("label_0", "label_1"): [1, 0]}
_ROLES = ("query", "document")
# Detects a template that strips, truncates, escapes or changes the case of its input.
_PROBE_TEXT = ' <Any> "text"\n' * 4096


def is_reranker(checkpoint: Checkpoint) -> bool:
    is_classifier = checkpoint.config["architectures"][0].endswith("ForSequenceClassification")
    return (
        is_classifier
        or bool(_find_score_config_path(checkpoint) or _load_pair_template(checkpoint))
        or _is_qwen_reranker(checkpoint)
    )


def build_fields(checkpoint: Checkpoint) -> Fields:
    """Return the reranker metadata. Without a usable prompt template, omit `TEMPLATE_KEY`; `serve` needs --format."""
    reranker_fields: Fields = {"qwen3.pooling_type": RANK_POOLING, "qwen3.classifier.output_labels": list(LABELS)}
    if render_prompt := _load_pair_template(checkpoint):
        if render_prompt(_PROBE_TEXT, _PROBE_TEXT) == render_prompt("\0", "\0").replace("\0", _PROBE_TEXT):
            reranker_fields[TEMPLATE_KEY] = render_prompt("{query}", "{document}")
    elif _is_qwen_reranker(checkpoint):
        reranker_fields[TEMPLATE_KEY] = QWEN_TEMPLATE
    return reranker_fields


def map_classifier_head(checkpoint: Checkpoint, embeddings: Array) -> Tensor:
    """Return the classifier head: a yes row and a no row. If a single row gives the log-odds, the no row is zeros."""
    if "score.weight" in checkpoint:
        rows = _get_classifier_rows(checkpoint, embeddings.shape[1])
    else:
        is_tied = checkpoint.config.get("tie_word_embeddings") and "lm_head.weight" not in checkpoint
        token_ids = _get_score_token_ids(checkpoint)
        rows = (embeddings if is_tied else checkpoint.consume_tensor("lm_head.weight", *embeddings.shape))[token_ids]
    return Tensor(HEAD_TENSOR, [np.pad(as_float(rows), ((0, len(LABELS) - len(rows)), (0, 0)))], keep_f32=True)


def _get_classifier_rows(checkpoint: Checkpoint, hidden_size: int) -> Array:
    config = checkpoint.config
    # transformers omits `id2label` when it has the default two labels.
    names = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
    labels = tuple(names[str(index)].lower() for index in range(len(names)))
    rows = checkpoint.consume_tensor("score.weight", len(labels), hidden_size)
    if len(labels) == 1:
        return rows
    if labels not in _LABEL_ROWS:
        raise ModelError(
            f"{checkpoint.directory} is a classifier with the labels {', '.join(labels)}, but a reranker has one "
            "label, or yes and no; serve it with transformers"
        )
    return rows[_LABEL_ROWS[labels]]


def _get_score_token_ids(checkpoint: Checkpoint) -> list[int]:
    """Return the token id for yes, followed by the one for no if the checkpoint has one."""
    if config_path := _find_score_config_path(checkpoint):
        module_config = checkpoint.read_json(config_path)
        if not module_config:
            raise ModelError(
                f"{checkpoint.directory} lacks {config_path}, which defines its score tokens; download it again"
            )
        token_ids = module_config["true_token_id"], module_config.get("false_token_id")
        return [token_id for token_id in token_ids if token_id is not None]
    no_yes_tokens = checkpoint.config.get("classifier_from_token")
    if not no_yes_tokens and checkpoint.config["architectures"][0].endswith("ForSequenceClassification"):
        raise ModelError(f"{checkpoint.directory} lacks its head, score.weight; download the checkpoint again")
    vocabulary = checkpoint.read_json("tokenizer.json")["model"]["vocab"]
    return [vocabulary[text] for text in (reversed(no_yes_tokens) if no_yes_tokens else LABELS)]


def _find_score_config_path(checkpoint: Checkpoint) -> str | None:
    """Return the config path of sentence-transformers' LogitScore module, or None. Reject unsupported module types."""
    config_path = None
    for module in json.loads(checkpoint.read_text("modules.json") or "[]"):
        module_type = module["type"].rpartition(".")[2]
        if module_type == "LogitScore":
            config_path = f"{module['path']}/config.json"
        elif module_type != "Transformer":
            raise ModelError(
                f"{checkpoint.directory} has a {module_type} module, as an embedding model does, and that is not "
                "converted; serve it with sentence-transformers"
            )
    return config_path


def _load_pair_template(checkpoint: Checkpoint) -> Callable[[str, str], str] | None:
    """Return the chat template as a function of a query and a document, or None if it lacks those roles.

    The template gets the inputs that sentence-transformers passes: the default instruction as a system turn, and the
    `processing_kwargs` in sentence_bert_config.json.
    """
    source = read_chat_template(checkpoint, checkpoint.read_json("tokenizer_config.json")) or ""
    template = jinja.compile_template(source, str(checkpoint.directory))
    saved_config = checkpoint.read_json("config_sentence_transformers.json")
    instruction = saved_config.get("prompts", {}).get(saved_config.get("default_prompt_name"))
    module_config = checkpoint.read_json("sentence_bert_config.json")
    template_kwargs = module_config.get("processing_kwargs", {}).get("chat_template", {})

    def render_prompt(query: str, document: str, roles: tuple[str, ...] = _ROLES) -> str:
        turns = [("system", instruction)] if instruction else []
        turns += zip(roles, (query, document), strict=True)
        return jinja.render_template(
            template, messages=[{"role": role, "content": text} for role, text in turns], **template_kwargs
        )

    def can_render_roles(*roles: str) -> bool:
        try:
            return is_rerank_template(render_prompt("{query}", "{document}", roles))
        except TemplateError:
            return False

    # A chat model's template may render any role, so it qualifies only if `modality_config` declares "message" input.
    is_pair_template = "message" in module_config.get("modality_config", {}) or not can_render_roles("one", "other")
    return render_prompt if is_pair_template and can_render_roles(*_ROLES) else None


def _is_qwen_reranker(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint's name or a model card heading identifies it as Qwen3-Reranker or a derivative."""
    headings = [line for line in (checkpoint.read_text("README.md") or "").splitlines() if line.startswith("# ")]
    names = [get_checkpoint_name(checkpoint.directory), str(checkpoint.config.get("_name_or_path")), *headings]
    return any(map(QWEN_NAME_PATTERN.search, names))
