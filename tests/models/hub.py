"""A mock hub on loopback, with the parts of the Hugging Face and ModelScope HTTP APIs that their clients use."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit


def read_files(directory: Path) -> dict[str, bytes]:
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass
class Repo:
    revisions: dict[str, dict[str, bytes]] = field(default_factory=dict)
    token: str | None = None  # for a gated repository: anyone can list it, but downloads require this token

    def find_commit(self, files):
        return next(key for key, revision_files in self.revisions.items() if revision_files is files and len(key) == 40)


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, Repo] = {}
        self.requests: list[tuple[str, dict[str, str]]] = []
        self.downloads: list[tuple[str, int]] = []  # file name, start offset
        self.failing_repos: set[str] = set()  # repositories that return 503
        self.queued_statuses: list[int | None] = []  # the status code for each upcoming request; None serves it
        self.disconnect_files: set[str] = set()  # files for which every connection is closed without a response
        self.corrupt_files: set[str] = set()
        self.pause_offset: int | None = None  # the next download that exceeds this offset pauses until `resume_event`
        self.should_finish_after_pause = False  # send the remaining bytes instead of closing the connection
        self.resume_event = threading.Event()
        self.declared_size: int | None = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, files, *, revision="main", token=None):
        entry = self.repos.setdefault(repo, Repo())
        entry.token = token
        checksums = sorted((name, compute_sha256(data)) for name, data in files.items())
        commit = hashlib.sha1(repr(checksums).encode()).hexdigest()
        entry.revisions[revision] = entry.revisions[commit] = files
        return commit

    def list_downloaded_names(self):
        return sorted(name for name, _ in self.downloads)

    def shut_down(self):
        self.resume_event.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: MockHub

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        self.server.requests.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
        url = urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        if match := re.fullmatch(r"/api/v1/models/([^/]+/[^/]+)/repo(/files)?", path):
            name, revision, file = match[1], query["Revision"], query.get("FilePath")
            action = "modelscope" if match[2] else "resolve"
        elif match := re.fullmatch(r"/api/models/([^/]+/[^/]+)/(revision|tree)/(.+)", path):
            (name, action, revision), file = match.groups(), None
        elif match := re.fullmatch(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path):
            name, action, revision, file = match.groups()
        else:
            return self.send_json(404)
        if file in self.server.disconnect_files:
            return None
        if self.server.queued_statuses and (status := self.server.queued_statuses.pop(0)):
            return self.send_json(status)
        if name in self.server.failing_repos:
            return self.send_json(503)
        if not (repo := self.server.repos.get(name)):
            return self.send_json(404, error="RepoNotFound")
        if (files := repo.revisions.get(revision)) is None:
            return self.send_json(404, error="RevisionNotFound")
        if action == "resolve":
            if repo.token and self.headers["Authorization"] != f"Bearer {repo.token}":
                return self.send_json(401, error="GatedRepo")
            if file not in files:
                return self.send_json(404, error="EntryNotFound", commit=repo.find_commit(files))
            if self.command == "HEAD":
                return self.send_file_headers(repo.find_commit(files), files[file])
            return self.send_file(file, files[file])
        return self.send_json(200, self.build_listing(action, name, repo, files))

    def build_listing(self, action, name, repo, files):
        if action == "revision":
            return {"id": name, "sha": repo.find_commit(files)}
        rows = []
        for path, data in files.items():
            size, digest = self.server.declared_size or len(data), compute_sha256(data)
            if action == "modelscope":
                rows.append({"Path": path, "Type": "blob", "Size": size, "Sha256": digest})
            else:
                lfs_fields = {"lfs": {"oid": digest, "size": size, "pointerSize": 134}} if size > 1e5 else {}
                rows.append({"type": "file", "path": path, "size": size, "oid": digest[:40], **lfs_fields})
        return {"Code": 200, "Data": {"Files": rows}} if action == "modelscope" else rows

    def send_json(self, status, value=None, error=None, commit=None):
        body = json.dumps(value or {}).encode()
        self.send_response(status)
        if error:
            self.send_header("X-Error-Code", error)
        if commit:
            self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file_headers(self, commit, data):
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{compute_sha256(data)}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()

    def send_file(self, name, data):
        hub = self.server
        start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
        hub.downloads.append((name, start))
        if name in hub.corrupt_files:
            data = data[:-1] + bytes([data[-1] ^ 1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(data) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        if hub.pause_offset and hub.pause_offset < len(data):
            pause_offset, hub.pause_offset = hub.pause_offset, None
            self.wfile.write(data[start:pause_offset])
            hub.resume_event.wait(120)
            if hub.should_finish_after_pause:
                self.wfile.write(data[pause_offset:])
        else:
            self.wfile.write(data[start:])
