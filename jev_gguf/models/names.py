"""Parse a model name, without network access."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from jev_gguf.errors import ModelError
from jev_gguf.models import catalog, filenames

REPOSITORY_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class HubRejectedError(ModelError):
    """The hub responded, but denied access to the repository or does not have it."""


class HubUnreachableError(ModelError):
    """The hub returned no usable response."""


@dataclass(frozen=True)
class LocalName:
    path: Path
    tag: str | None = None  # the text after the colon: a quant, or a model package's variant such as "9b"


@dataclass(frozen=True)
class HubName:
    repo: str
    tag: str | None = None  # the text after the colon: a quant, a GGUF file name or a model package's variant

    @property
    def is_file_selector(self) -> bool:
        """Whether `tag` is a quant or a file name, rather than a package variant."""
        return bool(self.tag and (filenames.parse_quant(self.tag) or self.tag.lower().endswith(".gguf")))


def parse_name(model: str | Path) -> LocalName | HubName | catalog.Variant:
    """Parse `model` as an existing local path, or else as a catalog name, or else as a hub repository."""
    text = str(model).strip()
    if not text:
        raise ModelError("the model name is empty; specify a name or a path, or omit it to use the default model")
    path = _expand_path(str(model))
    if path.exists():
        return LocalName(path)
    base, colon, tag = text.rpartition(":")
    if not colon or "/" in tag or "\\" in tag:
        base, tag = text, ""
    if base and _expand_path(base).is_dir():
        return LocalName(_expand_path(base), tag or None)
    if variant := catalog.find_variant(base, tag):
        return variant
    repo = re.sub(r"^(https://)?(huggingface|hf)\.co/", "", base)
    if isinstance(model, str) and REPOSITORY_PATTERN.fullmatch(repo) and not repo.lower().endswith(".gguf"):
        return HubName(repo, tag or None)
    raise ModelError(
        f"{text} does not exist; specify a GGUF file, a directory, org/repo[:quant] or a name such as "
        f"{catalog.DEFAULT_VARIANT.name}"
    )


def is_safe_relative_path(name: str) -> bool:
    """Whether a file name from a hub or a package stays inside the directory that it is joined to."""
    path = PureWindowsPath(name)  # stricter than POSIX: it recognizes both separators, and drive letters
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _expand_path(text: str) -> Path:
    # Path.expanduser would raise for a ~user that does not exist.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
