import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from jev_gguf.errors import JevError, UnavailableError
from jev_gguf.offline.batch.output import paths
from jev_gguf.offline.batch.review import Reviewer
from jev_gguf.offline.inputs.rows import Windowing
from jev_gguf.schema.calibration import compute_question_key
from jev_gguf.schema.request import parse_questions
from tests.helpers import COMMAND, NOUL, encode_image, generate_text, make_data_url, make_test_image, wait_until
from tests.offline.inputs.helpers import build_pdf, read_output_rows

TEXT_FORMATS = pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
ALL_FORMATS = pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.xlsx"])


@pytest.fixture
def verified_update(batch, backend, tmp_path):
    """Run an update, compare its output with that of a fresh run, and return the update's requests."""

    def run_verified_update(source, output_path, **options):
        counts = batch(source, output_path, updating=True, **options)
        requests = list(backend.requests)
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        assert batch(source, fresh_path := tmp_path / "fresh" / output_path.name, **options) == counts
        is_workbook = output_path.suffix == ".xlsx"  # a workbook contains its creation time
        assert read_output_rows(output_path) == read_output_rows(fresh_path)
        for suffix in (".rows", ".digests") if is_workbook else ("", ".run.json", ".digests"):
            assert Path(f"{output_path}{suffix}").read_bytes() == Path(f"{fresh_path}{suffix}").read_bytes()
        assert not list(output_path.parent.glob(".*"))
        return requests

    return run_verified_update


def write_table(path, *texts):
    path.write_text("text,owner\n" + "".join(f"{text},={text[:1]}\n" for text in texts))
    return path


def write_scans(tmp_path, image_count):
    (directory := tmp_path / "scans").mkdir()
    for n in range(image_count):
        make_test_image(n).save(directory / f"{2 * n}.png")
    return directory


def list_states(requests):
    return [body["state"] for body in requests]


@pytest.mark.slow
def test_update_requests_only_added_file(tmp_path, batch, verified_update):
    directory, output_path = write_scans(tmp_path, 50), tmp_path / "out.csv"
    batch(directory, output_path, questions=NOUL)
    (directory / "41.png").write_bytes(new_image := encode_image(make_test_image(99)))
    with pytest.raises(JevError, match="pass --update"):
        batch(directory, output_path, questions=NOUL)
    assert [body["images"] for body in verified_update(directory, output_path, questions=NOUL)] == [[new_image]]


@ALL_FORMATS
def test_update_reuses_moved_rows_and_computes_new_changed_and_failed_rows(tmp_path, verified_update, backend, name):
    source, output_path = write_table(tmp_path / "in.csv", "late", "lost", "", "paid", "gone"), tmp_path / name
    assert list_states(verified_update(source, output_path)) == ["late", "lost", "paid", "gone"]
    assert verified_update(source, output_path) == []
    write_table(source, "new", "paid", "late", "lost again", "mended")
    assert list_states(verified_update(source, output_path)) == ["new", "lost again", "mended"]
    assert verified_update(source, output_path, keep=("owner",), reviewer=Reviewer(0.6)) == []
    assert verified_update(source, output_path) == []


def test_update_recomputes_failed_row_and_changed_image(tmp_path, model_dir, verified_update, backend):
    (source := tmp_path / "in.csv").write_text("id,images\n1,a.png\n2,b.png\n3,c.png\n")
    make_test_image(1).save(tmp_path / "a.png")
    make_test_image(2).save(tmp_path / "b.png")
    submit = backend.submit
    backend.submit = lambda body, **options: submit(body | {"images": [tmp_path / body["images"][0]]}, **options)
    options = {"media_root": tmp_path, "media_allowed": True}
    assert len(verified_update(source, output_path := tmp_path / "out.csv", **options)) == 3
    assert [body["images"][0].name for body in verified_update(source, output_path, **options)] == ["c.png"]
    for name in ("b.png", "c.png"):
        make_test_image(name).save(tmp_path / name)
    assert [body["images"][0].name for body in verified_update(source, output_path, **options)] == ["b.png", "c.png"]


def list_question_ids(requests):
    return [list(body["questions"]) for body in requests]


@ALL_FORMATS
def test_update_requests_only_new_or_changed_question(tmp_path, verified_update, questions, name):
    source, output_path = write_table(tmp_path / "in.csv", "late", "lost"), tmp_path / name
    verified_update(source, output_path)
    write_table(source, "late", "paid", "lost")
    extended_questions = NOUL | questions
    requests = verified_update(source, output_path, questions=extended_questions)
    assert list_question_ids(requests) == [["q"], list(extended_questions), ["q"]]
    extended_questions["team"] = extended_questions["team"] | {"criteria": ["shipping", "billing"]}
    assert list_question_ids(verified_update(source, output_path, questions=extended_questions)) == [["team"]] * 3
    reduced_questions = {"mood": extended_questions["mood"], "team": extended_questions["team"]}
    assert verified_update(source, output_path, questions=reduced_questions) == []


