"""A cached conversion depends on CONVERTER_VERSION, not on the package version."""

import hashlib
import json
from unittest.mock import Mock

import pytest

from jev_gguf.gguf_header import read_header
from jev_gguf.models import cache, resolve_model
from jev_gguf.settings import Settings
from tests.models.helpers import strip_converter_versions
from tests.models.hub import read_files

REPO = "someone/checkpoint"
SETTINGS = Settings(quant="bf16")
DECISION_CONFIG = {"format_id": "flide-template-v1", "prompt": "Custom: {{ state }}\n"}


@pytest.fixture(params=["local", "hub"])
def model_name(request, hub, checkpoint, checkpoint_files):
    hub.publish(REPO, checkpoint_files)
    return checkpoint if request.param == "local" else REPO


def compute_release_0_1_0_digest(directory):
    """Return the suffix that release 0.1.0 gave the conversion of a checkpoint with no sidecar files."""
    suffixes = (".json", ".safetensors", ".jinja", ".txt", ".model")
    paths = sorted(path for path in directory.iterdir() if path.suffix in suffixes and not path.name.startswith("."))
    cache_key = ["0.1.0", *((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)]
    return hashlib.sha256(json.dumps(cache_key).encode()).hexdigest()[:10]


@pytest.mark.parametrize("refresh", [False, True])
def test_resolve_reuses_conversion_of_release_0_1_0(model_name, checkpoint, home, monkeypatch, refresh):
    files = resolve_model(model_name, SETTINGS)
    source_directory = next(home.glob("downloads/*/*"), checkpoint)
    assert files.model.parent.name.endswith(f"-{compute_release_0_1_0_digest(source_directory)}")
    strip_converter_versions(home)
    monkeypatch.setattr("jev_gguf.conversion.convert_checkpoint", Mock(side_effect=AssertionError("converted again")))
    assert resolve_model(model_name, SETTINGS, refresh=refresh) == files


@pytest.mark.parametrize("is_versioned", [False, True])
def test_resolve_reconverts_after_converter_version_changes(model_name, home, monkeypatch, is_versioned):
    previous = resolve_model(model_name, SETTINGS)
    if not is_versioned:
        strip_converter_versions(home)
    monkeypatch.setattr(cache, "CONVERTER_VERSION", "next")
    current = resolve_model(model_name, SETTINGS)
    assert list((home / "converted").iterdir()) == [current.model.parent] != [previous.model.parent]


def test_resolve_inspects_conversion_only_until_pull_stores_its_version(hub, checkpoint_files, home, monkeypatch):
    hub.publish(REPO, checkpoint_files)
    files = resolve_model(REPO, SETTINGS)
    strip_converter_versions(home)
    inspect_entry = Mock(return_value=False)
    monkeypatch.setattr("jev_gguf.models.resolver._is_cache_entry_incomplete", inspect_entry)
    cache_contents = read_files(home)
    assert resolve_model(REPO, SETTINGS) == files
    assert (inspect_entry.call_count, read_files(home)) == (1, cache_contents)

    resolve_model(REPO, SETTINGS, refresh=True)
    inspect_entry.reset_mock()
    assert resolve_model(REPO, SETTINGS) == files
    inspect_entry.assert_not_called()


def test_resolve_reconverts_after_another_quant_downloads_new_sidecar_file(hub, checkpoint_files):
    hub.publish(REPO, checkpoint_files)
    resolve_model(REPO, SETTINGS)
    hub.publish(REPO, checkpoint_files | {"decision_config.json": json.dumps(DECISION_CONFIG).encode()})
    resolve_model(REPO, Settings(quant="f16"))
    assert "jev.file.decision_config.json" in read_header(resolve_model(REPO, SETTINGS).model).fields
