"""A user's edits to a workbook survive updates."""

import json
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.comments import Comment
from openpyxl.styles import PatternFill
from openpyxl.worksheet.table import Table

from jev_gguf.errors import JevError
from jev_gguf.offline.batch.review import Reviewer
from jev_gguf.offline.batch.workbook import output
from jev_gguf.offline.batch.workbook.merge import REMOVED_ROW_MESSAGE
from tests.helpers import DATA_DIRECTORY, NOUL
from tests.offline.inputs.helpers import read_output_rows

LIBREOFFICE_DIRECTORY = DATA_DIRECTORY / "workbook"
TWO_QUESTIONS = NOUL | {"team": {"type": "choice", "criteria": ["billing", "shipping"]}}


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.xlsx"


@pytest.fixture
def update(batch, tmp_path, output_path):
    """Run an update. Each of `rows` is "id,text", or only the text."""

    def run_update(*rows, destination=output_path, questions=NOUL, **options):
        (source := tmp_path / "in.csv").write_text("\n".join(["id,text" if "," in rows[0] else "text", *rows]))
        batch(source, destination, updating=True, questions=questions, keep=("text",), **options)
        return read_output_rows(destination)

    return run_update


@contextmanager
def edit_sheet(output_path):
    workbook = openpyxl.load_workbook(output_path)
    yield workbook["answers"]
    workbook.save(output_path)


def add_column(sheet, header, *values, column=None):
    column = column or sheet.max_column + 1
    sheet.insert_cols(column)
    for row, value in enumerate([header, *values], 1):
        sheet.cell(row, column, value)


def reverse_rows(sheet, column_count=None):
    for cells in sheet.iter_cols(min_row=2, max_col=column_count):
        for cell, value in zip(cells, [cell.value for cell in cells][::-1], strict=True):
            cell.value = value


def select_columns(rows, *headers):
    return [tuple(row[header] for header in headers) for row in rows]


def test_update_preserves_labels_and_sort_order(update, output_path, tmp_path):
    update("01,late", "02,lost", "03,paid")
    with edit_sheet(output_path) as sheet:
        add_column(sheet, "label", "yes", None, "no", column=3)
        reverse_rows(sheet)
    rows = ["00,new", "01,late again", "02,lost", "03,paid"]
    actual = update(*rows, questions=TWO_QUESTIONS)
    assert select_columns(actual, "id", "label") == [("03", "no"), ("02", None), ("01", "yes"), ("00", None)]
    assert list(actual[0])[:5] == ["id", "q.answer", "team.answer", "label", "text"]
    expected = update(*rows, questions=TWO_QUESTIONS, destination=tmp_path / "fresh.xlsx")
    assert select_columns(actual[::-1], *expected[0]) == select_columns(expected, *expected[0])
    assert list(update(*rows)[0]) == ["id", "q.answer", "label", "text", "q.noul", "jev.marks", "error"]
    assert not list(tmp_path.glob("*backup*"))


def test_update_does_not_treat_long_number_as_manual_edit(batch, output_path, tmp_path):
    def run_update(numbers):
        rows = (json.dumps({"id": index, "text": "late", "sum": number}) for index, number in enumerate(numbers))
        (source := tmp_path / "in.jsonl").write_text("\n".join(rows))
        batch(source, output_path, updating=True, questions=NOUL, keep=("sum",))
        return [row["sum"] for row in read_output_rows(output_path)]

    numbers = [-0.0, sys.float_info.max, *(n / 997 for n in range(1, 200))]
    run_update(numbers)
    with edit_sheet(output_path) as sheet:
        add_column(sheet, "note", "seen")
    assert run_update([7] * len(numbers)) == [7] * len(numbers)


def test_update_matches_notes_by_text_without_ids(update, output_path):
    update("late", "lost", "paid")
    with edit_sheet(output_path) as sheet:
        add_column(sheet, "note", "on late", "on lost", "on paid")
    assert select_columns(update("new", "paid", "late"), "id", "text", "note", "error") == [
        (3, "late", "on late", None),
        (None, "lost", "on lost", REMOVED_ROW_MESSAGE),
        (2, "paid", "on paid", None),
        (1, "new", None, None),
    ]
    assert select_columns(update("lost", "new", "paid", "late"), "id", "note", "error")[1] == (1, "on lost", None)


def test_update_distinguishes_duplicate_ids_by_text(update, output_path):
    update("1,late", "1,lost")
    with edit_sheet(output_path) as sheet:
        add_column(sheet, "note", "on late", "on lost")
        reverse_rows(sheet)
    actual = update("1,new", "1,late", "1,lost")
    assert select_columns(actual, "text", "note") == [("lost", "on lost"), ("late", "on late"), ("new", None)]


