"""Detects a model's prompt format before any weights are loaded, so that an unsupported model fails fast."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from jev_gguf.common.versioned_json import check_version
from jev_gguf.errors import ModelError
from jev_gguf.formats.base import Format
from jev_gguf.formats.detection import families
from jev_gguf.formats.onejev import OneJevFormat
from jev_gguf.formats.reranker import find_reranker, has_rank_head, read_rank_head_labels
from jev_gguf.formats.sidecar_files import CLASSIFIER_FILENAME, CONFIG_FILENAME, SidecarFiles
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.gguf_header import Header
from jev_gguf.settings import EMBEDDED_TEMPLATE, FORMATS, LETTERS, LETTERS_V1, NAMES, Settings

# Formats that need Jinja are imported lazily, because its import time would delay every model swap.
if TYPE_CHECKING:
    from jev_gguf.formats.templates.decision_config import DecisionConfig
    from jev_gguf.formats.templates.format_file import FormatFile

METADATA_VERSION = 2  # the `jev.version` that the converter writes; version 1 has no `jev.file.*` keys
_CLASSIFIER_TENSOR_PREFIXES = ("cls.", "dec.", "decision.")


class DetectedFormat(NamedTuple):
    name: str
    file: FormatFile | DecisionConfig | None = None  # the parsed file that defines the format, if any
    # Set if a model that is not named OneJev gets the `onejev` format, which the readout check must then verify:
    # "converted" if `jev.format` records that format, and "untagged" if only the Qwen3.5 architecture suggests it.
    format_check_reason: Literal["converted", "untagged"] | None = None
    reads_hidden_state: bool = False  # whether label logits are computed from the hidden state, outside llama.cpp


def detect_format(
    header: Header, model_names: str, sidecar_files: SidecarFiles, requested_format: str | Path | None
) -> DetectedFormat:
    """Return `requested_format` (--format), or else the detected format. A model with a rank head is always "rerank".

    `model_names` holds the model's file, repository and metadata names, one per line.
    """
    check_version(header.path.name, header.fields.get("jev.version", METADATA_VERSION), METADATA_VERSION)
    if has_rank_head(header):
        read_rank_head_labels(header)  # raises ModelError if the rank head is unsupported
        return DetectedFormat("rerank")
    detected = (
        _resolve_requested_format(header, sidecar_files, str(requested_format))
        if requested_format
        else _detect_default_format(header, model_names, sidecar_files)
    )
    _reject_unused_classifier_head(header, sidecar_files, detected)
    return detected


def build_format(detected: DetectedFormat, header: Header, tokenizer: Tokenizer, settings: Settings) -> Format:
    reranker = None if detected.file else find_reranker(header, tokenizer, settings.format)
    if reranker is None and detected.file is None and detected.name in ("chat", "plain"):
        from jev_gguf.formats.chat import ChatFormat

        template_source = header.fields.get("tokenizer.chat_template")
        if not template_source:
            raise ModelError(f"{header.path.name} has no chat template; use an instruct model, or pass a --format file")
        return ChatFormat(detected.name, template_source, tokenizer, question_first=settings.question_first)
    if settings.question_first:
        raise ModelError(
            "--question-first works with --format chat or plain; a decision model's order is fixed by its training"
        )
    if reranker is not None:
        return reranker
    if detected.file is not None:
        from jev_gguf.formats.templates.format import TemplateFormat

        return TemplateFormat(detected.file.build_definition(detected.name, header, tokenizer))
    if detected.name == EMBEDDED_TEMPLATE:
        from jev_gguf.formats.templates import llama_types

        return llama_types.build_format_from_metadata(header, tokenizer)
    return OneJevFormat(tokenizer)


def build_readout_formats(format: Format) -> dict[str, Format]:
    """Return the format of each readout (scoring method). Only `ChatFormat` has readouts other than `letters`."""
    if format.name not in ("chat", "plain"):
        return {LETTERS: format}
    from jev_gguf.formats.chat import ChatFormat
    from jev_gguf.formats.chat_v1 import ChatV1Format
    from jev_gguf.formats.names import NamesFormat

    if not isinstance(format, ChatFormat):  # a format file named "chat" or "plain"
        return {LETTERS: format}
    return {NAMES: NamesFormat(format), LETTERS: format, LETTERS_V1: ChatV1Format(format)}


def _resolve_requested_format(header: Header, sidecar_files: SidecarFiles, requested_format: str) -> DetectedFormat:
    if requested_format in FORMATS:
        return DetectedFormat(requested_format)
    from jev_gguf.formats.templates import format_file

    file = format_file.load_format_file(Path(requested_format), sidecar_files)
    return DetectedFormat(Path(requested_format).name, file, reads_hidden_state=file.reads_hidden_state)


def _detect_default_format(header: Header, model_names: str, sidecar_files: SidecarFiles) -> DetectedFormat:
    name, architecture = header.path.name, header.architecture
    if config := families.load_decision_config(name, sidecar_files):
        return DetectedFormat(CONFIG_FILENAME, config, reads_hidden_state=config.reads_hidden_state)
    if header.get("decision.type") is not None:
        _reject_unknown_decision_type(header)
        return DetectedFormat(EMBEDDED_TEMPLATE)
    is_named_onejev = bool(families.ONEJEV_NAME_PATTERN.search(model_names))
    may_need_config = architecture in families.GEMMA4_ARCHITECTURES or (
        architecture in families.QWEN35_ARCHITECTURES and not is_named_onejev
    )
    if sidecar_files.ambiguous_paths and may_need_config:
        raise ModelError(
            f"{sidecar_files.ambiguous_paths[0]} is in a directory with several models, so it may not apply to {name}; "
            "move each model to a separate directory, or pass --format"
        )
    families.reject_unsupported_prompt_format(name, model_names, architecture, sidecar_files)
    recorded_format = header.fields.get("jev.format")
    if recorded_format in ("chat", "plain"):
        return DetectedFormat(recorded_format)
    if recorded_format not in (None, "onejev"):
        raise ModelError(f"{name} records the format {recorded_format!r}, which is not known; {families.FORMAT_HINT}")
    # The `onejev` format is Qwen3.5's chat template with thinking disabled, so it may also work for a general model.
    if recorded_format or architecture in families.QWEN35_ARCHITECTURES:
        if is_named_onejev:
            return DetectedFormat("onejev")
        return DetectedFormat("onejev", format_check_reason="converted" if recorded_format else "untagged")
    chat_template = header.fields.get("tokenizer.chat_template", "")
    return DetectedFormat("plain" if "<end_of_utterance>" in chat_template else "chat")


def _reject_unknown_decision_type(header: Header) -> None:
    from jev_gguf.formats.templates.llama_types import DECISION_TYPES

    decision_type = header.get("decision.type")
    if decision_type not in DECISION_TYPES and not _has_classifier_head(header):
        raise ModelError(
            f"{header.path.name} is a {decision_type!r} decision model, and the supported types are "
            f"{', '.join(DECISION_TYPES)}; pass --format {EMBEDDED_TEMPLATE} to use its embedded template, "
            "or serve it with llama-server"
        )


def _has_classifier_head(header: Header) -> bool:
    return any(name.startswith(_CLASSIFIER_TENSOR_PREFIXES) for name in header.tensors)


def _reject_unused_classifier_head(header: Header, sidecar_files: SidecarFiles, detected: DetectedFormat) -> None:
    """Reject a model whose classifier head `detected` would ignore, even with --format: its answers depend on it."""
    name, decision_type = header.path.name, header.get("decision.type")
    is_kev_format = decision_type == "kev" and detected == DetectedFormat(EMBEDDED_TEMPLATE)
    if is_kev_format and not _has_classifier_head(header):
        raise ModelError(f"{name} is a 'kev' decision model that lacks its head; convert it again")
    if _has_classifier_head(header) and not is_kev_format:
        hint = "omit --format" if decision_type == "kev" else "serve it with llama-server"
        model_description = f"a {decision_type!r} decision model" if decision_type else "a model"
        raise ModelError(f"{name} is {model_description} with a custom head, which would be ignored; {hint}")
    # If `decision.type` is set, llama.cpp's converter has already replaced the LM head with the sidecar file's head.
    supports_sidecar_head = detected.file is not None and detected.file.supports_sidecar_head
    if CLASSIFIER_FILENAME in sidecar_files.list_names() and decision_type is None and not supports_sidecar_head:
        raise ModelError(
            f"{name} has a head in {CLASSIFIER_FILENAME}; pass --format a flide-template-v1 file that references it"
        )
