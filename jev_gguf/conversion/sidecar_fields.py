"""Validates a checkpoint's sidecar files (prompt format config, classifier head) and embeds them as GGUF metadata."""

from pathlib import Path

from jev_gguf.conversion.checkpoint import Checkpoint, get_checkpoint_name
from jev_gguf.conversion.layout import Fields
from jev_gguf.errors import ModelError
from jev_gguf.formats.detection import families
from jev_gguf.formats.sidecar_files import CONFIG_FILENAME, SidecarFiles
from jev_gguf.formats.templates.decision_config import is_supported_config, list_referenced_files

# Maps a prefix of config.json's `model_type` to `general.architecture`.
_GGUF_ARCHITECTURES = {"qwen3_5": families.QWEN35_ARCHITECTURES[0], "gemma4": families.GEMMA4_ARCHITECTURES[0]}


def check_prompt_format_support(checkpoint: Checkpoint, model_name: str | None) -> None:
    """Raise ModelError if the checkpoint's sidecar files or name imply an unsupported prompt format."""
    sidecar_files = SidecarFiles(checkpoint.directory)
    model_name = model_name or get_checkpoint_name(checkpoint.directory)
    if CONFIG_FILENAME in sidecar_files.list_names() and is_supported_config(sidecar_files.read_json(CONFIG_FILENAME)):
        return
    model_type = str(checkpoint.config.get("model_type"))
    architecture = next((name for prefix, name in _GGUF_ARCHITECTURES.items() if model_type.startswith(prefix)), "")
    try:
        families.reject_unsupported_prompt_format(model_name, model_name, architecture, sidecar_files)
    except ModelError as error:
        raise ModelError(f"{error}; `pull` and `convert` take --format too") from None


def build_sidecar_fields(directory: Path) -> Fields:
    """Return a `jev.file.*` field with the base64 content of each sidecar file in `directory`."""
    sidecar_files = SidecarFiles(directory)
    names = set(sidecar_files.list_names())
    # Parse now: an invalid config embedded in the GGUF would only fail when the model is served.
    if families.load_decision_config(str(directory), sidecar_files):
        names |= list_referenced_files(sidecar_files.read_json(CONFIG_FILENAME))
    return {**sidecar_files.as_fields(sorted(names))}
