import logging
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from bench.harness.random_model import rewrite_gguf
from convert.standin import write_checkpoint
from jev_gguf import Decider, ModelError
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.gguf_header import read_header
from jev_gguf.models import fetch_checkpoint, resolve_model
from jev_gguf.offline.backends.local import LocalBackend
from jev_gguf.placement import planner
from jev_gguf.settings import Settings
from tests.helpers import REPOSITORY_ROOT, make_test_image, run_server

FALLBACK_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# What a CI machine may lack: reference data, and an instruction set.
EXPECTED_SKIPS = re.compile(r"no \.\./shared directory|this (processor|CPU) lacks")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Fail a test that skips for an unexpected reason.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip") and not EXPECTED_SKIPS.search(report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"An unexpected skip. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def isolated_home(tmp_path_factory):
    """Tests neither read the user's settings nor write to the user's model cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("JEV_") and name != "JEV_THREADS"]:
            patch.delenv(name)
        patch.setenv("JEV_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def default_logging():
    """Reset the log level, and the handler with a closed stream, that an in-process CLI command leaves behind."""
    log = logging.getLogger("jev_gguf")
    log.handlers = []
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def shared_directory():
    """Reference data that is not part of the repository."""
    path = REPOSITORY_ROOT.parent / "shared"
    if not (path / "data").is_dir():
        pytest.skip("there is no ../shared directory of reference data")
    return path


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint") / "tiny")


@pytest.fixture(scope="session")
def model_dir(checkpoint, tmp_path_factory):
    return convert_checkpoint(checkpoint, tmp_path_factory.mktemp("f32"), "f32")[0].parent


@pytest.fixture(scope="session")
def llama_dir(tmp_path_factory):
    """A text-only model with full attention. The model in `model_dir` is hybrid and has a vision encoder."""
    directory = tmp_path_factory.mktemp("llama")
    checkpoint = write_checkpoint(directory / "tiny-llama", "tiny-llama")
    return convert_checkpoint(checkpoint, directory / "f32", "f32")[0].parent


@pytest.fixture(scope="session")
def gemma_dir(tmp_path_factory):
    """A model with sliding-window attention and non-causal image attention."""
    directory = tmp_path_factory.mktemp("gemma")
    checkpoint = write_checkpoint(directory / "tiny-gemma4", "tiny-gemma4")
    return convert_checkpoint(checkpoint, directory / "f32", "f32")[0].parent


@pytest.fixture
def single_scratch_sequence(monkeypatch):
    """Plan one scratch sequence, as for Gemma 4 31B. A tiny model would get thirty, and never run out of KV cells."""
    monkeypatch.setattr(planner, "SCRATCH_SEQUENCE_BUDGET_BYTES", 0)


@pytest.fixture(scope="session")
def decider(model_dir):
    with Decider(model_dir, threads=1) as decider:
        yield decider


@pytest.fixture(scope="session")
def local_backend(decider):
    """The model of `decider`, as a batch backend."""
    with closing(LocalBackend(decider.pipeline)) as backend:
        yield backend


@pytest.fixture(scope="session")
def server(model_dir):
    with run_server(model_dir, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="session")
def fallback_model_dir(isolated_home):
    """The fallback model at its default precision. The checkpoint is downloaded once, into Hugging Face's cache."""
    try:
        fetch_checkpoint(FALLBACK_MODEL, Settings())
    except ModelError as error:
        pytest.skip(f"the fallback model cannot be downloaded: {error}")
    return resolve_model(FALLBACK_MODEL, Settings()).model.parent


@pytest.fixture(scope="session")
def model_file(model_dir):
    return next(path for path in model_dir.glob("*.gguf") if "mmproj" not in path.name)


@pytest.fixture(scope="session")
def projector_file(model_dir):
    return next(model_dir.glob("*mmproj*.gguf"))


@pytest.fixture(scope="session")
def write_community_gguf():
    def write_copy(source, target, changes, **writer_options):
        """Copy a GGUF file without the `jev.*` keys, and with `changes` applied to its fields."""
        # llama.cpp's converter, which produced the community's files, did not list the recurrent layers.
        removed_keys = [
            key for key in read_header(source).fields if key.startswith("jev.") or "recurrent_layers" in key
        ]
        rewrite_gguf(source, target, dict.fromkeys(removed_keys) | changes, **writer_options)

    return write_copy


@pytest.fixture
def run_example(server, model_dir, tmp_path):
    """Runs code from the docs in `tmp_path`, substituting the tiny random-weight model and its server."""
    make_test_image(1).save(tmp_path / "photo.png")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "JEV_MODEL": str(model_dir), "no_proxy": "127.0.0.1"}

    def run_code(program, code):
        code = code.replace("http://127.0.0.1:8080", server.url).replace("OneJev1.6:0.8b", str(model_dir))
        result = subprocess.run([*program, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_code
