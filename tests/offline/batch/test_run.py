import json
import random
import tracemalloc
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jev_gguf.errors import JevError, ModelError, OverloadedError, UnavailableError
from jev_gguf.offline.backends.base import BackendConfig
from jev_gguf.offline.batch.output import writer
from jev_gguf.offline.batch.run import run_batch
from jev_gguf.offline.inputs.rows import InputOptions
from tests.helpers import NOUL
from tests.offline.inputs.helpers import read_output_rows


@pytest.fixture
def ticket_batch(local_backend, tickets, questions):
    def run_in_process(output_path, source=tickets, backend=local_backend, **input_options):
        backend_config = BackendConfig(lambda: nullcontext(backend), 4)
        return run_batch(source, InputOptions(**{"questions": questions} | input_options), output_path, backend_config)

    return run_in_process


def make_fake_backend(backend, submit=None, **identity):
    return SimpleNamespace(identity=replace(backend.identity, **identity), submit=submit or backend.submit)


def test_batch_writes_answers_in_input_order_in_both_formats(ticket_batch, tmp_path, decider, questions):
    assert ticket_batch(tmp_path / "out.jsonl") == ticket_batch(tmp_path / "out.csv") == (12, 1)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    csv_rows = read_output_rows(tmp_path / "out.csv")
    assert [row["id"] for row in lines] == [row["id"] for row in csv_rows] == [f't{n}\n"é"' for n in range(1, 13)]
    assert lines[4]["error"]["message"] == csv_rows[4]["error"] == "line 10 has nothing in text"

    answers = decider.decide("Parcel 12 is late", questions)["answers"]
    assert lines[-1]["answers"] == answers
    assert csv_rows[-1]["team.choice"] == answers["team"]["choice"]
    assert float(csv_rows[-1]["team.p.shipping"]) == answers["team"]["probabilities"]["shipping"]
    assert float(csv_rows[-1]["urgent.noul"]) == answers["urgent"]["noul"]
    assert float(csv_rows[-1]["mood.p.1"]) == answers["mood"]["probabilities"]["1"]


def test_csv_output_covers_all_questions_and_escapes_formulas(ticket_batch, tmp_path):
    requests = [
        {"id": "=1+1", "state": "a", "questions": {"@q": {"type": "choice", "criteria": ["-x", "+y"]}}},
        {"id": " \t=cmd", "state": "b", "questions": {"n": {"type": "noul"}}},
        {"id": -3, "state": "c", "questions": {"n": {"type": "box"}}},
        {"id": "\ud800", "state": "d", "questions": {"n": {"type": "noul"}}},
    ]
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(map(json.dumps, requests)))
    for _ in range(2):
        assert ticket_batch(tmp_path / "out.csv", source, questions=None) == (4, 1)
    csv_rows = read_output_rows(tmp_path / "out.csv")
    assert list(csv_rows[0]) == ["id", "'@q.choice", "'@q.confidence", "'@q.p.-x", "'@q.p.+y", "n.noul", "error"]
    assert [row["id"] for row in csv_rows] == ["'=1+1", "' \t'=cmd", "-3", "\\ud800"]
    assert csv_rows[0]["'@q.choice"] in ("'-x", "'+y")
    assert [bool(row["n.noul"]) for row in csv_rows] == [False, True, False, True]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_resume_completes_output_truncated_at_any_byte(ticket_batch, tmp_path, name):
    output_path = tmp_path / name
    ticket_batch(output_path)
    complete_content = output_path.read_bytes()
    rng = random.Random(name)
    mid_character_offset = complete_content.index("é".encode()) + 1
    for length in [
        0,
        3,
        mid_character_offset,
        complete_content.index(b"\n") + 1,
        len(complete_content) - 1,
        *rng.sample(range(len(complete_content)), 5),
    ]:
        output_path.write_bytes(complete_content[:length] + b"\0" * rng.choice([0, 40]))
        assert ticket_batch(output_path) == (12, 1)
        assert output_path.read_bytes() == complete_content, length


