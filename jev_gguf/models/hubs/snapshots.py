"""Look up files in the Hugging Face cache, regardless of which program downloaded them.

A repository's directory contains refs/BRANCH, which stores a commit hash, and snapshots/COMMIT/FILE. Each FILE is a
symlink to blobs/HASH, or a regular file if the cache was copied or symlinks are forbidden.

`huggingface_hub.scan_cache_dir` is unsuitable for listing: it omits an entire repository if one ref has no snapshot,
which happens whenever a program requests a file that a new commit lacks.
"""

import functools
import glob
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from jev_gguf.common.files import compute_sha256
from jev_gguf.models import filenames
from jev_gguf.models.hubs.listing import Listing, RemoteFile


def find_cached_file(repo: str, commit: str, name: str) -> Path | None:
    cached_path = huggingface_hub.try_to_load_from_cache(repo, name, revision=commit)
    return Path(cached_path) if isinstance(cached_path, str) else None


def find_repository(path: Path) -> str | None:
    """Return the repository whose snapshot contains `path`, or None if `path` is outside the cache."""
    cache_directory = Path(huggingface_hub.constants.HF_HUB_CACHE).resolve()
    directory = next((parent for parent in path.parents if parent.parent == cache_directory), None)
    return directory.name.removeprefix("models--").replace("--", "/") if directory else None


def plan_deletion(paths: set[Path]) -> huggingface_hub.DeleteCacheStrategy | None:
    """Plan deletion of the snapshot files `paths`. Blobs shared with another snapshot or repository are retained."""
    if not paths:
        return None
    scan = huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE)
    files = (file for repo in scan.repos for revision in repo.revisions for file in revision.files)
    return scan.delete_files(*(file for file in files if file.file_path in paths))


class SnapshotCache:
    def __init__(self, cache_directory: Path) -> None:
        self._cache_directory = cache_directory
        self._compute_sha256 = functools.cache(compute_sha256)

    def find(self, repo: str, commit: str, name: str, file: RemoteFile) -> Path | None:
        """Return a cached file with the content of `file`, under any commit and any name."""
        if exact_path := find_cached_file(repo, commit, name):
            return exact_path if exact_path.stat().st_size == file.size else None
        for path in _list_visible_files(self._get_repo_directory(repo) / "snapshots"):
            if path.stat().st_size == file.size and self._has_content(path, file):
                return path
        return None

    def _has_content(self, path: Path, file: RemoteFile) -> bool:
        if path.is_symlink():
            return path.readlink().name == file.version
        return file.sha256 is not None and self._compute_sha256(path) == file.sha256

    def delete_partial_blobs(self, repo: str, file: RemoteFile) -> None:
        """Delete partial blobs of `file` from killed downloads. huggingface_hub never resumes or deletes them."""
        for path in (self._get_repo_directory(repo) / "blobs").glob(f"{glob.escape(file.version)}.*incomplete"):
            with suppress(OSError):  # the cache may be shared with other users
                path.unlink()

    def build_listing(self, repo: str, revision: str, excluded_commits: set[str]) -> Listing | None:
        """Build an offline listing from the first snapshot that may be `revision` and contains weights.

        `excluded_commits` are known to belong to other revisions.
        """
        for snapshot in self._list_candidate_snapshots(self._get_repo_directory(repo), revision, excluded_commits):
            files = {
                path.relative_to(snapshot).as_posix(): _to_remote_file(path) for path in _list_visible_files(snapshot)
            }
            if filenames.filter_models(files) or any(name.endswith(".safetensors") for name in files):
                return Listing(snapshot.name, files)
        return None

    def _get_repo_directory(self, repo: str) -> Path:
        return self._cache_directory / f"models--{repo.replace('/', '--')}"

    def _list_candidate_snapshots(self, directory: Path, revision: str, excluded_commits: set[str]) -> list[Path]:
        refs = {
            path.relative_to(directory / "refs").as_posix(): path.read_text().strip()
            for path in _list_visible_files(directory / "refs")
        }
        snapshots = sorted(directory.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)
        matching_snapshots = [path for path in snapshots if path.name == refs.get(revision, revision)]
        # A download by commit writes no ref, and a branch's ref advances when any one of its files is downloaded.
        unreferenced_snapshots = [path for path in snapshots if path.name not in {*excluded_commits, *refs.values()}]
        return matching_snapshots + unreferenced_snapshots if revision == "main" else matching_snapshots


def _list_visible_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file() and not path.name.startswith(".")]


def _to_remote_file(path: Path) -> RemoteFile:
    """Describe the snapshot file `path`. Its blob name is the hub's `version`, which avoids a later re-download."""
    file_stat = path.stat()
    blob = path.readlink().name if path.is_symlink() else ""
    return RemoteFile(file_stat.st_size, blob or f"{file_stat.st_size}-{file_stat.st_mtime_ns}", None)
