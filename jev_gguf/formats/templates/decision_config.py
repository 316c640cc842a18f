"""Parses a decision_config.json in the `flide-template-v1` format, the Flide server's declarative model definition."""

import hashlib
import json
import logging
import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import safetensors
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from jev_gguf.engine.prompt import Embeddings
from jev_gguf.errors import ModelError
from jev_gguf.formats.base import DEFAULT_INSTRUCTIONS
from jev_gguf.formats.sidecar_files import SidecarFiles
from jev_gguf.formats.templates.config_labels import LabelSpec, build_label_sets
from jev_gguf.formats.templates.config_template import ConfigTemplate, TemplateSpec
from jev_gguf.formats.templates.format import FormatDefinition
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.gguf_header import Header
from jev_gguf.schema import limits
from jev_gguf.schema.calibration import Calibration, validate_temperatures
from jev_gguf.schema.request import QuestionType

log = logging.getLogger(__name__)

FORMAT_ID = "flide-template-v1"
LM_HEAD = "output"  # the value of `head` that selects the model's LM head
_VERBATIM_KEYS = ("messages", "prompt", "match")  # under these keys, a leading @ is not a file reference


class LogLinearTemperature(BaseModel):
    """A temperature that depends on the number of options: log T = a + b ln n."""

    a: Annotated[float, Field(ge=-50, le=50)]
    b: Annotated[float, Field(ge=-50, le=50)] = 0.0


class DecisionConfigSpec(TemplateSpec, LabelSpec):
    format_id: str
    match: Any = None  # the repositories to which Flide applies this config; unused here
    head: str = LM_HEAD  # or the name of a safetensors file with a classifier head
    head_key: str = "weight"  # the tensor name in that file
    softcap: bool = True
    # The dict's values are `Any` because a referenced temperatures file may have extra keys with fitting metadata.
    temperature: FiniteFloat | dict[str, Any] = 1.0
    types: list[QuestionType] = Field(["noul", "choice", "score"], min_length=1)
    max_options: PositiveInt = limits.MAX_OPTIONS
    max_prompt_tokens: PositiveInt = 32768


@dataclass(frozen=True)
class DecisionConfig:
    spec: DecisionConfigSpec
    calibration: Calibration
    head_rows: Embeddings | None  # the classifier head's weights, with one row per label token

    supports_sidecar_head = True

    @classmethod
    def parse(cls, content: dict[str, Any], origin: str, sidecar_files: SidecarFiles) -> DecisionConfig:
        if not is_supported_config(content):
            raise ModelError(f"{origin} has format_id={content.get('format_id')!r}, and only {FORMAT_ID} is supported")
        if unknown_keys := sorted(content.keys() - DecisionConfigSpec.model_fields.keys()):
            log.warning("%s: ignoring keys that %s does not define: %s", origin, FORMAT_ID, ", ".join(unknown_keys))
        known_content = {key: value for key, value in content.items() if key in DecisionConfigSpec.model_fields}
        try:
            resolved = {
                key: value if key in _VERBATIM_KEYS else _resolve_file_references(value, sidecar_files)
                for key, value in known_content.items()
            }
            json.dumps(resolved, ensure_ascii=False, default=str).encode()  # lone surrogates are reserved for markers
            spec = DecisionConfigSpec.model_validate(resolved)
            calibration = Calibration(validate_temperatures(_expand_temperatures(spec.temperature), origin))
        except (UnicodeError, RecursionError, OverflowError) as error:
            raise ModelError(f"{origin} has a value that cannot be read ({error}); download it again") from None
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "its top level"
            raise ModelError(f"{origin} is not valid {FORMAT_ID} at {location}: {first_error['msg']}") from None
        head_rows = None if spec.head == LM_HEAD else _load_head_rows(spec, sidecar_files)
        return cls(spec, calibration, head_rows)

    @property
    def reads_hidden_state(self) -> bool:
        """Whether label logits are computed from the hidden state, instead of by llama.cpp."""
        return self.head_rows is not None or not self.spec.softcap

    def build_definition(self, name: str, header: Header, tokenizer: Tokenizer) -> FormatDefinition:
        spec = self.spec
        template = ConfigTemplate(name, spec, header.fields.get("tokenizer.chat_template"), tokenizer)
        label_scheme = build_label_sets(spec, tokenizer, template.render_sample_suffix)
        expected_shape = (len(label_scheme.output_labels.tokens), header.get("embedding_length"))
        if self.head_rows is not None and self.head_rows.shape != expected_shape:
            raise ModelError(
                f"the classifier head in {spec.head} has the shape {self.head_rows.shape}, but the labels of {name} "
                f"and the hidden size of {header.path.name} need {expected_shape}; "
                "use the files that came with these weights"
            )
        head_bytes = b"" if self.head_rows is None else self.head_rows.tobytes()
        spec_json = spec.model_dump_json(exclude={"match", "temperature"}, exclude_defaults=True)
        return FormatDefinition(
            name=name,
            template=template,
            label_scheme=label_scheme,
            yes_first=spec.noul[0] == "true",
            calibration=self.calibration,
            types=spec.types,
            max_options=min(spec.max_options, limits.MAX_OPTIONS),
            max_tokens=spec.max_prompt_tokens,
            head_rows=self.head_rows,
            softcap=spec.softcap,
            revision=hashlib.sha256(spec_json.encode() + head_bytes).hexdigest(),
        )


