"""Batches with version 2 of the run record and version 1 of the digests. Never edit v3/.

Their rows have no ids, and their model is the random-weight tiny-llama in v1/'s cache.
"""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from jev_gguf.errors import JevError
from jev_gguf.offline.backends.base import BackendConfig
from jev_gguf.offline.backends.local import open_local_backend
from jev_gguf.offline.batch.output import run_record
from jev_gguf.offline.batch.run import run_batch
from jev_gguf.offline.inputs.rows import InputOptions
from jev_gguf.schema.calibration import compute_question_key
from jev_gguf.schema.request import parse_questions
from tests.helpers import NOUL
from tests.offline.inputs.helpers import RecordingBackend, read_output_rows

V3 = Path(__file__).with_name("v3")
MODEL = V3.with_name("v1") / "cache/downloads/huggingface/someone--tiny-GGUF@main/tiny.Q4_0.gguf"
QUESTIONS = json.loads((V3 / "questions.json").read_text())


@pytest.fixture(scope="module")
def local_backend():
    with open_local_backend(MODEL, threads=1, readout="letters") as backend:
        yield backend


@pytest.fixture
def backend(local_backend):
    return RecordingBackend(local_backend)


@pytest.fixture(params=["answers.csv", "answers.jsonl"])
def output_path(request, tmp_path):
    return shutil.copytree(V3, tmp_path / "v3") / request.param


@pytest.fixture
def batch(backend, output_path):
    """Run a batch, and return the question ids of each request."""

    def run_in_process(questions=QUESTIONS, *, updating=True):
        backend.requests.clear()
        backend_config = BackendConfig(lambda: nullcontext(backend), 2)
        input_path = output_path.with_name("tickets.csv")
        run_batch(input_path, InputOptions(questions=questions), output_path, backend_config, updating=updating)
        return [list(body["questions"]) for body in backend.requests]

    return run_in_process


def test_update_reuses_old_and_resumed_answers(batch, output_path):
    output_path.write_bytes(remaining_content := b"".join(output_path.read_bytes().splitlines(keepends=True)[:-2]))
    assert len(batch(updating=False)) == 2
    assert batch(updating=False) == batch() == []
    assert output_path.read_bytes().startswith(remaining_content)


def test_first_update_requests_only_added_question(batch, output_path):
    previous_rows = read_output_rows(output_path)
    assert batch(NOUL | QUESTIONS) == [["q"]] * 12
    for previous_row, row in zip(previous_rows, read_output_rows(output_path), strict=True):
        assert previous_row.get("answers", previous_row).items() <= row.get("answers", row).items()


def test_first_update_requests_only_learned_question(batch, backend):
    learned_digests = {compute_question_key(parse_questions(QUESTIONS)[0]): "digest"}
    backend.identity = replace(backend.identity, fingerprint="learned", learned_digests=learned_digests)
    assert batch() == [["team"]] * 12


def test_first_update_with_changed_question_recomputes_all_and_backs_up(batch, output_path):
    previous_content = output_path.read_bytes()
    assert batch(QUESTIONS | {"urgent": NOUL["q"]}) == [["team", "urgent"]] * 12
    assert Path(f"{output_path}.backup").read_bytes() == previous_content


def test_update_rejects_wrong_input_without_losing_answers(batch, output_path):
    (source := output_path.with_name("tickets.csv")).write_text("text\n" + "".join(f"Other {n}\n" for n in range(12)))
    with pytest.raises(JevError, match="rows that are not in the input"):
        batch()
    shutil.copy(V3 / source.name, source)
    assert batch() == []


def test_run_record_upgrades_label_column_to_list(output_path):
    path = Path(f"{output_path}.run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"label_column": "truth"}))
    metadata = run_record.build_run_metadata(
        "", InputOptions(questions=QUESTIONS, label_columns={"team": "Truth"}), None, None
    )
    assert run_record.find_changed_keys(run_record.read_record(output_path), metadata) == ["input"]