def test_update_retains_removed_row_only_with_user_content(update, output_path):
    update(*(rows := [f"{n},text {n}" for n in range(7)]))
    with edit_sheet(output_path) as sheet:
        add_column(sheet, "note", None, "call back")
        add_column(sheet, "check", *(f'=IF(B{n}="B{n}",SUM(D{n}:$D{n}),$A$1&Other!A{n})' for n in range(2, 9)))
        sheet["A4"].comment = Comment("odd", "owner")
        sheet["A5"].fill, sheet["A5"].hyperlink = PatternFill("solid", "FFFF00"), "http://example.com/3"
        sheet.row_dimensions[5].height = 50
        sheet["A9"], sheet["C9"] = "mine", "typed in"
    actual = update(*rows[3:])
    assert select_columns(actual, "id", "note", "error")[:3] == [
        ("1", "call back", REMOVED_ROW_MESSAGE),
        ("2", None, REMOVED_ROW_MESSAGE),
        ("3", None, None),
    ]
    assert select_columns(actual, "text", "q.answer")[0] == ("text 1", None)
    assert select_columns(actual, "id", "text")[6] == ("mine", "typed in")
    assert actual[2]["check"] == '=IF(B4="B5",SUM(D4:$D4),$A$1&Other!A5)'
    sheet = openpyxl.load_workbook(output_path).active
    assert (sheet["A3"].comment.text, sheet["A4"].fill.fgColor.rgb) == ("odd", "00FFFF00")
    assert (sheet["A4"].hyperlink.target, sheet["A5"].hyperlink) == ("http://example.com/3", None)
    assert (sheet.row_dimensions[4].height, sheet.row_dimensions[5].height) == (50, None)


def test_update_preserves_edited_answer_until_cleared(update, output_path, backend, caplog):
    answer = update("1,late")[0]["q.answer"]
    for edited_answer in ("no" if answer == "yes" else "yes", answer):  # also when the edit equals the model's answer
        with edit_sheet(output_path) as sheet:
            sheet["B2"] = edited_answer
        caplog.clear()
        assert update("1,late")[0]["q.answer"] == edited_answer
        assert "preserved until they are cleared: q.answer (1)" in caplog.text
    with edit_sheet(output_path) as sheet:
        sheet["B2"] = None
    caplog.clear()
    assert (update("1,late")[0]["q.answer"], caplog.text) == (answer, "")


def test_update_refreshes_older_copy_saved_over_workbook(update, output_path, backend, caplog):
    update("late", "lost")
    stale_workbook = openpyxl.load_workbook(output_path)
    expected = update("new", "late", "lost", questions=TWO_QUESTIONS, reviewer=Reviewer(0.6))
    add_column(stale_workbook.active, "note", "on late")
    stale_workbook.save(output_path)
    actual = update("new", "late", "lost", questions=TWO_QUESTIONS, reviewer=Reviewer(0.6))
    assert select_columns(actual, *expected[0]) == select_columns([*expected[1:], expected[0]], *expected[0])
    assert (actual[0]["note"], backend.requests, caplog.text) == ("on late", [], "")


def test_update_preserves_concurrent_save(update, output_path, monkeypatch):
    update("1,late")
    original_build_workbook = output.build_workbook

    def build_after_concurrent_save(*arguments):
        with edit_sheet(output_path) as sheet:
            add_column(sheet, "note", "just now")
        return original_build_workbook(*arguments)

    monkeypatch.setattr(output, "build_workbook", build_after_concurrent_save)
    assert select_columns(update("1,late", "2,lost"), "id", "note") == [("1", "just now"), ("2", None)]


def test_update_does_not_move_referenced_columns(update, output_path):
    headers = list(update("1,late")[0])
    with edit_sheet(output_path) as sheet:
        sheet.parent.create_sheet("sums")["A1"] = "=SUM(answers!D:D)"
        sheet.auto_filter.ref = None
        sheet["D3"] = total_formula = "=SUBTOTAL(109,Answers[q.noul])"
        sheet.add_table(Table(displayName="Answers", ref="A1:F3", totalsRowCount=1))
    actual = list(update("1,late", "2,lost", questions=TWO_QUESTIONS)[0])
    assert actual[:7] == [*headers, "team.answer"]
    workbook = openpyxl.load_workbook(output_path)
    table = workbook["answers"].tables["Answers"]
    assert (workbook["sums"]["A1"].value, table.ref, table.column_names) == ("=SUM(answers!D:D)", "A1:K4", actual)
    assert (workbook["answers"]["A3"].value, workbook["answers"]["D4"].value) == ("2", total_formula)
    assert select_columns(update("1,late", "2,lost"), "team.answer", "team.choice") == [(None, None)] * 3


