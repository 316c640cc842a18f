"""Batches with version 1 run records, as previous releases wrote them."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from jev_gguf.api.questions_file import load_questions
from jev_gguf.errors import JevError
from jev_gguf.offline.backends.base import BackendConfig
from jev_gguf.offline.batch.review import Reviewer
from jev_gguf.offline.batch.run import run_batch
from jev_gguf.offline.inputs.rows import InputOptions, Windowing
from tests.helpers import make_test_image
from tests.offline.inputs.helpers import RecordingBackend, read_output_rows

PAGES = ["a.png", "b.pdf#page=1", "b.pdf#page=2", "d.png"]
LETTERS_OPTIONS = {"windows": Windowing(tokens=40), "combine": "any", "reviewer": Reviewer(0.6)}


@pytest.fixture
def working_directory(tmp_path):
    for release in ("v1", "v2"):
        shutil.copytree(Path(__file__).with_name(release), tmp_path / release, ignore=shutil.ignore_patterns("cache"))
    return tmp_path


@pytest.fixture
def batch(working_directory, local_backend):
    """Run a batch and return its requests. The fingerprint is faked; test_v1 and test_v2 verify real ones."""

    def run_in_process(source, output_path, *, updating=False, combine=None, reviewer=None, **input_options):
        source, output_path = working_directory / source, working_directory / output_path
        backend = RecordingBackend(local_backend)
        fingerprint = json.loads(Path(f"{output_path}.run.json").read_text())["fingerprint"]
        backend.identity = replace(backend.identity, fingerprint=fingerprint, base_fingerprint=fingerprint)
        options = InputOptions(questions=load_questions(source.with_name("questions.json")), **input_options)
        backend_config = BackendConfig(lambda: nullcontext(backend), 2)
        run_batch(source, options, output_path, backend_config, reviewer, combine=combine, updating=updating)
        return backend.requests

    return run_in_process


def drop_last_row(output_path):
    remaining_content = b"".join(output_path.read_bytes().splitlines(keepends=True)[:-1])
    output_path.write_bytes(remaining_content)
    return remaining_content


def read_row_ids(output_path):
    return [row["id"] for row in read_output_rows(output_path)]


def test_v1_resume_skips_text_files_that_release_did_not_read(working_directory, batch):
    remaining_content = drop_last_row(output_path := working_directory / "v1/scans.csv")
    assert len(batch("v1/scans", "v1/scans.csv")) == 1
    assert output_path.read_bytes().startswith(remaining_content)
    assert read_row_ids(output_path) == PAGES


def test_v1_update_adds_text_files_backs_up_output_and_writes_v3_record(working_directory, batch):
    previous_content = (output_path := working_directory / "v1/scans.csv").read_bytes()
    assert len(batch("v1/scans", "v1/scans.csv", updating=True)) == 5
    assert read_row_ids(output_path) == sorted([*PAGES, "c.txt"])
    assert (working_directory / "v1/scans.csv.backup").read_bytes() == previous_content
    assert json.loads(Path(f"{output_path}.run.json").read_text())["version"] == 3
    assert batch("v1/scans", "v1/scans.csv", updating=True) == []


def test_v1_resume_rejects_changed_directory(working_directory, batch):
    make_test_image(9).save(working_directory / "v1/scans/a.png")
    with pytest.raises(JevError, match="the input has changed"):
        batch("v1/scans", "v1/scans.csv")


def test_v1_resume_continues_reading_document_as_table(working_directory, batch):
    drop_last_row(output_path := working_directory / "v1/report.jsonl")
    assert [body["state"] for body in batch("v1/report.md", "v1/report.jsonl")] == ["lost"]
    assert [body["state"] for body in batch("v1/report.md", "v1/report.jsonl", updating=True)] == ["late"]
    assert read_row_ids(output_path) == ["1", "2"]


def test_v2_resume_supports_windows_thresholds_and_digests(working_directory, batch):
    remaining_content = drop_last_row(output_path := working_directory / "v2/letters.csv")
    with pytest.raises(JevError, match="--combine has changed"):
        batch("v2/letters", "v2/letters.csv", **LETTERS_OPTIONS | {"combine": "mean"})
    requests = batch("v2/letters", "v2/letters.csv", **LETTERS_OPTIONS)
    assert "".join(body["state"] for body in requests) == (working_directory / "v2/letters/2.txt").read_text()
    assert output_path.read_bytes().startswith(remaining_content)


def test_v2_update_reuses_answers_by_digest(working_directory, batch):
    previous_content = (output_path := working_directory / "v2/letters.csv").read_bytes()
    (working_directory / "v2/letters/3.txt").write_text("A new letter.")
    requests = batch("v2/letters", "v2/letters.csv", updating=True, **LETTERS_OPTIONS)
    assert [body["state"] for body in requests] == ["A new letter."]
    assert output_path.read_bytes().startswith(previous_content)


def test_v2_update_recomputes_combined_answers_from_overlapping_windows(working_directory, batch):
    """Version 1 digests do not depend on the overlap, so editing the run record simulates a run with --overlap."""
    record = json.loads((path := working_directory / "v2/letters.csv.run.json").read_text())
    record["windows"]["overlap_tokens"] = 10
    path.write_text(json.dumps(record))
    drop_last_row(output_path := working_directory / "v2/letters.csv")
    flags = LETTERS_OPTIONS | {"windows": Windowing(tokens=40, overlap_tokens=10)}
    with pytest.raises(JevError, match="Pass --update"):
        batch("v2/letters", "v2/letters.csv", **flags)
    requests = batch("v2/letters", "v2/letters.csv", updating=True, **flags)
    assert (working_directory / "v2/letters/0.txt").read_text().startswith(requests[0]["state"])
    assert read_row_ids(output_path) == ["0.txt", "1.txt", "2.txt"]
