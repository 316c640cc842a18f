"""Remove model names from the cache, with the files that jev-gguf wrote for them and that no other name references."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import list_shard_names
from jev_gguf.models import cache, catalog, filenames, local, manifests, names
from jev_gguf.models.hubs import download, snapshots
from jev_gguf.models.manifests import Manifest, ManifestKey
from jev_gguf.settings import Settings


@dataclass(frozen=True)
class RemovalResult:
    names: list[str]  # the removed model names, as `jev-gguf models` lists them
    freed_bytes: int
    shared_with: list[str]  # other names that reference some of the same files, which are retained
    remaining_hf_bytes: int  # size of the removed models' files left unreferenced in the Hugging Face cache
    remaining_hf_repositories: list[str]


def remove_models(
    models: Sequence[str], settings: Settings, *, hf_cache: bool = False, dry_run: bool = False
) -> RemovalResult:
    """Remove `models` from the cache. With no quant in the name or in `settings`, every quant is removed.

    `hf_cache=True` also deletes their files in the Hugging Face cache.
    """
    requested_keys = [_parse_key(model, settings) for model in models]
    sources = [source for key in requested_keys for source in (key.source, *_list_repositories(key))]
    with cache.acquire_removal_lock(sources):
        removed, retained = _partition_manifests(requested_keys)
        keys_without_manifest = [
            key for key in requested_keys if not any(_matches_key(manifest, key) for manifest in removed)
        ]
        for key in keys_without_manifest:
            if not _list_files_to_delete([key], [], retained):
                name = f"{key.display_name} ({key.quant})" if key.quant else key.display_name
                raise ModelError(f"{name} is not in the cache; specify a name that `jev-gguf models` lists")
        files = _list_files_to_delete(requested_keys, removed, retained)
        unreferenced_paths = _find_unreferenced_snapshot_files(files, retained)
        deletion = snapshots.plan_deletion(unreferenced_paths) if hf_cache else None
        hf_freed_bytes = deletion.expected_freed_size if deletion else 0
        unreferenced_bytes = sum(path.stat().st_size for path in {link.resolve() for link in unreferenced_paths})
        removed_paths = {path for manifest in removed for path in _list_manifest_files(manifest)}
        overlapping_manifests = [manifest for manifest in retained if removed_paths & _list_manifest_files(manifest)]
        result = RemovalResult(
            names=[*_format_names(removed), *(key.display_name for key in keys_without_manifest)],
            freed_bytes=sum(map(_count_freed_bytes, files)) + hf_freed_bytes,
            shared_with=_format_names(overlapping_manifests),
            remaining_hf_bytes=unreferenced_bytes - hf_freed_bytes,
            remaining_hf_repositories=sorted(set(filter(None, map(snapshots.find_repository, unreferenced_paths)))),
        )
        if not dry_run:
            if deletion:
                deletion.execute()
            # Delete the hidden `.NAME.version` files and the manifests last, so an interrupted removal can be repeated.
            _delete_files(sorted(files, key=lambda path: path.name.startswith(".")))
            _delete_files(manifest.path for manifest in removed)
        return result


def _list_files_to_delete(
    requested_keys: list[ManifestKey], removed: list[Manifest], retained: list[Manifest]
) -> set[Path]:
    files = {path for manifest in removed for path in _list_manifest_files(manifest)}
    directories = {directory for manifest in removed for directory in _list_download_directories(manifest)}
    # An incomplete download or conversion has no manifest, nor does a checkpoint that `jev-gguf convert` fetched.
    all_quant_keys = [key for key in requested_keys if not key.quant]
    directories.update(directory for key in all_quant_keys for directory in _list_download_directories_for_key(key))
    directories = _exclude_paths(
        directories, (directory for manifest in retained for directory in _list_download_directories(manifest))
    )
    files.update(path for directory in directories for path in download.list_managed_files(directory))
    for checkpoint in (*directories, *(Path(key.source) for key in all_quant_keys)):
        files.update(local.list_partial_conversion_files(checkpoint))
    files = _exclude_paths(files, (path for manifest in retained for path in _list_manifest_files(manifest)))
    return {path for path in (*files, *map(download.get_version_file, files)) if path.is_symlink() or path.is_file()}


def _exclude_paths(paths: set[Path], excluded: Iterable[Path]) -> set[Path]:
    """Return `paths` minus `excluded`, compared by inode, since the file system may be case-insensitive."""

    def get_file_id(path: Path) -> object:
        try:
            file_stat = path.lstat()
        except OSError:
            return path
        return file_stat.st_dev, file_stat.st_ino

    excluded_ids = set(map(get_file_id, excluded))
    return {path for path in paths if get_file_id(path) not in excluded_ids}


def _parse_key(model: str, settings: Settings) -> ManifestKey:
    try:
        name = names.parse_name(model)
    except ModelError:
        if not Path(model).is_absolute():
            raise
        name = names.LocalName(Path(model))  # a conversion can outlive its checkpoint directory
    if isinstance(name, catalog.Variant):
        return ManifestKey(name.name, settings.quant, settings.revision, settings.modelscope)
    if isinstance(name, names.LocalName):
        if name.path.is_file():
            raise ModelError(f"{model} is a file, not a cached model name; specify one that `jev-gguf models` lists")
        return ManifestKey(str(name.path.resolve()), name.tag or settings.quant)
    if name.tag and not name.is_file_selector:
        return ManifestKey(f"{name.repo}:{name.tag}", settings.quant, settings.revision, settings.modelscope)
    return ManifestKey(name.repo, name.tag or settings.quant, settings.revision, settings.modelscope)


def _partition_manifests(requested_keys: list[ManifestKey]) -> tuple[list[Manifest], list[Manifest]]:
    """Return the manifests to remove and to retain. A FALLBACK_SOURCE manifest is removed if its model is."""
    all_manifests = manifests.list_manifests()
    removed = [manifest for manifest in all_manifests if any(_matches_key(manifest, key) for key in requested_keys)]
    models = {manifest.files.model for manifest in removed}
    removed += [
        manifest
        for manifest in all_manifests
        if manifest.key.source == manifests.FALLBACK_SOURCE and manifest.files.model in models
    ]
    return removed, [manifest for manifest in all_manifests if manifest not in removed]


def _matches_key(manifest: Manifest, requested_key: ManifestKey) -> bool:
    key = manifest.key
    if (key.revision, key.modelscope) != (requested_key.revision, requested_key.modelscope):
        return False
    # Hub names are case-insensitive, but local paths may not be.
    is_directory = Path(key.source).is_absolute()
    if key.source != requested_key.source and (is_directory or key.source.lower() != requested_key.source.lower()):
        return False
    quants = (key.quant, filenames.parse_quant(manifest.files.model.name), manifest.files.model.name.upper())
    return not requested_key.quant or requested_key.quant.upper() in quants


def _list_repositories(key: ManifestKey) -> list[str]:
    """Return the repositories that `key` may be fetched from."""
    if Path(key.source).is_absolute() or key.source == manifests.FALLBACK_SOURCE:
        return []
    variant = next((variant for variant in catalog.ALL_VARIANTS if variant.name == key.source), None)
    return [variant.gguf_repo, variant.checkpoint_repo] if variant else [key.source.partition(":")[0]]


def _list_download_directories_for_key(key: ManifestKey) -> set[Path]:
    hub_repos = (catalog.get_hub_repo(repo, key.modelscope) for repo in _list_repositories(key))
    return {download.get_download_directory(repo, key.revision, key.modelscope) for repo in hub_repos}


def _list_download_directories(manifest: Manifest) -> set[Path]:
    """Return the download directories that contain the files of `manifest`, or their source checkpoint."""
    downloads = cache.get_root() / "downloads"
    paths = [
        path for path in (*_list_manifest_files(manifest), Path(manifest.key.source)) if path.is_relative_to(downloads)
    ]
    directories = {downloads.joinpath(*path.relative_to(downloads).parts[:2]) for path in paths}
    if manifest.files.model.is_relative_to(downloads):
        return directories
    return directories | _list_download_directories_for_key(manifest.key)


def _list_manifest_files(manifest: Manifest) -> set[Path]:
    """Return the model and projector shards, and the calibration file if it was downloaded, not added by the user."""
    model, mmproj, calibration = manifest.files.model, manifest.files.mmproj, manifest.files.calibration
    files = {path.with_name(shard) for path in (model, mmproj) if path for shard in list_shard_names(path.name)}
    return files | {calibration} if calibration and download.get_version_file(calibration).exists() else files


def _find_unreferenced_snapshot_files(files: set[Path], retained: list[Manifest]) -> set[Path]:
    """Return the Hugging Face snapshot files that only `files` link to and that no retained conversion came from."""

    def resolve_symlinks(paths: Iterable[Path]) -> set[Path]:
        targets = [path.readlink() for path in paths if path.is_symlink() and path.exists()]
        return {target.parent.resolve() / target.name for target in targets}

    referenced_targets = resolve_symlinks(set(cache.get_root().glob("downloads/**/*")) - files)
    sources = {Path(manifest.key.source) for manifest in retained}
    unused = (path for path in resolve_symlinks(files) - referenced_targets if sources.isdisjoint(path.parents))
    return set(filter(snapshots.find_repository, unused))


def _count_freed_bytes(path: Path) -> int:
    """Return the bytes that deleting `path` frees: 0 for a symlink, or for one of several hard links."""
    file_stat = path.lstat()
    return 0 if path.is_symlink() or file_stat.st_nlink > 1 else file_stat.st_size


def _format_names(candidates: Iterable[Manifest]) -> list[str]:
    visible = (manifest for manifest in candidates if manifest.key.source != manifests.FALLBACK_SOURCE)
    return sorted({f"{manifest.key.display_name} ({manifest.quant})" for manifest in visible})


def _delete_files(paths: Iterable[Path]) -> None:
    """Delete `paths`, and the directories that become empty, except the cache root and its direct subdirectories."""
    root = cache.get_root()
    for path in paths:
        path.unlink(missing_ok=True)
        with suppress(OSError):  # raised at the first non-empty directory
            for directory in path.relative_to(root).parents[:-2]:
                (root / directory).rmdir()
