"""Download a repository's files into the cache. A file gets its final name only after its size and checksum match."""

import glob
import json
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from jev_gguf.common.files import compute_sha256, find_existing_ancestor, require_disk_space, write_text_atomically
from jev_gguf.errors import ModelError
from jev_gguf.models import cache
from jev_gguf.models.hubs.errors import translate_hub_errors
from jev_gguf.models.hubs.huggingface import HuggingFace
from jev_gguf.models.hubs.listing import Listing, RemoteFile
from jev_gguf.models.hubs.modelscope import ModelScope
from jev_gguf.models.hubs.transfer import call_with_retries
from jev_gguf.models.names import HubUnreachableError, is_safe_relative_path

log = logging.getLogger(__name__)


def get_download_directory(name: str, revision: str | None, modelscope: bool) -> Path:
    hub = ModelScope if modelscope else HuggingFace
    revision = cache.make_slug(revision or hub.default_revision)
    return cache.get_root() / "downloads" / hub.directory_name / f"{name.replace('/', '--')}@{revision}"


def get_version_file(path: Path) -> Path:
    """Return the path of the hidden file that stores the `RemoteFile.version` of the downloaded file `path`."""
    return path.with_name(f".{path.name}.version")


def list_managed_files(directory: Path) -> list[Path]:
    """Return the complete and partial downloads in a repository's download directory, and its saved listing."""
    return [*_list_completed_downloads(directory), *directory.rglob(".*.part"), directory / cache.LISTING_FILE]


def _list_completed_downloads(directory: Path) -> list[Path]:
    """Return the files that have a `.NAME.version` file, which excludes files that the user added."""
    return [version_file.with_name(version_file.stem[1:]) for version_file in directory.rglob(".?*.version")]


