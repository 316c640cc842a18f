"""The files of a repository at one revision."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RemoteFile:
    size: int
    version: str  # a content hash, such as a SHA-256 or a Git blob ID; size and mtime if an offline listing has none
    sha256: str | None


@dataclass(frozen=True)
class Listing:
    revision: str  # a commit hash if the hub provides one, so that all files come from the same commit
    files: dict[str, RemoteFile]
