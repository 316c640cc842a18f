"""Resolve a model name to files on disk. The hub clients and the converter are imported lazily."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import read_header
from jev_gguf.models import local, names
from jev_gguf.models.manifests import ModelFiles
from jev_gguf.models.resolver import Resolver
from jev_gguf.settings import Settings

__all__ = ["ModelFiles", "export_model", "fetch_checkpoint", "resolve_model"]


def resolve_model(model: str | Path | None, settings: Settings, *, refresh: bool = False) -> ModelFiles:
    """Find, download or convert `model`. Unless `refresh` is set, a cached model needs no network request."""
    mmproj = None
    if settings.mmproj is not None and str(settings.mmproj).lower() != "none":
        mmproj = read_header(Path(settings.mmproj).expanduser().absolute()).path
    with ExitStack() as exit_stack:
        resolver = _create_resolver(exit_stack, settings, refresh=refresh)
        files = resolver.resolve_default() if model is None else resolver.resolve_files(names.parse_name(model))
    if settings.mmproj is not None:
        files = replace(files, mmproj=mmproj)
    header = local.read_model_header(files.model)  # a cached manifest may predate this validation
    error_message = local.describe_projector_mismatch(header, read_header(files.mmproj)) if files.mmproj else None
    if error_message:
        raise ModelError(error_message)
    return replace(files, name=settings.name or files.name)


def fetch_checkpoint(source: str, settings: Settings) -> Path:
    """Return the local checkpoint directory for `source`, downloading the checkpoint if necessary.

    `source` is a directory, a model package (see `packages`), a hub repository or a catalog name.
    """
    with ExitStack() as exit_stack:
        resolver = replace(_create_resolver(exit_stack, settings), has_format_override=True)
        directory, _ = resolver.resolve_checkpoint(names.parse_name(source))
        return directory


def export_model(source: str, output_directory: Path, settings: Settings) -> tuple[Path, Path | None]:
    """Convert the checkpoint `source` into `output_directory`. Return the paths of the model and its projector."""
    with ExitStack() as exit_stack:
        return _create_resolver(exit_stack, settings).export(names.parse_name(source), output_directory)


def _create_resolver(exit_stack: ExitStack, settings: Settings, *, refresh: bool = False) -> Resolver:
    with_projector, has_format_override = settings.mmproj is None, settings.format is not None
    return Resolver(
        exit_stack, settings.quant, settings.revision, settings.modelscope, with_projector, has_format_override, refresh
    )
