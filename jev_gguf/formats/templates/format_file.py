"""Loads the file passed as --format: a jev-gguf format file or a decision_config.json."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from jev_gguf.common.json_yaml import load_json_or_yaml
from jev_gguf.common.versioned_json import check_version
from jev_gguf.errors import JevError, ModelError, RequestError
from jev_gguf.formats.base import LETTER_CODES
from jev_gguf.formats.labels import find_labels
from jev_gguf.formats.sidecar_files import SidecarFiles
from jev_gguf.formats.templates.decision_config import DecisionConfig
from jev_gguf.formats.templates.format import FormatDefinition
from jev_gguf.formats.templates.label_sets import LabelSets
from jev_gguf.formats.templates.systemone import Preprocessor, SystemOneTemplate, get_systemone_template
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.gguf_header import Header
from jev_gguf.schema.calibration import Calibration, validate_temperatures
from jev_gguf.schema.validation import validate_model
from jev_gguf.settings import EMBEDDED_TEMPLATE, FORMATS

VERSION = 1


class FormatFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: int = VERSION
    template: str
    labels: list[str] | None = None  # default: A to Z, then the letter pairs that are single tokens
    label_prefix: str = ""
    yes_first: bool = True
    bos: bool | None = None  # default: the vocabulary's setting
    temperatures: dict[str, Any] = {}

    reads_hidden_state: ClassVar[bool] = False
    supports_sidecar_head: ClassVar[bool] = False

    def build_definition(self, name: str, header: Header, tokenizer: Tokenizer) -> FormatDefinition:
        labels = find_labels(
            tokenizer, self.labels or LETTER_CODES, prefix=self.label_prefix, require_all=bool(self.labels)
        )
        vocabulary = tokenizer.vocabulary
        adds_bos = vocabulary.adds_bos if self.bos is None else self.bos
        source = get_systemone_template(header) if self.template == EMBEDDED_TEMPLATE else self.template
        bos = vocabulary.bos if adds_bos else ""
        return FormatDefinition(
            name=name,
            template=SystemOneTemplate(name, source, Preprocessor(), bos=bos, yes_first=self.yes_first),
            label_scheme=LabelSets.from_single_set(labels.texts, labels.tokens),
            yes_first=self.yes_first,
            calibration=Calibration(validate_temperatures(self.temperatures, name)),
        )


def load_format_file(path: Path, sidecar_files: SidecarFiles) -> FormatFile | DecisionConfig:
    """Load `path`. Files that a decision_config.json references are resolved in its directory or in `sidecar_files`."""
    try:
        content = load_json_or_yaml(path)
    except OSError as error:
        raise ModelError(
            f"--format takes {', '.join(FORMATS)} or a file; cannot read {path}: {error.strerror}"
        ) from error
    except JevError as error:
        raise ModelError(str(error)) from error
    try:
        if isinstance(content, dict) and "format_id" in content:
            return DecisionConfig.parse(content, str(path), sidecar_files.add_fallback_directory(path.parent))
        if isinstance(content, dict):
            check_version(path, content.get("version", VERSION), VERSION)
        return validate_model(FormatFile, content, "format")
    except RequestError as error:
        raise ModelError(f"{path}: {error}") from error