def test_update_reuses_answers_from_output_and_interrupted_update(tmp_path, batch, verified_update, backend, questions):
    batch(source := write_table(tmp_path / "in.csv", "a", "b", "c"), output_path := tmp_path / "out.csv")
    backend.fail_after = 2
    changed_questions = {"team": questions["team"], "urgent": NOUL["q"], "q": NOUL["q"]}
    with pytest.raises(UnavailableError):
        batch(source, output_path, updating=True, questions=changed_questions)
    assert list_states(verified_update(source, output_path, questions=questions | NOUL)) == ["c"]


def test_update_preserves_answers_if_new_question_fails(tmp_path, batch, questions):
    batch(source := write_table(tmp_path / "in.csv", "a", "b"), output_path := tmp_path / "out.csv")
    previous_content = output_path.read_bytes()
    oversized_question = {"q": {"type": "noul", "instructions": "1 " * 40_000}}
    with pytest.raises(JevError, match="errors would replace 2"):
        batch(source, output_path, updating=True, questions=questions | oversized_question)
    assert output_path.read_bytes() == previous_content


def test_update_requires_allow_loss_to_drop_most_questions(tmp_path, batch, backend):
    batch(source := write_table(tmp_path / "in.csv", "a"), output_path := tmp_path / "out.csv")
    with pytest.raises(JevError, match=r"3 of the 3 questions.*--allow-loss"):
        batch(source, output_path, updating=True, questions=NOUL)
    assert backend.requests == []
    batch(source, output_path, updating=True, questions=NOUL, allow_loss=True)
    assert list(read_output_rows(output_path)[0]) == ["id", "q.noul", "error"]


def test_update_recomputes_answers_affected_by_learned_file_or_model(tmp_path, batch, backend, questions):
    batch(source := write_table(tmp_path / "in.csv", *"abcdefghij"), output_path := tmp_path / "out.csv")
    base_identity = replace(backend.identity, readout_fingerprints={})
    team_key = compute_question_key(parse_questions(questions)[0])
    for digest in ("first", "second", None):
        backend.identity = (
            replace(base_identity, fingerprint=digest, learned_digests={team_key: digest}) if digest else base_identity
        )
        with pytest.raises(JevError, match=r"the model or its settings have changed.*pass --update"):
            batch(source, output_path)
        batch(source, output_path, updating=True)
        assert list_question_ids(backend.requests) == [["team"]] * 10
    previous_content = output_path.read_bytes()
    assert not list(tmp_path.glob("*backup*"))
    backend.identity = replace(base_identity, fingerprint="f", base_fingerprint="f", checksum="c")
    batch(source, output_path, updating=True)
    assert list_question_ids(backend.requests) == [list(questions)] * 10
    assert (tmp_path / "out.csv.backup").read_bytes() == previous_content


def test_update_prefers_learned_file_to_recorded_readout(tmp_path, batch, backend, questions):
    batch(source := write_table(tmp_path / "in.csv", "a"), output_path := tmp_path / "out.csv")
    backend.identity = replace(
        backend.identity,
        fingerprint="learned",
        base_fingerprint="names",
        readout_fingerprints={"letters": backend.identity.fingerprint, "names": "learned"},
        learned_digests={"key": "digest"},
    )
    batch(source, output_path, updating=True)
    assert list_question_ids(backend.requests) == [list(questions)]


