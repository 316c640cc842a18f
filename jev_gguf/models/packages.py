"""Read model packages in the format of Verdict, another product.

A package contains no weights. Its model.json names a checkpoint repository, its SHA256SUMS lists file checksums, and
its optional variants.json lists subdirectories that each have a model.json.
"""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from jev_gguf.common.files import compute_sha256
from jev_gguf.errors import ModelError
from jev_gguf.models import catalog
from jev_gguf.models.names import REPOSITORY_PATTERN, is_safe_relative_path

log = logging.getLogger(__name__)
VARIANTS_FILE = "variants.json"
MANIFEST_FILE = "model.json"
CHECKSUMS_FILE = "SHA256SUMS"
CALIBRATION_FILE = "calibration.json"
PACKAGE_FILES = (VARIANTS_FILE, MANIFEST_FILE, CHECKSUMS_FILE, CALIBRATION_FILE)
_VARIANT_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
# The model.json values that the "onejev" prompt format implements. Other values would produce wrong answers.
REQUIRED_SETTINGS = {
    "family": "letter_readout",
    "template": "qev-labels-v2",
    "slot_rule": "exclusion-256",
    "confidence": "uniform-margin",
    "noul_first": True,
}


@dataclass(frozen=True)
class Package:
    repo: str  # the checkpoint's repository
    revision: str | None
    files: list[str] | None  # the checkpoint files to download; None means the repository's listing decides
    calibration: Path | None
    checksums: dict[str, str]  # SHA-256 of the checkpoint's files, which are not in the package, by file name


def is_package(names: list[str]) -> bool:
    return VARIANTS_FILE in names or (MANIFEST_FILE in names and "config.json" not in names)


def read_package(directory: Path, tag: str | None, source_name: str) -> Package:
    checksums = _read_checksums(directory, "", source_name)
    prefix = ""  # the selected variant's subdirectory, with a trailing slash
    if (directory / VARIANTS_FILE).exists():
        if (directory / MANIFEST_FILE).exists():
            raise ModelError(
                f"{source_name} has both {VARIANTS_FILE} and {MANIFEST_FILE}; a package has one or the other"
            )
        variants_checksums = {name: digest for name, digest in checksums.items() if name == VARIANTS_FILE}
        verify_checksums(directory, variants_checksums, source_name)
        prefix = _select_variant(_read_json_object(directory / VARIANTS_FILE), tag, source_name) + "/"
        checksums = {name: digest for name, digest in checksums.items() if name.startswith(prefix)}
        checksums |= _read_checksums(directory, prefix, source_name)
    elif tag:
        raise ModelError(f"{source_name} has no variants; omit :{tag}")
    if prefix + MANIFEST_FILE not in checksums:
        log.warning("%s has no checksum for %s, so it is not verified.", source_name, prefix + MANIFEST_FILE)
    verify_checksums(directory, checksums, source_name)
    manifest = _read_manifest(directory / prefix / MANIFEST_FILE)
    repo, revision, files = _parse_checkpoint_field(manifest, source_name)
    calibration = directory / prefix / CALIBRATION_FILE
    checkpoint_checksums = {
        name.removeprefix(prefix): digest for name, digest in checksums.items() if not (directory / name).exists()
    }
    checkpoint_checksums.pop("README.md", None)
    return Package(repo, revision, files, calibration if calibration.is_file() else None, checkpoint_checksums)


def verify_checksums(directory: Path, checksums: dict[str, str], source_name: str) -> None:
    for name, digest in checksums.items():
        if (directory / name).is_file() and compute_sha256(directory / name) != digest:
            raise ModelError(
                f"{directory / name} does not match the {CHECKSUMS_FILE} of {source_name}; delete it and fetch it again"
            )


def _read_checksums(directory: Path, prefix: str, source_name: str) -> dict[str, str]:
    path = directory / prefix / CHECKSUMS_FILE
    checksums = {}
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.exists() else []
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        match = re.fullmatch(r"([0-9a-fA-F]{64})\s+\*?(.+)", line)
        if not match or not is_safe_relative_path(match[2]):
            raise ModelError(
                f"line {line_number} of {source_name}'s {prefix}{CHECKSUMS_FILE} is not `SHA256  FILE`; "
                "fetch the package again"
            )
        checksums[prefix + str(PurePosixPath(match[2].replace("\\", "/")))] = match[1].lower()
    return checksums


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ModelError(f"{path} is missing; fetch the package again") from None
    except ValueError as error:
        raise ModelError(f"{path} is not JSON ({error}); fetch the package again") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not contain a JSON object; fetch the package again")
    return value


def _select_variant(variants_json: dict[str, Any], tag: str | None, source_name: str) -> str:
    names = variants_json.get("variants")
    if not isinstance(names, list) or not all(
        isinstance(name, str) and _VARIANT_PATTERN.fullmatch(name) for name in names
    ):
        raise ModelError(
            f"{source_name}'s {VARIANTS_FILE} needs `variants`, a list of subdirectory names; fetch the package again"
        )
    for name in map(str, names):
        if tag and name.lower() == tag.lower():
            return name
    choices = []
    for name in names:
        catalog_variant = catalog.find_variant_by_size(name) if catalog.FAMILY.lower() in source_name.lower() else None
        choices.append(f"{source_name}:{name}" + (f" ({catalog_variant.summary})" if catalog_variant else ""))
    error_message = f"{source_name} has no variant {tag!r}" if tag else f"{source_name} is a family of models"
    raise ModelError(f"{error_message}; choose one of {', '.join(choices)}")


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest = _read_json_object(path)
    version = manifest.get("manifest_version", 1)
    if version not in (1, 2):
        raise ModelError(f"{path} has manifest_version {version!r}, but only 1 and 2 are supported; upgrade jev-gguf")
    for group in ("execution", "preprocess", "postprocess"):
        if isinstance(manifest.get(group), dict):
            manifest |= manifest[group]
    for field, expected in REQUIRED_SETTINGS.items():
        if manifest.get(field) != expected:
            raise ModelError(
                f"{path} has {field} {manifest.get(field)!r}, but only OneJev packages ({expected!r}) are supported; "
                "serve the model's GGUF file or checkpoint with --format instead"
            )
    return manifest


def _parse_checkpoint_field(manifest: dict[str, Any], source_name: str) -> tuple[str, str | None, list[str] | None]:
    match manifest.get("checkpoint"):
        case {"repo": str(repo), **rest} if REPOSITORY_PATTERN.fullmatch(repo):
            revision, files = rest.get("revision"), rest.get("files")
            if isinstance(revision, str | None) and isinstance(files, list | None):
                return repo, revision, [str(name) for name in files] if files else None
    raise ModelError(
        f"{source_name}'s {MANIFEST_FILE} needs `checkpoint` with `repo` as org/name; fetch the package again"
    )
