"""Shared constants and helpers for tests of downloads and the model cache."""

import json
import subprocess
import time

import huggingface_hub.constants

from tests.helpers import COMMAND

REPO = "mradermacher/OneJev1.6-0.8B-GGUF"
MODEL = "OneJev1.6-0.8B.Q8_0.gguf"
PROJECTOR = "OneJev1.6-0.8B.mmproj-f16.gguf"
CHUNK_BYTES = huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE  # huggingface_hub writes in chunks of this size


def start_pull(*arguments, **options):
    command = [*COMMAND, "pull", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def list_partial_files(home):
    """Return the partial downloads in the jev-gguf cache and in the sibling Hugging Face cache."""
    return [path for path in home.parent.rglob("*") if path.suffix in (".part", ".incomplete")]


def wait_for_first_chunk(home, process):
    while not any(path.stat().st_size >= CHUNK_BYTES for path in list_partial_files(home)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)


def strip_converter_versions(home):
    """Rewrite the manifests as release 0.1.0 wrote them, with no `converter_version`."""
    for path in home.glob("names/*.json"):
        content = json.loads(path.read_text())
        content.pop("converter_version", None)
        path.write_text(json.dumps(content))
