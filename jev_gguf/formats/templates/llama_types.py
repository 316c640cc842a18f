"""Builds the prompt format for a GGUF's `decision.type`, as llama-server's server-decision.cpp does."""

import string
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jev_gguf.errors import ModelError
from jev_gguf.formats.base import DEFAULT_INSTRUCTIONS, LETTER_CODES
from jev_gguf.formats.labels import find_labels
from jev_gguf.formats.templates.format import FormatDefinition, TemplateFormat
from jev_gguf.formats.templates.label_sets import LabelScheme, LabelSets
from jev_gguf.formats.templates.llama_preprocessors import (
    H2oPreprocessor,
    KevPreprocessor,
    NullableStatePreprocessor,
    SortedKeysPreprocessor,
)
from jev_gguf.formats.templates.llama_readouts import D1LabelScheme, KevFormat, KevLabelScheme, LevFormat
from jev_gguf.formats.templates.systemone import Preprocessor, SystemOneTemplate, get_systemone_template
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.gguf_header import Header
from jev_gguf.schema import limits
from jev_gguf.schema.calibration import Calibration, validate_temperatures
from jev_gguf.settings import EMBEDDED_TEMPLATE


def _build_labels(texts: Sequence[str], tokenizer: Tokenizer) -> LabelScheme:
    labels = find_labels(tokenizer, texts, require_all=texts is not LETTER_CODES)
    return LabelSets.from_single_set(labels.texts, labels.tokens)


def _build_letter_labels(header: Header, tokenizer: Tokenizer) -> LabelScheme:
    return _build_labels(LETTER_CODES, tokenizer)


def _build_mixed_case_labels(header: Header, tokenizer: Tokenizer) -> LabelScheme:
    return _build_labels(string.ascii_uppercase + string.ascii_lowercase, tokenizer)


def _build_metadata_labels(header: Header, tokenizer: Tokenizer) -> LabelScheme:
    if not header.get("decision.labels"):
        raise ModelError(f"{header.path.name} lacks the labels that its decision type needs; convert it again")
    return _build_labels(header.get("decision.labels"), tokenizer)


def _build_metadata_or_letter_labels(header: Header, tokenizer: Tokenizer) -> LabelScheme:
    return _build_labels(header.get("decision.labels") or LETTER_CODES, tokenizer)


class DecisionType(NamedTuple):
    yes_first: bool  # whether a noul (yes/no question) lists its yes option first
    build_label_scheme: Callable[[Header, Tokenizer], LabelScheme] = _build_letter_labels
    build_preprocessor: Callable[[Tokenizer], Preprocessor] = lambda _: Preprocessor()
    format_class: type[TemplateFormat] = TemplateFormat
    # Each bucket of option counts has a temperature. Maps the bucket's name to its maximum option count.
    temperature_buckets: Mapping[str, int] = {"2": 2, "3_5": 5, "6_10": 10, "11": limits.MAX_OPTIONS}


DECISION_TYPES = {
    "granite-switch": DecisionType(yes_first=True),
    "h2o-lightning": DecisionType(
        yes_first=True, build_label_scheme=_build_metadata_labels, build_preprocessor=H2oPreprocessor
    ),
    "kev": DecisionType(
        yes_first=False,
        build_label_scheme=lambda _, tokenizer: KevLabelScheme(tokenizer),
        build_preprocessor=KevPreprocessor,
        format_class=KevFormat,
    ),
    "lev": DecisionType(
        yes_first=False,
        build_preprocessor=lambda _: SortedKeysPreprocessor(),
        format_class=LevFormat,
        temperature_buckets={"small": 8, "mid": 26, "large": limits.MAX_OPTIONS},
    ),
    "lfm2-d1": DecisionType(
        yes_first=True,
        build_label_scheme=lambda _, tokenizer: D1LabelScheme(tokenizer),
        build_preprocessor=lambda _: NullableStatePreprocessor(),
    ),
    "nimble": DecisionType(yes_first=False),
    "openjev": DecisionType(yes_first=True, build_label_scheme=_build_mixed_case_labels),
    "pplx-decider": DecisionType(yes_first=False),
}
_DEFAULT_DECISION_TYPE = DecisionType(yes_first=True, build_label_scheme=_build_metadata_or_letter_labels)


def build_format_from_metadata(header: Header, tokenizer: Tokenizer) -> TemplateFormat:
    """Build the format from GGUF metadata.

    A type that is not in `DECISION_TYPES` gets defaults, so the caller must require an explicit --format for it.
    """
    name = header.get("decision.type", EMBEDDED_TEMPLATE)
    decision_type = DECISION_TYPES.get(name, _DEFAULT_DECISION_TYPE)
    score_bias = _read_score_bias(header)
    media_temperature = header.get("decision.temperature.image")
    if media_temperature is not None:
        validate_temperatures({"noul": media_temperature}, header.path.name)
    definition = FormatDefinition(
        name=name,
        template=SystemOneTemplate(
            name,
            get_systemone_template(header),
            decision_type.build_preprocessor(tokenizer),
            bos="",
            yes_first=decision_type.yes_first,
        ),
        label_scheme=decision_type.build_label_scheme(header, tokenizer),
        yes_first=decision_type.yes_first,
        calibration=_read_calibration(header, decision_type.temperature_buckets),
        media_temperature=media_temperature,
        score_bias=score_bias,
        revision=f"score bias {score_bias}" if score_bias else None,
    )
    return decision_type.format_class(definition)


def _read_calibration(header: Header, buckets: Mapping[str, int]) -> Calibration:
    temperatures = {}
    for type in DEFAULT_INSTRUCTIONS:
        default_temperature = header.get(f"decision.temperature.{type}", 1.0)
        for option_count in range(1, limits.MAX_OPTIONS + 1):
            bucket = next(name for name, max_options in buckets.items() if option_count <= max_options)
            temperature = header.get(f"decision.temperature.{type}.{bucket}", default_temperature)
            temperatures[f"{type}:{option_count}"] = temperature
    return Calibration(validate_temperatures(temperatures, header.path.name))


def _read_score_bias(header: Header) -> dict[int, list[float]]:
    biases = {
        level_count: [header.get(f"decision.score_bias.{level_count}.{level}", 0.0) for level in range(level_count)]
        for level_count in range(2, limits.MAX_LEVELS + 1)
    }
    return {level_count: bias for level_count, bias in biases.items() if any(bias)}