def test_update_requests_only_new_row_question_unless_media_is_positioned(tmp_path, verified_update):
    rows = [{"state": "a"}, {"state": "<image:1>", "media": [make_data_url(make_test_image(1))]}]
    for questions in (NOUL, NOUL | {"new": {"type": "noul", "instructions": "New?"}}):
        lines = (json.dumps(row | {"questions": questions}) for row in rows)
        (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
        requests = verified_update(source, tmp_path / "out.jsonl", questions=None)
    assert list_question_ids(requests) == [["new"], ["q", "new"]]


@ALL_FORMATS
@pytest.mark.parametrize("combine", [None, "any"])
def test_update_preserves_window_text_with_new_question(tmp_path, verified_update, name, combine):
    (source := tmp_path / "a.txt").write_text(text := f"={generate_text(1, 40)}")
    options = {"windows": Windowing(tokens=60), "combine": combine, "keep_text": True}
    verified_update(source, output_path := tmp_path / name, questions=NOUL, **options)
    requests = verified_update(source, output_path, questions=NOUL | {"new": {"type": "noul"}}, **options)
    assert len(requests) > 1
    assert list_question_ids(requests) == [["new"]] * len(requests)
    for row in read_output_rows(output_path):
        flat_row = row | {f"q.{key}": value for key, value in row.get("answers", {}).get("q", {}).items()}
        window, copied_text = (flat_row["q.window"], flat_row["q.text"]) if combine else (row["id"], row["text"])
        start, end = map(int, window.partition("=")[2].split(","))
        assert copied_text == ("'" if name == "out.csv" and not start else "") + text[start:end]


def test_update_adds_columns_for_new_row_questions(tmp_path, verified_update):
    choice = {"=c": {"type": "choice", "criteria": ["-x", "", 'y,\n"z"']}}
    rows = [{"state": "a", "questions": choice}, {"state": "b", "questions": NOUL}]
    (source := tmp_path / "in.jsonl").write_text(json.dumps(rows[0]))
    verified_update(source, output_path := tmp_path / "out.csv", questions=None)
    source.write_text("\n".join(map(json.dumps, rows[::-1])))
    assert list_states(verified_update(source, output_path, questions=None)) == ["b"]


@TEXT_FORMATS
@pytest.mark.parametrize("combine", [None, "mean"])
def test_update_reuses_windows_and_pages(tmp_path, verified_update, name, combine):
    (directory := tmp_path / "in").mkdir()
    (directory / "a.txt").write_text(text := "".join(f"{generate_text(n, 12)}.\n\n" for n in range(6)))
    (directory / "b.pdf").write_bytes(build_pdf(["Late"], ["Lost"]))
    options = {"windows": Windowing(tokens=60), "combine": combine, "questions": NOUL}
    verified_update(directory, output_path := tmp_path / name, **options)
    (directory / "a.txt").write_text(text + "One more line.")
    requested_text = "".join(list_states(verified_update(directory, output_path, **options)))
    if combine:
        assert requested_text == text + "One more line."
    else:
        assert requested_text.endswith("One more line.")
        assert len(requested_text) < len(text)
    (directory / "b.pdf").rename(directory / "c.pdf")
    assert len(verified_update(directory, output_path, **options)) == (2 if combine else 0)


@ALL_FORMATS
def test_interrupted_update_preserves_output_and_resumes(tmp_path, batch, verified_update, backend, name):
    batch(source := write_table(tmp_path / "in.csv", "a", "b"), output_path := tmp_path / name)
    previous_content = output_path.read_bytes()
    for texts, remaining_texts in (("cadeb", "e"), ("fgh", "hi")):
        write_table(source, *texts)
        backend.fail_after = 2
        with pytest.raises(UnavailableError):
            batch(source, output_path, updating=True)
        assert output_path.read_bytes() == previous_content
        if remaining_texts == "hi":  # the staging file is from a different input, but its answers are still reusable
            write_table(source, *"hgifa")
        assert list_states(verified_update(source, output_path)) == list(remaining_texts)
        previous_content = output_path.read_bytes()


def test_killed_update_preserves_output(tmp_path, server, questions_file):
    source, output_path = write_table(tmp_path / "in.csv", "a", "b"), tmp_path / "out.csv"
    flags = ["--questions", questions_file, "--url", server.url, "--out", output_path, "--update"]
    command = [*COMMAND, "batch", source, *flags]
    subprocess.run(command, check=True)
    previous_content, staging_path = output_path.read_bytes(), paths.get_staging_path(output_path)
    write_table(source, *(f"row {n}" for n in range(5000)))
    with subprocess.Popen(command) as process:
        wait_until(lambda: staging_path.exists() and staging_path.read_bytes().count(b"\n") > 3)
        process.kill()
    assert output_path.read_bytes() == previous_content


def test_update_does_not_treat_deleted_staging_file_as_committed(tmp_path, batch, verified_update, backend):
    batch(source := write_table(tmp_path / "in.csv", "a", "b"), output_path := tmp_path / "out.csv")
    write_table(source, "c", "d", "e")
    backend.fail_after = 2
    with pytest.raises(UnavailableError):
        batch(source, output_path, updating=True)
    paths.get_staging_path(output_path).unlink()
    with pytest.raises(JevError, match="the input has changed"):
        batch(source, output_path)
    assert list_states(verified_update(source, output_path)) == ["c", "d", "e"]


def test_update_commits_when_files_arrive_during_run(tmp_path, batch, verified_update, backend, caplog):
    batch(directory := write_scans(tmp_path, 1), output_path := tmp_path / "out.csv")
    make_test_image(7).save(directory / "7.png")
    submit = backend.submit
    backend.submit = lambda *args, **options: make_test_image(8).save(directory / "8.png") or submit(*args, **options)
    assert batch(directory, output_path, updating=True) == (2, 0)
    assert "the next --update will process the changes" in caplog.text
    del backend.submit
    assert len(verified_update(directory, output_path)) == 1


@pytest.mark.parametrize("failing_function", ["copyfile", "move"])
def test_next_run_completes_interrupted_commit(tmp_path, batch, backend, monkeypatch, failing_function):
    batch(source := write_table(tmp_path / "in.csv", "a"), output_path := tmp_path / "out.csv")
    write_table(source, "b", "a")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(shutil, failing_function, None)
        batch(source, output_path, updating=True)
    for updating in (False, True):
        assert (batch(source, output_path, updating=updating), backend.requests) == ((2, 0), [])


@TEXT_FORMATS
def test_update_rejects_changed_flags_and_modified_output(tmp_path, batch, name):
    batch(source := write_table(tmp_path / "in.csv", "a", "b"), output_path := tmp_path / name)
    write_table(source, "a", "b", "c")
    with pytest.raises(JevError, match=r"cannot update.*--column has changed"):
        batch(source, output_path, updating=True, columns=("owner",))
    *lines, first, second = output_path.read_bytes().splitlines(keepends=True)
    for edited_lines in (
        [*lines, second, first],
        [*lines, first, second.replace(b"0.", b"1.")],
        [*lines, first, second, b"note\n"],
        [*lines, first, second, first],
        [*lines, first, second.replace(b"0.", b"1.").rstrip()],
    ):
        output_path.write_bytes(b"".join(edited_lines))
        with pytest.raises(JevError, match="differs from what this batch wrote"):
            batch(source, output_path, updating=True)
        assert output_path.read_bytes() == b"".join(edited_lines)


@ALL_FORMATS
def test_update_recomputes_output_without_digests(tmp_path, batch, verified_update, name):
    batch(directory := write_scans(tmp_path, 3), output_path := tmp_path / name)
    Path(f"{output_path}.digests").unlink()
    assert len(verified_update(directory, output_path)) == 3


@TEXT_FORMATS
def test_resume_repairs_truncated_digests(tmp_path, batch, name):
    batch(source := write_table(tmp_path / "in.csv", "a", "b", "c"), output_path := tmp_path / name)
    complete_content = (digests_path := Path(f"{output_path}.digests")).read_bytes()
    record_digests = [line.split()[1] for line in complete_content.splitlines()]
    for length in (0, 10, 40, len(complete_content) - 70):
        digests_path.write_bytes(complete_content[:length] + b"\0" * 9)
        batch(source, output_path)
        assert [line.split()[1] for line in digests_path.read_bytes().splitlines()] == record_digests
    digests_path.write_bytes(complete_content.replace(b"version 2", b"version 3"))
    with pytest.raises(JevError, match="upgrade jev-gguf"):
        batch(source, output_path, updating=True)


def test_update_preserves_symlink_and_permissions(tmp_path, batch):
    (output_path := tmp_path / "out.csv").symlink_to(target := tmp_path / "target.csv")
    batch(source := write_table(tmp_path / "in.csv", "a"), output_path)
    target.chmod(0o600)
    batch(write_table(source, "a", "b"), output_path, updating=True)
    assert (output_path.is_symlink(), len(read_output_rows(target)), target.stat().st_mode & 0o777) == (True, 2, 0o600)


def test_keep_writes_values_after_id_as_text(tmp_path, batch):
    rows = [{"text": "a", "error": "=1+1", "tags": ["x"]}, {"text": "", "error": 7}]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in ("out.csv", "out.jsonl") * 2:
        assert batch(source, tmp_path / name, questions=NOUL, keep=("error", "tags")) == (2, 1)
    assert [list(row.values())[:3] for row in read_output_rows(tmp_path / "out.csv")] == [
        ["1", "'=1+1", '["x"]'],
        ["2", "7", ""],
    ]
    first, second = read_output_rows(tmp_path / "out.jsonl")
    assert (list(first), first["input.error"]) == (["id", "input.error", "tags", "answers"], "=1+1")
    assert (second["input.error"], second["tags"]) == (7, None)
    with pytest.raises(JevError, match="check --keep"):
        batch(source, tmp_path / "other.csv", keep=("owner",))