def is_supported_config(content: object) -> bool:
    return isinstance(content, dict) and content.get("format_id") == FORMAT_ID


def list_referenced_files(content: dict[str, Any]) -> set[str]:
    """Return the names of the sidecar files that the config `content` references."""
    values = [
        value for key, value in content.items() if key in DecisionConfigSpec.model_fields and key not in _VERBATIM_KEYS
    ]
    names = {text[1:].partition("#")[0] for text in _collect_strings(values) if text.startswith("@")}
    head = content.get("head", LM_HEAD)
    return names if head == LM_HEAD else names | {str(head)}


def _collect_strings(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _collect_strings(item)]
    return [value] if isinstance(value, str) else []


def _resolve_file_references(value: Any, sidecar_files: SidecarFiles) -> Any:
    """Return `value` with each "@FILE#a.b" replaced by the value at key path a.b in that JSON file."""
    if isinstance(value, dict):
        return {key: _resolve_file_references(item, sidecar_files) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_file_references(item, sidecar_files) for item in value]
    if not isinstance(value, str) or not value.startswith("@"):
        return value
    filename, _, key_path = value[1:].partition("#")
    node = sidecar_files.read_json(filename)
    for key in key_path.split(".") if key_path else ():
        if not isinstance(node, dict) or key not in node:
            raise ModelError(
                f"the model's {filename} has no {key_path!r}, which its decision config references; check both files"
            )
        node = node[key]
    return node


def _expand_temperatures(temperature: float | dict[str, Any]) -> dict[str, Any]:
    """Convert the config's `temperature` to the keys that `Calibration.temperatures` uses."""
    by_type = temperature if isinstance(temperature, dict) else {"default": temperature}
    temperatures = {}
    for type in DEFAULT_INSTRUCTIONS:
        value = by_type.get(type, by_type.get("default", 1.0))
        if not isinstance(value, dict):
            temperatures[type] = value
            continue
        coefficients = LogLinearTemperature.model_validate(value)
        for option_count in range(1, limits.MAX_OPTIONS + 1):
            temperatures[f"{type}:{option_count}"] = math.exp(coefficients.a + coefficients.b * math.log(option_count))
    return temperatures


def _load_head_rows(spec: DecisionConfigSpec, sidecar_files: SidecarFiles) -> Embeddings:
    try:
        tensors = dict(safetensors.deserialize(sidecar_files.read(spec.head)))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"the classifier head in {spec.head} is not a valid safetensors file; download it again"
        ) from error
    if spec.head_key not in tensors:
        raise ModelError(f"{spec.head} has no tensor {spec.head_key!r}; set head_key to one of {sorted(tensors)}")
    tensor = tensors[spec.head_key]
    dtype = tensor["dtype"]
    if dtype == "BF16":  # the upper half of a float32
        values = np.left_shift(np.frombuffer(tensor["data"], "<u2"), 16, dtype=np.uint32).view(np.float32)
    elif dtype in ("F32", "F16"):
        values = np.frombuffer(tensor["data"], "<f4" if dtype == "F32" else "<f2").astype(np.float32)
    else:
        raise ModelError(f"the classifier head in {spec.head} is {dtype}; save it as F32, F16 or BF16")
    rows: Embeddings = values.reshape(tensor["shape"])
    return rows
