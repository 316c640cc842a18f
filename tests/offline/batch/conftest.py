import json
from contextlib import nullcontext
from pathlib import Path

import pytest

from jev_gguf.offline.backends.base import BackendConfig
from jev_gguf.offline.batch.run import run_batch
from jev_gguf.offline.inputs.rows import InputOptions
from tests.offline.inputs.helpers import RecordingBackend

QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": ["billing", "shipping"]},
    "urgent": {"type": "noul", "instructions": "Urgent?"},
    "mood": {"type": "score", "criteria": ["calm", "angry"]},
}


@pytest.fixture
def questions() -> dict:
    return QUESTIONS


@pytest.fixture
def questions_file(tmp_path: Path) -> Path:
    path = tmp_path / "questions.json"
    path.write_text(json.dumps(QUESTIONS))
    return path


@pytest.fixture
def tickets(tmp_path: Path) -> Path:
    """Twelve rows, of which the fifth is invalid. The ids need CSV quoting."""
    path = tmp_path / "tickets.csv"
    rows = [f'"t{n}\n""é""",{"" if n == 5 else f"Parcel {n} is late"}\n' for n in range(1, 13)]
    path.write_text("id,text\n" + "".join(rows), encoding="utf-8")
    return path


@pytest.fixture
def backend(local_backend) -> RecordingBackend:
    return RecordingBackend(local_backend)


@pytest.fixture
def batch(backend):
    """Run a batch in this process. `backend` records the requests of the latest run."""

    def run_in_process(
        source, output_path, *, reviewer=None, combine=None, updating=False, allow_loss=False, **input_options
    ):
        backend.requests.clear()
        input_options = InputOptions(**{"questions": QUESTIONS} | input_options)
        backend_config = BackendConfig(lambda: nullcontext(backend), 4)
        return run_batch(
            source,
            input_options,
            output_path,
            backend_config,
            reviewer,
            combine=combine,
            updating=updating,
            allow_loss=allow_loss,
        )

    return run_in_process
