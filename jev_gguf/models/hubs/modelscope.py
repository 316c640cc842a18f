"""The ModelScope client. Its URLs, fields and token headers follow modelscope-hub 0.5.1."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlencode

import huggingface_hub

from jev_gguf.models import cache
from jev_gguf.models.hubs.listing import Listing, RemoteFile
from jev_gguf.models.hubs.transfer import TIMEOUT_S, call_with_retries, get_http_status, track_download_progress

log = logging.getLogger(__name__)


class ModelScope:
    display_name = "ModelScope"
    directory_name = "modelscope"
    default_revision = "master"
    login_hint = "set MODELSCOPE_API_TOKEN"
    mirror_hint = "set MODELSCOPE_ENDPOINT or omit --modelscope"
    home_variable = "JEV_HOME"  # the environment variable that relocates `cache_directory`
    sites = ("https://modelscope.cn", "https://www.modelscope.ai")  # each has repositories that the other lacks

    def __init__(self) -> None:
        self.cache_directory = cache.get_root()
        token = os.environ.get("MODELSCOPE_API_TOKEN")
        self._headers = {"Authorization": f"Bearer {token}", "Cookie": f"m_session_id={token}"} if token else {}
        self._sites = list(self.sites)
        endpoint = (os.environ.get("MODELSCOPE_ENDPOINT") or os.environ.get("MODELSCOPE_DOMAIN") or "").strip()
        if endpoint:
            self._sites = [(endpoint if "://" in endpoint else f"https://{endpoint}").rstrip("/")]
        elif os.environ.get("MODELSCOPE_PREFER_AI_SITE", "").strip().lower() in ("1", "true", "yes", "on"):
            self._sites.reverse()
        self._site = self._sites[0]  # downloads use the site that listed the repository

    def list_files(self, repo: str, revision: str) -> Listing:
        errors = []
        for site in self._sites:
            self._site = site
            try:
                listing = self._list_on_site(repo, revision)
            except Exception as error:
                errors.append(error)
                continue
            if errors:
                log.warning("%s did not list %s; using %s.", self._sites[0], repo, site)
            return listing
        # Report an outage before a 401 or 403, and those before a 404: an unreachable site may have the repository.
        raise min(errors, key=lambda error: {401: 1, 403: 1, 404: 2}.get(get_http_status(error), 0))

    def _get_api_url(self, repo: str) -> str:
        return f"{self._site}/api/v1/models/{repo}/repo"

    def _list_on_site(self, repo: str, revision: str) -> Listing:
        url = f"{self._get_api_url(repo)}/files?{urlencode({'Revision': revision, 'Recursive': 'True'})}"
        response = huggingface_hub.get_session().get(url, headers=self._headers, timeout=TIMEOUT_S)
        response.raise_for_status()
        files = {
            entry["Path"]: RemoteFile(int(entry["Size"]), entry["Sha256"], entry["Sha256"] or None)
            for entry in response.json()["Data"]["Files"] or ()
            if entry["Type"] != "tree"
        }
        return Listing(revision, files)

    def download(self, repo: str, revision: str, name: str, file: RemoteFile, target: Path) -> None:
        url = f"{self._get_api_url(repo)}?{urlencode({'Revision': revision, 'FilePath': name})}"
        with track_download_progress(repo, name, file) as report_progress:
            call_with_retries(lambda: self._resume_download(url, file.size, target, report_progress))

    def _resume_download(self, url: str, size: int, target: Path, report_progress: Callable[[float], None]) -> None:
        with target.open("ab") as file:
            if file.tell() >= size:
                return
            headers = self._headers | {"Range": f"bytes={file.tell()}-"}
            with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_S) as response:
                if response.raise_for_status().status_code != 206:  # the server ignored the Range header
                    file.truncate(file.seek(0))
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    report_progress(file.tell())
