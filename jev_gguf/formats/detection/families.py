"""Infers a model's prompt format from its name and sidecar files, when its GGUF metadata does not specify one."""

import re
from typing import TYPE_CHECKING

from jev_gguf.errors import ModelError
from jev_gguf.formats.sidecar_files import CONFIG_FILENAME, SidecarFiles

if TYPE_CHECKING:
    from jev_gguf.formats.templates.decision_config import DecisionConfig

QWEN35_ARCHITECTURES, GEMMA4_ARCHITECTURES = ("qwen35", "qwen35moe"), ("gemma4",)  # values of `general.architecture`
FORMAT_HINT = (
    "pass --format a file with its prompt (see docs/formats.md), or --format chat to prompt it as a general model"
)
ONEJEV_NAME_PATTERN = re.compile(r"onejev|omnijev", re.IGNORECASE)
# Decision models based on Qwen3.5 or Gemma 4, each trained on its own prompt format. Another format only lowers their
# accuracy, which the readout check cannot detect. A name that is a common word matches only with a size suffix.
_UNSUPPORTED_FAMILIES = re.compile(
    r"(?<![a-z])(jevk5|jebadiah|winnow|ajev|open-?jev|quyet|jiwo|senova|torchcast|h2o-lightning|bespoke-nimble"
    r"|darwin-\w+-ztc|lumma-fev|linne-fern|mogan-decision|intern-decision|(?:cerno|decider|sieve)(?=-[\d.]+b))",
    re.IGNORECASE,
)


def load_decision_config(name: str, sidecar_files: SidecarFiles) -> DecisionConfig | None:
    """Load the model's decision_config.json. Return None if it is missing or has an unsupported `format_id`."""
    if CONFIG_FILENAME not in sidecar_files.list_names():
        return None
    from jev_gguf.formats.templates.decision_config import DecisionConfig, is_supported_config

    content = sidecar_files.read_json(CONFIG_FILENAME)
    if not is_supported_config(content):
        return None
    return DecisionConfig.parse(content, f"the {CONFIG_FILENAME} of {name}", sidecar_files)


def reject_unsupported_prompt_format(
    name: str, model_names: str, architecture: str, sidecar_files: SidecarFiles
) -> None:
    """Raise ModelError if a model's sidecar files or names imply an unsupported prompt format.

    Call it only for a model without a supported decision_config.json. `name` appears in the error message, and
    `model_names` holds the file, repository and metadata names to match.
    """
    sidecar_names = sidecar_files.list_names()
    if CONFIG_FILENAME in sidecar_names:
        content = sidecar_files.read_json(CONFIG_FILENAME)
        format_id = content.get("format_id") or content.get("format") if isinstance(content, dict) else None
        format_text = f"the format {format_id!r}" if format_id else "no format_id"
        raise ModelError(
            f"{name} has a {CONFIG_FILENAME} with {format_text}, and only flide-template-v1 is supported; {FORMAT_HINT}"
        )
    if sidecar_names:
        raise ModelError(
            f"{name} has {sidecar_names[0]}, which defines an unsupported prompt format or classifier head; "
            f"{FORMAT_HINT}"
        )
    family = _UNSUPPORTED_FAMILIES.search(model_names.replace("_", "-").replace(" ", "-"))
    if family and architecture in (*QWEN35_ARCHITECTURES, *GEMMA4_ARCHITECTURES):
        raise ModelError(f"{name} is named as a {family[0]} model, which has a custom prompt; {FORMAT_HINT}")
    if architecture in GEMMA4_ARCHITECTURES and ONEJEV_NAME_PATTERN.search(model_names):
        raise ModelError(
            f"{name} is OneJev on Gemma 4, whose prompt format is in its checkpoint's {CONFIG_FILENAME}; "
            "copy that file to the model's directory"
        )
