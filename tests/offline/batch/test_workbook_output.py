"""Workbook output without user edits."""

import json
from datetime import datetime
from pathlib import Path

import openpyxl
import pytest
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from jev_gguf.errors import JevError, UnavailableError
from jev_gguf.offline.batch.review import Reviewer
from jev_gguf.offline.batch.workbook import output
from tests.helpers import NOUL
from tests.offline.inputs.helpers import read_input_rows, read_output_rows


def write_jsonl(path, *rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_workbook_has_answer_labels_before_numeric_csv_columns(tmp_path, batch, tickets):
    for name in ("out.xlsx", "out.csv"):
        assert batch(tickets, tmp_path / name, keep=("text",), reviewer=Reviewer(0.6)) == (12, 1)
    sheet_rows, csv_rows = read_output_rows(tmp_path / "out.xlsx"), read_output_rows(tmp_path / "out.csv")
    label_headers = ["team.answer", "urgent.answer", "mood.answer"]
    assert list(sheet_rows[0]) == ["id", *label_headers, *list(csv_rows[0])[1:-1], "jev.marks", "error"]
    for sheet_row, csv_row in zip(sheet_rows, csv_rows, strict=True):
        assert {name: "" if sheet_row[name] is None else str(sheet_row[name]) for name in csv_row} == csv_row
        expected_labels = [None] * 3
        if not csv_row["error"]:
            is_urgent, is_angry = sheet_row["urgent.noul"] >= 0.5, sheet_row["mood.p.1"] > 0.5
            expected_labels = [csv_row["team.choice"], "yes" if is_urgent else "no", "angry" if is_angry else "calm"]
        assert [sheet_row[name] for name in label_headers] == expected_labels


def test_workbook_stores_text_as_text(tmp_path, batch):
    texts = ["=1+1", "#N/A", "007", "1e5", "-3", "a\x01b\x1b", "a\x00b", "_x0041_", "é😀\uffff", "TRUE", "2024-03-04"]
    source = write_jsonl(tmp_path / "in.jsonl", *({"id": text, "text": "late", "=note": text} for text in texts))
    questions = {"=q": {"type": "choice", "criteria": ["=a"]}}
    batch(source, output_path := tmp_path / "out.xlsx", questions=questions, keep=("=note",))
    assert read_input_rows(output_path, columns=("=note",)) == [(text, text) for text in texts]
    for row in openpyxl.load_workbook(output_path).active.iter_rows(max_col=4):
        assert [cell.data_type for cell in row] == ["s"] * 4
        assert [cell.quotePrefix for cell in row] == [cell.value.startswith(("=", "-")) for cell in row]


def test_workbook_preserves_types_of_copied_values(tmp_path, batch):
    values = {"sum": -1.5, "paid": True, "account": 10**17, "tags": ["x"], "surrogate": "\ud800", "jev.marks": None}
    source = write_jsonl(tmp_path / "in.jsonl", {"text": "late"} | values)
    batch(source, output_path := tmp_path / "out.xlsx", keep=tuple(values))
    assert list(read_output_rows(output_path)[0].items())[4:10] == [
        *{"sum": -1.5, "paid": True, "account": str(10**17), "tags": '["x"]', "surrogate": "\\ud800"}.items(),
        ("input.jev.marks", None),
    ]


@pytest.mark.parametrize("epoch", [WINDOWS_EPOCH, MAC_EPOCH])
def test_workbook_preserves_number_and_date_formats(tmp_path, batch, epoch):
    workbook = openpyxl.Workbook()
    workbook.epoch = epoch
    workbook.active.append(["text", "due", "code", "zip"])
    workbook.active.append(["late", due := datetime(2024, 3, 4, 5, 6), 42, "01234"])
    workbook.active["C2"].number_format = "00000"
    workbook.save(source := tmp_path / "in.xlsx")
    batch(source, output_path := tmp_path / "out.xlsx", questions=NOUL, keep=("due", "code", "zip"))
    assert list(read_output_rows(output_path)[0].values())[2:5] == [due, 42, "01234"]
    assert read_input_rows(output_path, columns=("code",)) == [("1", "00042")]


@pytest.mark.parametrize("character", ["a", "😀", "\x01"])
def test_workbook_truncates_oversized_text_with_warning(tmp_path, batch, caplog, character):
    rows = [{"text": "late", "note": note} for note in (character * 40_000, "a" * 32_767)]
    source = write_jsonl(tmp_path / "in.jsonl", *rows)
    batch(source, output_path := tmp_path / "out.xlsx", questions=NOUL, keep=("note",))
    assert 32_760 < len(read_output_rows(output_path)[0]["note"].encode("utf-16-le")) // 2 <= 32_767
    (_, truncated_note), (_, complete_note) = read_input_rows(output_path, columns=("note",))
    assert truncated_note.lstrip(character) == " … [cut, as a cell holds no more]"
    assert complete_note == rows[1]["note"]
    assert "truncated in 1 rows" in caplog.text


def test_workbook_rejects_too_many_rows_before_first_request(tmp_path, batch, backend, tickets, monkeypatch):
    monkeypatch.setattr(output, "MAX_ROWS", 12)
    with pytest.raises(JevError, match=r"12 rows, which exceeds the worksheet limit of 11; --out must end with \.csv"):
        batch(tickets, tmp_path / "out.xlsx")
    assert (backend.requests, list(tmp_path.glob("out*"))) == ([], [])


def test_workbook_resumes_after_interruption_and_restarts_after_deletion(tmp_path, batch, backend, tickets):
    batch(tickets, expected_path := tmp_path / "expected.xlsx")
    for backend.fail_after in (0, 7):
        with pytest.raises(UnavailableError):
            batch(tickets, output_path := tmp_path / "out.xlsx")
    rows_path = Path(f"{output_path}.rows")
    rows_path.write_bytes(rows_path.read_bytes()[:-9])  # simulate a killed run
    batch(tickets, output_path)
    assert (len(backend.requests), read_output_rows(output_path)) == (5, read_output_rows(expected_path))
    output_path.unlink()
    assert batch(tickets, output_path, questions=NOUL) == (12, 1)
    assert list(read_output_rows(output_path)[0]) == ["id", "q.answer", "q.noul", "jev.marks", "error"]


def test_workbook_locked_by_excel_loses_no_answers(tmp_path, batch, backend, monkeypatch, caplog):
    batch(source := write_jsonl(tmp_path / "in.jsonl", "a"), output_path := tmp_path / "out.xlsx")
    previous_content = output_path.read_bytes()

    def raise_permission_error(*_):
        raise PermissionError(13, "Access is denied")

    with monkeypatch.context() as patch, pytest.raises(JevError, match="close it if it is open"):
        patch.setattr(output, "commit_file", raise_permission_error)
        batch(write_jsonl(source, "a", "b"), output_path, updating=True)
    assert (output_path.read_bytes(), list(tmp_path.glob(".*"))) == (previous_content, [])
    (tmp_path / "~$out.xlsx").touch()  # Excel's lock file, which also remains after a crash
    batch(source, output_path, updating=True)
    assert (backend.requests, len(read_output_rows(output_path))) == ([], 2)
    assert "seems to be open" in caplog.text


def test_batch_does_not_modify_unrelated_workbook(tmp_path, batch, tickets):
    workbook, output_path = openpyxl.Workbook(), tmp_path / "out.xlsx"
    workbook.active.append(["my", "figures"])
    workbook.save(output_path)
    original_content = output_path.read_bytes()
    with pytest.raises(JevError, match="move the file"):
        batch(tickets, output_path, questions=NOUL)
    output_path.unlink()
    batch(tickets, output_path, questions=NOUL)
    for content, error_message in (
        (original_content, "has no sheet with the columns"),
        (original_content[:500], "cannot be read as a workbook"),
    ):
        output_path.write_bytes(content)
        with pytest.raises(JevError, match=error_message):
            batch(tickets, output_path, questions=NOUL, updating=True)
        assert output_path.read_bytes() == content


def test_workbook_update_preserves_symlink_and_permissions(tmp_path, batch):
    (output_path := tmp_path / "out.xlsx").symlink_to(target := tmp_path / "target.xlsx")
    batch(source := write_jsonl(tmp_path / "in.jsonl", "a"), output_path)
    target.chmod(0o600)
    batch(write_jsonl(source, "a", "b"), output_path, updating=True)
    assert (output_path.is_symlink(), len(read_output_rows(target))) == (True, 2)
    assert [path.stat().st_mode & 0o777 for path in (target, Path(f"{output_path}.rows"))] == [0o600, 0o600]