def test_resume_after_outage_skips_completed_rows(ticket_batch, tmp_path, local_backend):
    submitted_states = []

    def submit_request(body, **options):
        submitted_states.append(body["state"])
        if len(submitted_states) == 8:
            future = Future()
            future.set_exception(UnavailableError("the engine has failed"))
            return future
        return local_backend.submit(body, **options)

    with pytest.raises(UnavailableError):
        ticket_batch(tmp_path / "out.jsonl", backend=make_fake_backend(local_backend, submit=submit_request))
    first_run_count = len(submitted_states)
    backend = make_fake_backend(local_backend, submit=submit_request)
    assert ticket_batch(tmp_path / "out.jsonl", backend=backend) == (12, 1)
    assert submitted_states[first_run_count:] == [f"Parcel {n} is late" for n in range(9, 13)]


def test_resume_rejects_changed_input_questions_or_model(ticket_batch, tmp_path, tickets, local_backend):
    output_path = tmp_path / "out.jsonl"
    ticket_batch(output_path)
    output_path.write_bytes(partial_content := output_path.read_bytes()[:700])
    with pytest.raises(JevError, match="the questions have changed"):
        ticket_batch(output_path, questions={"q": {"type": "noul"}})
    with pytest.raises(JevError, match="--column"):
        ticket_batch(output_path, columns=("id",))
    other_backend = make_fake_backend(local_backend, fingerprint="other", readout_fingerprints={})
    with pytest.raises(JevError, match="the model"):
        ticket_batch(output_path, backend=other_backend)
    tickets.write_bytes(tickets.read_bytes().replace(b"12 is late", b"12 is lost"))
    with pytest.raises(JevError, match="the input has changed"):
        ticket_batch(output_path)
    assert output_path.read_bytes() == partial_content
    output_path.unlink()
    assert ticket_batch(output_path) == (12, 1)


def test_batch_does_not_modify_unrelated_files(ticket_batch, tmp_path, tickets):
    with pytest.raises(JevError, match="move the file"):
        ticket_batch(tickets)
    output_path, record_path = tmp_path / "out.jsonl", tmp_path / "out.jsonl.run.json"
    ticket_batch(output_path)
    lines = output_path.read_bytes().splitlines(keepends=True)
    for content in (b"my notes", b"".join(lines[::-1]), b"".join(lines + lines[:1]), lines[0][:30] + b"\n"):
        output_path.write_bytes(content)
        with pytest.raises(JevError, match="differs from what this batch wrote"):
            ticket_batch(output_path)
        assert output_path.read_bytes() == content
    for content, error_message in (
        (json.dumps(json.loads(record_path.read_text()) | {"version": 4}), "upgrade"),
        ("x", "not valid"),
    ):
        record_path.write_text(content)
        with pytest.raises(JevError, match=error_message):
            ticket_batch(output_path)
        assert record_path.read_text() == content


def test_batch_rejects_concurrent_writer(ticket_batch, tmp_path, local_backend):
    def submit_request(body, **options):
        with pytest.raises(JevError, match="another run is writing"):
            ticket_batch(tmp_path / "out.csv")
        return local_backend.submit(body, **options)

    backend = make_fake_backend(local_backend, submit=submit_request)
    assert ticket_batch(tmp_path / "out.csv", backend=backend) == (12, 1)


def test_batch_reports_input_modified_during_run(ticket_batch, tmp_path, tickets, local_backend):
    edited_content = tickets.read_bytes().replace(b"late", b"lost")

    def submit_request(body, **options):
        tickets.write_bytes(edited_content)
        return local_backend.submit(body, **options)

    with pytest.raises(JevError, match="changed during the run"):
        ticket_batch(tmp_path / "out.csv", backend=make_fake_backend(local_backend, submit=submit_request))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.slow
