"""The Hugging Face client, built on huggingface_hub."""

import os
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils.tqdm import tqdm

from jev_gguf.models.hubs.listing import Listing, RemoteFile
from jev_gguf.models.hubs.snapshots import SnapshotCache, find_cached_file
from jev_gguf.models.hubs.transfer import TIMEOUT_S, track_download_progress


class HuggingFace:
    """Downloads into the shared Hugging Face cache. The jev-gguf cache contains symlinks to those files."""

    display_name = "Hugging Face"
    directory_name = "huggingface"
    default_revision = "main"
    login_hint = "set HF_TOKEN or run `hf auth login`"
    mirror_hint = "set HF_ENDPOINT to a mirror or add --modelscope"
    home_variable = "HF_HOME"  # the environment variable that relocates `cache_directory`

    def __init__(self) -> None:
        self._endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
        self.cache_directory = Path(huggingface_hub.constants.HF_HUB_CACHE).absolute()
        self.snapshots = SnapshotCache(self.cache_directory)

    def list_files(self, repo: str, revision: str) -> Listing:
        api = huggingface_hub.HfApi(self._endpoint)
        commit = api.model_info(repo, revision=revision, timeout=TIMEOUT_S).sha or revision
        files = {}
        for entry in api.list_repo_tree(repo, revision=commit, recursive=True):
            if isinstance(entry, huggingface_hub.RepoFile):
                sha256 = entry.lfs.sha256 if entry.lfs else None
                files[entry.path] = RemoteFile(entry.size, sha256 or entry.blob_id, sha256)
        return Listing(commit, files)

    def download(self, repo: str, revision: str, name: str, file: RemoteFile, target: Path) -> None:
        path = self.snapshots.find(repo, revision, name, file) or self._transfer(repo, revision, name, file)
        self.snapshots.delete_partial_blobs(repo, file)
        target.unlink(missing_ok=True)
        try:
            target.symlink_to(path.absolute())
        except OSError:  # Windows may forbid symlinks
            shutil.copyfile(path, target)

    def _transfer(self, repo: str, revision: str, name: str, file: RemoteFile) -> Path:
        is_damaged = find_cached_file(repo, revision, name) is not None  # `SnapshotCache.find` rejected it for its size
        with track_download_progress(repo, name, file) as report_progress:

            class ProgressAdapter(tqdm):
                """Forwards progress to `report_progress`, since huggingface_hub accepts only a tqdm subclass."""

                def __init__(self, **options: Any) -> None:
                    super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

                def update(self, n: float | None = 1) -> None:
                    self.n += n or 0
                    report_progress(self.n)

            return Path(
                huggingface_hub.hf_hub_download(
                    repo,
                    name,
                    revision=revision,
                    endpoint=self._endpoint,
                    force_download=is_damaged,
                    tqdm_class=ProgressAdapter,
                )
            )