class Repository:
    """One revision of a hub repository: its file listing and its download directory."""

    def __init__(
        self, name: str, revision: str | None, modelscope: bool, outage_error: HubUnreachableError | None = None
    ) -> None:
        """Fetch the file listing. If `outage_error` is set or the hub is unreachable, only cached files are used."""
        self.name = name
        self._hub = ModelScope() if modelscope else HuggingFace()
        self._revision = revision or self._hub.default_revision
        self.directory = get_download_directory(name, revision, modelscope)
        self._directory_name = self.directory.name
        self.outage_error = outage_error
        self.is_provisional = False  # the listing comes from the Hugging Face cache, so it may be incomplete
        self._listing = self._fetch_listing()
        self.files = {file: remote for file, remote in self._listing.files.items() if is_safe_relative_path(file)}

    def _fetch_listing(self) -> Listing:
        if not self.outage_error:
            try:
                with translate_hub_errors(self._hub, self.name, self._revision):
                    return call_with_retries(lambda: self._hub.list_files(self.name, self._revision))
            except HubUnreachableError as error:
                self.outage_error = error
        if listing := _load_saved_listing(self.directory):
            log.warning("%s cannot be reached; using the cached list of %s's files.", self._hub.display_name, self.name)
            return listing
        if listing := self._load_hf_cache_listing():
            log.warning(
                "Hugging Face cannot be reached; using the files of %s in its local cache, at commit %.7s. "
                "They may be outdated, or lack a projector or a calibration, so the next start retries the hub.",
                *(self.name, listing.revision),
            )
            self.is_provisional = True
            return listing
        raise self.outage_error

    def _load_hf_cache_listing(self) -> Listing | None:
        if isinstance(self._hub, ModelScope):
            return None
        revision_directories = self.directory.parent.glob(f"{self._directory_name.partition('@')[0]}@*")
        excluded_commits = {listing.revision for listing in map(_load_saved_listing, revision_directories) if listing}
        return self._hub.snapshots.build_listing(self.name, self._revision, excluded_commits)

    def require_space(self, names: Iterable[str], conversion_bytes: int = 0) -> None:
        """Raise if free disk space is less than the remaining downloads plus `conversion_bytes`."""
        required_bytes = sum(
            self.files[name].size - self._count_local_bytes(name) for name in names if not self._is_current(name)
        )
        if required_bytes > 0:
            hub_device_id = find_existing_ancestor(self._hub.cache_directory).stat().st_dev
            if hub_device_id == find_existing_ancestor(self.directory).stat().st_dev:
                required_bytes += conversion_bytes
            require_disk_space(
                self._hub.cache_directory, required_bytes, f"fetching {self.name}", self._hub.home_variable
            )
            require_disk_space(self.directory, conversion_bytes, f"converting {self.name}", "JEV_HOME")

    def fetch(self, names: list[str]) -> Path:
        """Download the missing or outdated files in `names`, and return the download directory."""
        with self._stage_downloads(names) as outdated_names:
            # Rename only after all downloads finish, so that an interrupted update cannot mix two model versions.
            for name in outdated_names:
                self._get_partial_path(name).replace(self.directory / name)
                write_text_atomically(get_version_file(self.directory / name), self.files[name].version)
            if not self.outage_error:
                write_text_atomically(self.directory / cache.LISTING_FILE, json.dumps(asdict(self._listing)))
                self._delete_unlisted_files()
        return self.directory

    @contextmanager
    def preview(self, names: list[str]) -> Iterator[Path]:
        """Yield a flat temporary directory with copies of the small files `names`. No cached file is replaced."""
        with tempfile.TemporaryDirectory() as directory:
            with self._stage_downloads(names) as outdated_names:
                for name in names:
                    source = self._get_partial_path(name) if name in outdated_names else self.directory / name
                    shutil.copyfile(source, Path(directory, Path(name).name))
            yield Path(directory)

    def add_copy(self, source: Path, name: str) -> None:
        """Copy `source` to `name` in the download directory, with a version file so that removal deletes it too."""
        path = self.directory / name
        with self._stage_downloads([]):  # only to acquire the lock
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text_atomically(get_version_file(path), "")
            shutil.copyfile(source, path.with_name(f".{path.name}.part")).replace(path)

    @contextmanager
    def _stage_downloads(self, names: list[str]) -> Iterator[list[str]]:
        """Download the missing or outdated `names` to `.part` files, and yield those names while holding the lock."""
        cache.ensure_subdirectory("downloads")
        with cache.acquire_lock(f"{self._hub.directory_name}-{self._directory_name}", f"downloading {self.name}"):
            self.require_space(names)
            outdated_names = [name for name in names if not self._is_current(name)]
            for name in outdated_names:
                self._download(name)
            yield outdated_names

    def _delete_unlisted_files(self) -> None:
        # The converter reads the entire directory, so it must not contain an older commit's shards or calibration.
        # A GGUF file is retained while a manifest references it; see `manifests.delete_unreferenced_files`.
        for path in _list_completed_downloads(self.directory):
            if path.parent == self.directory and path.name not in self.files and path.suffix.lower() != ".gguf":
                path.unlink(missing_ok=True)
                get_version_file(path).unlink()

    def _get_partial_path(self, name: str) -> Path:
        path = self.directory / name
        return path.with_name(f".{path.name}.{cache.compute_digest(self.files[name].version)}.part")

    def _is_current(self, name: str) -> bool:
        version_file, file = get_version_file(self.directory / name), self.files[name]
        return (
            version_file.exists()
            and version_file.read_text() == file.version
            and _get_file_size(self.directory / name, -1) == file.size
        )

    def _count_local_bytes(self, name: str) -> int:
        """Return how many bytes of the file `name` are already on disk, and need no transfer."""
        if isinstance(self._hub, ModelScope):
            return _get_file_size(self._get_partial_path(name))
        cached_path = self._hub.snapshots.find(self.name, self._listing.revision, name, self.files[name])
        return self.files[name].size if cached_path else 0

    def _download(self, name: str) -> None:
        file, partial_path = self.files[name], self._get_partial_path(name)
        partial_path.parent.mkdir(parents=True, exist_ok=True)
        for stale_path in set(partial_path.parent.glob(f".{glob.escape(Path(name).name)}.*.part")) - {partial_path}:
            stale_path.unlink()
        if self.outage_error and self._count_local_bytes(name) < file.size:
            raise self.outage_error
        try:
            with translate_hub_errors(self._hub, self.name, self._revision):
                self._hub.download(self.name, self._listing.revision, name, file, partial_path)
        except HubUnreachableError as error:
            # HubUnreachableError would select the fallback model, although the hub has just listed this repository.
            raise ModelError(str(error)) from error
        if _get_file_size(partial_path) != file.size or (file.sha256 and compute_sha256(partial_path) != file.sha256):
            partial_path.resolve().unlink()  # also delete the copy in the Hugging Face cache, which a retry would reuse
            partial_path.unlink(missing_ok=True)
            raise ModelError(f"{name} from {self.name} has the wrong checksum and was deleted; try again")


def _load_saved_listing(directory: Path) -> Listing | None:
    try:
        content = json.loads((directory / cache.LISTING_FILE).read_bytes())
        return Listing(content["revision"], {name: RemoteFile(**file) for name, file in content["files"].items()})
    except OSError, ValueError, KeyError, TypeError:
        return None


def _get_file_size(path: Path, default: int = 0) -> int:
    return path.stat().st_size if path.exists() else default
