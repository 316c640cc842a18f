"""Locate a model's sidecar files, such as decision_config.json, and collect the names that identify its family."""

import glob
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from jev_gguf.formats import sidecar_files
from jev_gguf.formats.sidecar_files import SidecarFiles
from jev_gguf.gguf_header import Header
from jev_gguf.models import cache, filenames

if TYPE_CHECKING:
    from jev_gguf.models.hubs.download import Repository

# In a download directory: sidecar files copied from the GGUF files' source checkpoint.
_CHECKPOINT_SUBDIRECTORY = ".checkpoint"


def collect_model_names(header: Header) -> str:
    """Return the model's names, one per line: from its file name, its repository or directory, and its GGUF metadata.

    A repository name is always included, and a directory name only if the file name is generic, such as model.gguf.
    """
    model_name = filenames.parse_model_name(header.path.name)
    if download_directory := _find_download_directory(header.path):
        repo_or_directory_name = download_directory.name.partition("--")[2].partition("@")[0]
    else:
        repo_or_directory_name = (
            _find_model_root(header.path).name if model_name.lower() in ("", "model", "ggml-model") else ""
        )
    metadata_names = (str(header.fields.get(key, "")) for key in ("general.name", "general.basename"))
    return "\n".join([model_name, repo_or_directory_name, *metadata_names])


def find_sidecar_files(header: Header) -> SidecarFiles:
    """Return the model's sidecar files.

    If a local directory has several different models, its sidecar files apply to none of them, but a --format file can
    reference them. A repository's sidecar files apply to all of its models; otherwise, downloading a second model
    would change the first model's prompt format.
    """
    root_directory = _find_model_root(header.path)
    candidates = header.path.parent, root_directory, root_directory / _CHECKPOINT_SUBDIRECTORY
    directory = next((candidate for candidate in candidates if SidecarFiles(candidate).list_names()), root_directory)
    sidecar_names = SidecarFiles(directory).list_names()
    if sidecar_names and not _find_download_directory(header.path):
        sibling_models = filenames.filter_models(path.name for path in directory.iterdir())
        if not all(filenames.has_same_model_name(sibling, header.path.name) for sibling in sibling_models):
            return SidecarFiles(None, header.fields, [directory], [directory / name for name in sidecar_names])
    return SidecarFiles(directory, header.fields)


def list_files_to_fetch(repository: Repository, model: str) -> list[str]:
    """Return the sidecar files to download for `model`, a GGUF file in `repository`."""
    directory, names = _find_sidecars_in_listing(repository.files, PurePosixPath(model).parent)
    if sidecar_files.CONFIG_FILENAME in names:
        from jev_gguf.formats.templates.decision_config import is_supported_config, list_referenced_files

        with repository.preview([str(directory / sidecar_files.CONFIG_FILENAME)]) as preview_directory:
            content = SidecarFiles(preview_directory).read_json(sidecar_files.CONFIG_FILENAME)
        if is_supported_config(content):
            names |= set(filter(sidecar_files.is_safe_filename, list_referenced_files(content)))
    return sorted({str(directory / name) for name in names} & repository.files.keys())


def copy_from_checkpoint(checkpoint: Repository, gguf_repository: Repository) -> None:
    """Copy decision_config.json and the files that it references from `checkpoint`, if its format is supported."""
    from jev_gguf.formats.templates.decision_config import is_supported_config

    names = list_files_to_fetch(checkpoint, "")
    if sidecar_files.CONFIG_FILENAME in names:
        with checkpoint.preview(names) as preview_directory:
            if is_supported_config(SidecarFiles(preview_directory).read_json(sidecar_files.CONFIG_FILENAME)):
                # Copy the config last, so that it never exists without the files that it references.
                for name in sorted(names, key=lambda name: name == sidecar_files.CONFIG_FILENAME):
                    gguf_repository.add_copy(preview_directory / name, f"{_CHECKPOINT_SUBDIRECTORY}/{name}")


def is_missing_sidecar_files(header: Header, repo: str) -> bool:
    """Whether the cached model `header` lacks a sidecar file that the cached file listing of `repo` contains."""
    if download_directory := _find_download_directory(header.path):
        subdirectory = PurePosixPath(header.path.parent.relative_to(download_directory).as_posix())
        directory, names = _find_sidecars_in_listing(_load_listing_names(download_directory), subdirectory)
        return not all((download_directory / directory / name).is_file() for name in names)
    if SidecarFiles(header.path.parent, header.fields).list_names():
        return False
    checkpoints = cache.get_root().glob(f"downloads/*/{glob.escape(repo.replace('/', '--'))}@*")
    return any(
        name in sidecar_files.SIDECAR_FILENAMES
        for checkpoint in checkpoints
        for name in _load_listing_names(checkpoint)
    )


def _find_sidecars_in_listing(
    file_names: Collection[str], subdirectory: PurePosixPath
) -> tuple[PurePosixPath, set[str]]:
    """Return the directory and names of a listing's sidecar files: those in `subdirectory`, or else at the root."""
    for directory in (subdirectory, PurePosixPath()):
        if names := {name for name in sidecar_files.SIDECAR_FILENAMES if str(directory / name) in file_names}:
            break
    return directory, names


def _load_listing_names(download_directory: Path) -> Collection[str]:
    with suppress(OSError, ValueError, KeyError):
        return list(json.loads((download_directory / cache.LISTING_FILE).read_bytes())["files"])
    return ()


def _find_download_directory(model: Path) -> Path | None:
    """Return the download directory that contains `model`, or None for a file that was not downloaded."""
    downloads = cache.get_configured_path() / "downloads"
    return next((directory for directory in model.parents if directory.parent.parent == downloads), None)


def _find_model_root(model: Path) -> Path:
    """Return the download directory of `model`, or else its directory, or the parent of one named after a quant.

    Repositories put large quants in subdirectories such as Q8_0/, and the sidecar files one level above.
    """
    directory = model.parent
    is_quant_directory = directory.name and filenames.parse_quant(directory.name) == directory.name.upper()
    return _find_download_directory(model) or (directory.parent if is_quant_directory else directory)