def test_update_tolerates_heading_renamed_sheet_and_stray_format(update, batch, output_path, tmp_path):
    update("1,late")
    with edit_sheet(output_path) as sheet:
        sheet.insert_rows(1, 2)
        sheet["A1"], sheet.title = "Tickets", "March"
        sheet.merge_cells("A1:C1")
        sheet["XFD1048576"].fill = PatternFill("solid", "FFFF00")
    (source := tmp_path / "in.csv").write_text("id,text\n1,late\n2,lost")
    batch(source, output_path, updating=True, questions=NOUL)
    sheet = openpyxl.load_workbook(output_path)["March"]
    assert [sheet.cell(row, 1).value for row in range(1, 6)] == ["Tickets", None, "id", "1", "2"]


@pytest.mark.parametrize("edit", ["chart", "merged", "metadata deleted", "partially sorted"])
def test_update_backs_up_content_it_may_not_preserve(update, output_path, tmp_path, edit):
    previous_rows = update("1,late", "2,lost")
    with edit_sheet(output_path) as sheet:
        if edit == "chart":
            (chart := BarChart()).add_data(Reference(sheet, 4, 2, 4, 3))
            sheet.add_chart(chart)
        elif edit == "merged":
            sheet.merge_cells("B2:B3")
        elif edit == "metadata deleted":
            sheet.delete_cols(5)
            sheet["B2"] = "maybe"
        else:
            reverse_rows(sheet, column_count=2)
    saved_content = output_path.read_bytes()
    update("1,late", "2,lost", "3,paid")
    actual = update("1,late", "2,lost", "3,paid", "4,gone")
    assert sorted(select_columns(actual, *previous_rows[0]))[:2] == select_columns(previous_rows, *previous_rows[0])
    assert [path.read_bytes() for path in tmp_path.glob("*backup*")] == [saved_content]


def test_update_rejects_rows_without_id_or_metadata(update, output_path):
    update("late", "lost")
    with edit_sheet(output_path) as sheet:
        sheet.delete_cols(5)
    saved_content = output_path.read_bytes()
    with pytest.raises(JevError, match="row 2 has no valid cell in the hidden column"):
        update("new", "late", "lost")
    assert output_path.read_bytes() == saved_content


def test_update_rejects_newer_metadata_version(update, output_path):
    update("1,late")
    with edit_sheet(output_path) as sheet:
        sheet["E2"] = "v2 anything"
    with pytest.raises(JevError, match="upgrade jev-gguf"):
        update("1,late")


def test_update_without_changes_does_not_rewrite_workbook(update, output_path):
    update("1,late")
    with edit_sheet(output_path) as sheet:
        add_column(sheet, "note", "mine")
    saved_content = output_path.read_bytes()
    update("1,late")
    assert output_path.read_bytes() == saved_content


def test_update_restores_text_converted_by_pandas(update, output_path, caplog):
    previous_rows = update("007,=1+1", "008,#N/A")
    with edit_sheet(output_path) as sheet:  # the result of a `read_excel` and `to_excel` round trip
        sheet["A2"], sheet["A3"], sheet["C2"], sheet["C3"] = 7, 8, "=1+1", None
        add_column(sheet, "label", "yes", "no")
    expected = [previous_rows[0] | {"label": "yes"}, previous_rows[1] | {"label": "no"}]
    assert update("007,=1+1", "008,#N/A") == expected
    assert (openpyxl.load_workbook(output_path).active["C2"].data_type, caplog.text) == ("s", "")


def test_update_recognizes_workbook_saved_by_libreoffice(batch, backend, tmp_path, caplog):
    """The fixture is the output for in.xlsx, converted with `soffice --convert-to xlsx` of LibreOffice 7.4."""
    directory = shutil.copytree(LIBREOFFICE_DIRECTORY, tmp_path / "saved")
    backend.identity = replace(backend.identity, checksum="f66973b3")  # must match the run record, to avoid a backup
    options = {"questions": TWO_QUESTIONS, "keep": ("text", "sum", "when", "ok"), "updating": True}
    for name in ("answers.xlsx", "fresh.xlsx"):
        batch(directory / "in.xlsx", directory / name, **options)
    actual, expected = read_output_rows(directory / "answers.xlsx"), read_output_rows(directory / "fresh.xlsx")
    assert [list(row.items()) for row in actual] == [list(row.items()) for row in expected]
    assert (caplog.text, list(directory.glob("*backup*"))) == ("", [])
