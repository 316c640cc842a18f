"""A manifest is a JSON file that maps a model name to its cached files. It is written after they are complete."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from jev_gguf.common.files import write_text_atomically
from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import list_shard_names, read_header
from jev_gguf.models import cache, filenames
from jev_gguf.models.names import is_safe_relative_path

FALLBACK_SOURCE = "(default)"  # `source` of the manifest that substitutes the fallback model for the default model
_DEFAULT_CONVERTER_VERSION = "0.1.0"  # assumed for a conversion whose manifest has no `converter_version`


@dataclass(frozen=True)
class ModelFiles:
    name: str  # the served model name
    model: Path
    mmproj: Path | None = None
    calibration: Path | None = None  # a separate calibration.json; jev-gguf's conversions embed theirs in the GGUF file
    is_provisional: bool = False  # from the Hugging Face cache during a hub outage, so some files may be missing


@dataclass(frozen=True)
class ManifestKey:
    """The model that the user requested. Field names are stored in the manifest and hashed into its file name."""

    source: str
    quant: str | None = None
    revision: str | None = None
    modelscope: bool = False
    projector: bool = True  # False if the model was resolved with `with_projector=False` and has no projector

    @property
    def display_name(self) -> str:
        """The model name and its flags, as on the command line."""
        revision = f" --revision {self.revision}" if self.revision else ""
        return self.source + revision + (" --modelscope" if self.modelscope else "")


@dataclass(frozen=True)
class Manifest:
    path: Path
    key: ManifestKey
    files: ModelFiles
    converter_version: str | None  # None for a downloaded GGUF file, or a conversion that must be rechecked before use

    @property
    def quant(self) -> str:
        return filenames.parse_quant(self.files.model.name) or self.key.quant or "-"

    @property
    def is_complete(self) -> bool:
        """Whether the GGUF headers are readable and the calibration file exists. If not, the model is fetched again."""
        try:
            for path in filter(None, (self.files.model, self.files.mmproj)):
                read_header(path)
            return self.files.calibration is None or self.files.calibration.is_file()
        except OSError, ModelError:
            return False


def save_manifest(key: ManifestKey, files: ModelFiles) -> None:
    if files.is_provisional:
        return
    converter_version = cache.CONVERTER_VERSION if is_conversion(files) else None
    previous = load_manifest(key)
    if not previous or previous.files != files:
        _write_manifest(key, files, converter_version)
    elif previous.converter_version != converter_version:
        with suppress(OSError, ModelError):  # the previous manifest is still valid, and the cache may be read-only
            _write_manifest(key, files, converter_version)


def clear_converter_version(manifest: Manifest) -> None:
    """Rewrite `manifest` without `converter_version`, so the resolver checks it for a missing sidecar or adapter."""
    _write_manifest(manifest.key, manifest.files, None)


def _write_manifest(key: ManifestKey, files: ModelFiles, converter_version: str | None) -> None:
    root = cache.ensure_subdirectory("names").parent
    # Relative, so that the cache can be moved or mounted elsewhere.
    paths = [path and path.relative_to(root).as_posix() for path in (files.model, files.mmproj, files.calibration)]
    content = {"key": asdict(key), "name": files.name, "paths": paths}
    if converter_version:
        content["converter_version"] = converter_version
    write_text_atomically(_get_manifest_path(key), json.dumps(content))


def is_conversion(files: ModelFiles) -> bool:
    return files.model.is_relative_to(cache.get_root() / "converted")


def load_manifest(key: ManifestKey) -> Manifest | None:
    """Return the manifest of `key`, or None if it is missing, incomplete or from another converter version."""
    manifest = _read_manifest(_get_manifest_path(key))
    if not manifest or not manifest.is_complete:
        return None
    converter_version = manifest.converter_version or _DEFAULT_CONVERTER_VERSION
    return None if is_conversion(manifest.files) and converter_version != cache.CONVERTER_VERSION else manifest


def load_files(key: ManifestKey) -> ModelFiles | None:
    manifest = load_manifest(key)
    return manifest.files if manifest else None


def list_cached_models() -> list[tuple[ManifestKey, ModelFiles]]:
    return [(manifest.key, manifest.files) for manifest in list_manifests() if manifest.is_complete]


def list_manifests() -> list[Manifest]:
    """Return every readable manifest, whether or not its files exist."""
    manifests = (_read_manifest(path) for path in sorted(cache.get_root().glob("names/*.json")))
    return [manifest for manifest in manifests if manifest]


def delete_unreferenced_files(previous: ModelFiles) -> None:
    """After an update, delete the downloaded GGUF files of `previous` that no manifest references."""
    referenced_paths = {path for _, files in list_cached_models() for path in (files.model, files.mmproj)}
    for path in (previous.model, previous.mmproj):
        if path and path not in referenced_paths and path.is_relative_to(cache.get_root() / "downloads"):
            for shard in list_shard_names(path.name):
                path.with_name(shard).unlink(missing_ok=True)


def _get_manifest_path(key: ManifestKey) -> Path:
    return cache.get_root() / "names" / f"{cache.make_slug(key.source)}-{cache.compute_digest(asdict(key))}.json"


def _read_manifest(path: Path) -> Manifest | None:
    """Parse the manifest at `path`. Return None if it is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads(path.read_bytes())
        root = path.parent.parent
        model_name, *optional_names = content["paths"]
        mmproj, calibration = (root / name if name else None for name in optional_names)
        if all(is_safe_relative_path(name) for name in content["paths"] if name):
            files = ModelFiles(content["name"], root / model_name, mmproj, calibration)
            return Manifest(path, ManifestKey(**content["key"]), files, content.get("converter_version"))
    return None