def test_batch_memory_is_independent_of_row_count(ticket_batch, tmp_path, local_backend, suffix):
    """One real answer is reused, so that thousands of rows run quickly and only the batch's memory is measured."""
    completed_future = local_backend.submit({"state": "late", "questions": NOUL})
    completed_future.result()
    fake_backend = make_fake_backend(local_backend, submit=lambda *_, **__: completed_future)

    def measure_peak_memory(row_count):
        source, output_path = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
        output_path.unlink(missing_ok=True)
        source.write_text("text\n" * (suffix == ".csv") + "".join(f'"{n} {"late " * 10}"\n' for n in range(row_count)))
        tracemalloc.start()
        try:
            for _ in ("write", "resume"):
                assert ticket_batch(output_path, source, fake_backend, questions=NOUL) == (row_count, 0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    baseline_bytes = measure_peak_memory(1000)  # fewer rows would not fill the interpreter's bounded caches
    # tracemalloc covers the process, so other tests' threads can inflate one attempt. Real growth would show in both.
    assert any(measure_peak_memory(10_000) < baseline_bytes + 50_000 for _ in range(2))  # under 6 bytes per row


def make_failing_backend(backend, get_error):
    """Return a backend that fails with `get_error(state)` unless that is None."""

    def submit_request(body, **options):
        if (error := get_error(body["state"])) is None:
            return backend.submit(body, **options)
        future = Future()
        future.set_exception(error)
        return future

    return make_fake_backend(backend, submit=submit_request)


@pytest.mark.parametrize("error", [ModelError("not finite"), ZeroDivisionError("not finite")])
def test_failure_becomes_error_row_only_if_probe_succeeds(ticket_batch, tmp_path, local_backend, error):
    output_path = tmp_path / "out.csv"
    with pytest.raises(type(error)):
        ticket_batch(output_path, backend=make_failing_backend(local_backend, lambda _: error))
    assert read_output_rows(output_path) == []
    backend = make_failing_backend(local_backend, {"Parcel 3 is late": error}.get)
    assert ticket_batch(output_path, backend=backend) == (12, 2)
    assert read_output_rows(output_path)[2]["error"].endswith("only on this row: not finite")


def test_batch_retries_row_after_overload(ticket_batch, tmp_path, local_backend):
    pending_errors = {"Parcel 3 is late": OverloadedError("too many images are waiting")}
    backend = make_failing_backend(local_backend, lambda state: pending_errors.pop(state, None))
    ticket_batch(tmp_path / "out.csv", backend=backend)
    ticket_batch(tmp_path / "expected.csv")
    assert read_output_rows(tmp_path / "out.csv") == read_output_rows(tmp_path / "expected.csv")


def test_resume_accepts_explicit_default_state_column(ticket_batch, tmp_path):
    (source := tmp_path / "in.csv").write_text("id,state\n1,late\n2,lost\n")
    ticket_batch(output_path := tmp_path / "out.jsonl", source)
    complete_content = output_path.read_bytes()
    output_path.write_bytes(complete_content[: complete_content.index(b"\n") + 1])
    for flag, value in (("header_line", 1), ("media_columns", ("id",)), ("label_columns", {"team": "truth"})):
        with pytest.raises(JevError, match=f"--{flag.replace('_', '-').removesuffix('s')} has changed"):
            ticket_batch(output_path, source, **{flag: value})
    assert ticket_batch(output_path, source, columns=("State",)) == (2, 0)
    assert output_path.read_bytes() == complete_content


def test_resume_reads_each_digest_entry_once(ticket_batch, tmp_path, monkeypatch):
    ticket_batch(output_path := tmp_path / "out.csv")
    read_entries, read_digests = [], writer.read_digests
    monkeypatch.setattr(
        writer, "read_digests", lambda path: (read_entries.append(entry) or entry for entry in read_digests(path))
    )
    ticket_batch(output_path)
    assert len(read_entries) == 13
