import csv
import re
from datetime import date, datetime, time, timedelta
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pytest
from openpyxl.chart import BarChart
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from jev_gguf.errors import JevError
from jev_gguf.offline.evaluation.labeled_input import open_labeled_input
from jev_gguf.offline.inputs.readers import create_reader
from jev_gguf.offline.inputs.rows import InputOptions
from jev_gguf.offline.inputs.tables import workbook, xlsx
from jev_gguf.offline.inputs.tables.cell_text import format_cell
from tests.offline.inputs.helpers import QUESTIONS, read_input_rows

TICKETS = [["id", "text"], [17, "late"], [18, "lost"]]
EXPECTED_ROWS = [("17", "late"), ("18", "lost")]
SHEET_PART = "xl/worksheets/sheet1.xml"
NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.xlsx"


def save_workbook(path, merged_ranges=(), hidden_sheets=(), **sheets):
    workbook_file = openpyxl.Workbook()
    workbook_file.remove(workbook_file.active)
    for name, rows in sheets.items():
        sheet = workbook_file.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden_sheets else "visible"
        for row in rows:
            sheet.append(row)
        for cell_range in merged_ranges:
            sheet.merge_cells(cell_range)
    workbook_file.save(path)
    return path


def rewrite_part(path, part, pattern, replacement):
    """Patch a part with XML that other programs write but openpyxl does not. A new part starts empty."""
    with ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts[part], count = re.subn(pattern, replacement, parts.get(part, ""))
    assert count
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def save_raw_cells(path, *cells):
    """Save one column of states, in rows and cells that have no `r` (position) attribute."""
    rows = "".join(f"<row>{cell}</row>" for cell in cells)
    return rewrite_part(save_workbook(path, Tickets=[["text"]]), SHEET_PART, "</sheetData>", f"{rows}</sheetData>")


def read_rows_or_error(path, **input_options):
    try:
        return read_input_rows(path, field=None, **input_options)
    except JevError as error:
        return str(error).removeprefix(str(path))


@pytest.mark.parametrize(
    ("rows", "input_options", "expected"),
    [
        (TICKETS, {}, "'late'"),
        ([["Text export", None], [None, None], *TICKETS, [None, None], *TICKETS], {}, "'lost'"),
        ([["ID ", "Text"], [None, "no id"], ["b", ' Two,\n"lines" é ']], {}, "(1, "),
        ([["id", "text"], [None, None], [3, None]], {}, "line 3 has nothing in text"),
        ([["id", "note", "note", "images"], [1, "a", "b", "x.png; y.png"]], {}, "['a', 'b']"),
        ([["text"], ["a, b; c"], ["text"]], {}, "line 3: 'text' may be a data row"),
        ([["text"], ["a, b; c"], ["text"]], {"header_line": 1}, "'a, b; c'"),
        ([["channel", "note"], ["text", "late"], ["mail", "lost"]], {}, "--header-line"),
        ([["state", "note"], ["Ohio", "it is late"]], {}, "a status or a location"),
        ([[None, None], ["a", "b"], ["c", "d"], [1, 2]], {"header_line": 3}, "{'c': '1', 'd': '2'}"),
        ([[None, None], *TICKETS], {"header_line": 1}, "no header on line 1"),
        (TICKETS[:1], {}, "has no rows"),
    ],
)
@pytest.mark.parametrize("margin", [0, 2])
def test_sheet_reads_like_equivalent_csv(path, rows, input_options, expected, margin):
    with path.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    actual = read_rows_or_error(save_workbook(path, Tickets=[[None] * margin + row for row in rows]), **input_options)
    assert actual == read_rows_or_error(path.with_suffix(".csv"), **input_options)
    assert expected in str(actual)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (17.0, "General", "17"),
        (17.0, "0.00", "17"),
        (0.1 + 0.2, "General", "0.3"),
        (4111111111111111.0, "0.00E+00", "4111111111111111"),
        (12345678901234567890, "General", "12345678901234567890"),
        (1.5e17, "General", "150000000000000000"),
        (-1.25e-7, "0.0", "-0.000000125"),
        (1e300, "General", "1e+300"),
        (42, "00000", "00042"),
        (1234567, "00000", "1234567"),
        (2.5, "000", "2.5"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (7, '"T-"0000;@', "T-0007"),
        (0.07, "0%", "7%"),
        (-0.125, "0%;[Red]-0%", "-12.5%"),
        (7, '0"%"', "7%"),
        (1234.5, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\)', "$1234.5"),
        (3, r"#,##0.00\ [$€-407]", "3 €"),
        (2.5, 'General" days"', "2.5 days"),
        (1200000, '0.0,,"M"', "1200000"),
        (900, '[>999]0"k";0', "900"),
        (0.5, "# ?/?", "0.5"),
        (True, "General", "TRUE"),
        (45355, "mm-dd-yy", "2024-03-04"),
        (45355, "[$-th-TH]d/m/yyyy", "2024-03-04"),
        (45355, "m/d/yy h:mm", "2024-03-04 00:00:00"),
        (45355.3958333, "m/d/yy h:mm", "2024-03-04 09:30:00"),
        (0.3958333, "h:mm AM/PM", "09:30:00"),
        (0, "h:mm", "00:00:00"),
        (1.5 / 86400, "mm:ss.0", "00:00:01.500"),
        (1.5, "[h]:mm", "36:00:00"),
        (20240304, "mm-dd-yy", "20240304"),
        ("a_x000D_\nb_x000D_c _xD83D__xDE00_ _x005F_x000D_", "@", "a\nb\nc \U0001f600 _x000D_"),
        ("007", "0%", "007"),
    ],
)
def test_cell_value_is_formatted_by_number_format(value, number_format, text):
    assert format_cell(value, number_format, WINDOWS_EPOCH) == text


@pytest.mark.parametrize(("epoch", "iso_dates"), [(WINDOWS_EPOCH, False), (MAC_EPOCH, False), (WINDOWS_EPOCH, True)])
def test_cells_use_their_number_format_and_workbook_epoch(path, epoch, iso_dates):
    workbook_file = openpyxl.Workbook(iso_dates=iso_dates)
    workbook_file.epoch = epoch
    for value in ("text", date(2024, 3, 4), datetime(2024, 3, 4, 9, 30), time(9, 30), timedelta(1.5), False, 0, 42):
        workbook_file.active.append([value])
    workbook_file.active["A8"].number_format = "00000"
    workbook_file.save(path)
    texts = ["2024-03-04", "2024-03-04 09:30:00", "09:30:00", "36:00:00", "FALSE", "0", "00042"]
    assert read_input_rows(path) == list(enumerate(texts, 1))


def test_rich_text_is_flattened_for_shared_and_inline_strings(path):
    rich = '<r><t xml:space="preserve">very </t></r><r><rPr><b/></rPr><t>late</t></r><rPh sb="0" eb="1"><t>x</t></rPh>'
    save_raw_cells(path, f'<c t="inlineStr"><is>{rich}</is></c>', '<c t="s"><v>0</v></c>', '<c t="s"><v>1</v></c>')
    strings = f'<sst xmlns="{NAMESPACE}"><si>{rich}</si><si><t>a_x000D_\nb_x005F_x0020_</t></si></sst>'
    rewrite_part(path, "xl/strings.xml", "^", strings)
    type_uri = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/sharedStrings"
    relationship = f'<Relationship Id="strings" Type="{type_uri}" Target="strings.xml"/>'
    rewrite_part(path, "xl/_rels/workbook.xml.rels", "(?=</Relationships>)", relationship)
    assert read_input_rows(path) == [(1, "very late"), (2, "very late"), (3, "a\nb_x0020_")]


def test_formula_yields_saved_result_or_error_row(path):
    results = ['t="str"><f>B1</f><v>late</v>', 't="str"><f>""</f><v/>', "><f>1+1</f><v>2</v>", "><f>B1</f><v/>"]
    save_raw_cells(path, *(f"<c {result}</c>" for result in (*results, "><f>B1</f><v>0</v>")))
    no_result_message = xlsx._NO_RESULT_MESSAGE
    expected_rows = [(1, "late"), (2, "2"), (3, f"error: cell A5 {no_result_message}")]
    assert read_input_rows(path) == [*expected_rows, (4, f"error: cell A6 {no_result_message}")]  # XlsxWriter's 0
    rewrite_part(path, "xl/workbook.xml", 'fullCalcOnLoad="1"', "")
    assert read_input_rows(path) == [*expected_rows, (4, "0")]


def test_cell_error_invalidates_row_only_if_column_is_used(path):
    rows = [["id", "text", "note"], [1, "a", "#N/A"], [2, "b", "=A1"], [3, "#REF!"], ["#N/A", "d"], [5, "e", None, 1]]
    assert read_input_rows(save_workbook(path, Tickets=[[None, *row] for row in rows])) == [
        ("1", "a"),
        ("2", "b"),
        ("3", "error: cell C4 contains the error #REF!; correct it, or clear it"),
        ("#N/A", "error: cell B5 contains the error #N/A; correct it, or clear it"),
        ("5", "error: line 6 has more cells than the header; give every column a name"),
    ]


def test_merged_cells_repeat_per_row_and_merged_header_uses_last_row(path):
    rows = [["Tickets"], [], ["id", "Customer", None, "text"], [None, "name", "city"]]
    rows += [[1, "Ann", "Oslo", "late"], [2, None, "Rome", "lost"], [], [3, None, "Bern", "cut"]]
    save_workbook(path, ["A1:D2", "A3:A4", "B3:C3", "D3:D4", "B5:B7", "D6:D7"], Tickets=rows)
    assert read_input_rows(path) == [("1", "late"), ("2", "lost"), ("3", "cut")]
    assert [state["name"] for _, state in read_input_rows(path, columns=("name", "city"))] == ["Ann", "Ann", ""]
    save_workbook(path, ["C1:C3"], Tickets=[["id", "text", "A note"], *TICKETS[1:]])
    assert read_input_rows(path) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("part", "pattern", "replacement"),
    [
        (SHEET_PART, 'dimension ref="A1:B3"', 'dimension ref="A1"'),
        (SHEET_PART, 'dimension ref="A1:B3"', 'dimension ref="A1:XFD1048576"'),
        (SHEET_PART, "</sheetData>", '<row r="1048576" ht="20"><c r="XFD1048576" s="0"/></row></sheetData>'),
        (SHEET_PART, "<v>17</v>", "<v>17.0</v>"),
        ("xl/styles.xml", "<fill>.*</fill>", "<fill/>"),
        ("[Content_Types].xml", r"openxmlformats-officedocument\.spreadsheetml\.sheet", "ms-excel.sheet.macroEnabled"),
    ],
)
def test_workbook_tolerates_quirks_of_other_writers(path, part, pattern, replacement):
    rewrite_part(save_workbook(path, Tickets=TICKETS), part, pattern, replacement)
    assert read_input_rows(path) == EXPECTED_ROWS


def test_workbook_is_detected_by_content_not_suffix(path):
    assert read_input_rows(save_workbook(path.with_suffix(".csv"), Tickets=TICKETS)) == EXPECTED_ROWS
    assert read_input_rows(path, "id,text\n17,late\n18,lost\n") == EXPECTED_ROWS


def test_workbook_reads_hidden_rows_and_logs_skipped_content(path, caplog):
    save_workbook(path, hidden_sheets=["Lists"], Empty=[[" "]], Lists=[["a"]], Tickets=TICKETS)
    workbook_file = openpyxl.load_workbook(path)
    workbook_file["Tickets"].row_dimensions[2].hidden = True
    workbook_file.create_chartsheet().add_chart(BarChart())
    workbook_file.save(path)
    assert read_input_rows(rewrite_part(path, "xl/media/image1.png", "^", "a logo")) == EXPECTED_ROWS
    assert [message.removeprefix(str(path)) for message in caplog.messages if str(path) in message] == [
        " contains embedded images, which are not read; list image files in a column",
        ": reading sheet 'Tickets' and skipping 'Lists' (hidden)",
        " has hidden or filtered rows (1), which are read like visible rows",
    ]


def test_multiple_sheets_require_sheet_flag(path):
    save_workbook(path, hidden_sheets=["Old"], Empty=[], May=TICKETS, June=TICKETS[:2], Old=TICKETS[::2])
    expected_message = " has several sheets with data: 'May', 'June', 'Old' (hidden); choose one with --sheet"
    assert read_rows_or_error(path) == expected_message
    assert read_input_rows(path, sheet="May") == EXPECTED_ROWS
    assert read_input_rows(path, sheet="june") == EXPECTED_ROWS[:1]
    assert read_input_rows(path, sheet="Old") == EXPECTED_ROWS[1:]
    assert "named 'July'; it has 'Empty', 'May'" in read_rows_or_error(path, sheet="July")
    assert read_rows_or_error(path, sheet="Empty") == " has no rows in the sheet 'Empty'"
    sources = [create_reader(path, InputOptions(questions=QUESTIONS, sheet=name)) for name in ("May", "June")]
    assert sources[0].compute_digest() != sources[1].compute_digest()


def test_sheet_is_parsed_once_for_repeated_reads(path, monkeypatch):
    source = create_reader(save_workbook(path, Tickets=TICKETS), InputOptions(questions=QUESTIONS))
    monkeypatch.delattr(xlsx.XlsxFile, "iter_rows")
    row_pairs = zip(source.iter_rows(), source.iter_rows(), strict=True)
    assert [(first.id, second.id) for first, second in row_pairs] == [("17", "17"), ("18", "18")]


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "is truncated or damaged"),
        (
            lambda path: path.write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"),
            "is password-protected, or is an Office 97",
        ),
        (lambda path: rewrite_part(path, SHEET_PART, "</sheetData>.*", ""), "cannot be read as a workbook"),
        (
            lambda path: rewrite_part(path, "xl/_rels/workbook.xml.rels", "sheet1", "missing"),
            "cannot be read as a workbook",
        ),
        (
            lambda path: rewrite_part(
                path, "xl/workbook.xml", NAMESPACE, "http://purl.oclc.org/ooxml/spreadsheetml/main"
            ),
            "Strict",
        ),
    ],
)
def test_unreadable_workbook_is_rejected_with_reason(path, corrupt_file, message):
    corrupt_file(save_workbook(path, Tickets=TICKETS))
    assert re.search(f"{message}.*save it as CSV", read_rows_or_error(path))


@pytest.mark.parametrize("part", ["word/document.xml", "xl/workbook.bin", "content.xml"])
def test_non_xlsx_zip_file_is_rejected(path, part):
    with ZipFile(path, "w") as archive:
        archive.writestr(part, "<document/>")
    assert "is not an .xlsx workbook" in read_rows_or_error(path)


@pytest.mark.parametrize(
    "rename", [str.upper, lambda name: name.replace("/", "\\"), lambda name: name.replace("xl/", "")]
)
def test_part_lookup_tolerates_case_backslashes_and_location(path, rename):
    expected = read_input_rows(save_workbook(path, Tickets=TICKETS))
    with ZipFile(path) as archive:
        parts = {rename(name): archive.read(name) for name in archive.namelist()}
    with ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content.replace(b"xl/", rename("xl/").encode()))
    assert read_input_rows(path) == expected


def test_workbook_over_decompressed_size_limit_is_rejected_before_parsing(path):
    with ZipFile(save_workbook(path, Tickets=TICKETS), "a") as archive:
        archive.writestr("xl/big.xml", "x")
        archive.getinfo("xl/big.xml").file_size = 2 * 10**9
    expected_message = " decompresses to 2,000 MB, and the limit for a file of its size is 100 MB; save it as CSV"
    assert read_rows_or_error(path) == expected_message


def test_workbook_over_text_size_limit_is_rejected(path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_DECOMPRESSED_BYTES", 10**6)
    monkeypatch.setattr(xlsx, "format_cell", lambda *_: "x" * 10**6)
    assert read_rows_or_error(save_workbook(path, Tickets=TICKETS)) == " has over 1 MB of text; save it as CSV"


def read_labels(path, labels_file=None, **input_options):
    options = InputOptions(questions=QUESTIONS, **input_options)
    return {row.id: row.labels["q"] for row in open_labeled_input(path, options, labels_file).iter_rows()}


def test_labels_are_read_from_same_or_separate_sheet(path):
    labels = [["Checked"], ["id", "label", "by"], [18, False, "#N/A"], [17, True]]
    expected = {"17": "TRUE", "18": "FALSE"}
    save_workbook(path, Tickets=[["id", "text", "q"], [17, "a", True], [18, "b", False]])
    assert read_labels(path) == expected
    assert read_labels(save_workbook(path, Tickets=TICKETS, Labels=labels), path, sheet="Tickets") == expected

    save_workbook(path, Tickets=TICKETS, Checked=labels)
    with pytest.raises(JevError, match="'Tickets', 'Checked'; rename the target sheet to 'labels'"):
        read_labels(path, path, sheet="Tickets")
    path.with_suffix(".csv").write_text("id,text\n17,a\n18,b\n")
    assert read_labels(path.with_suffix(".csv"), path, sheet="Checked") == expected
    with pytest.raises(JevError, match="cell B2 is a formula with no saved result"):
        read_labels(path.with_suffix(".csv"), save_workbook(path, Labels=[["id", "q"], [17, "=1=1"]]))


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (-3, "+0;-0;0", "-3"),
        (3, "+0;-0;0", "+3"),
        (0, "+0;-0;0", "0"),
        (-5, '0" CR";0" DR"', "5 DR"),
        (-0.03, "▲0%;▼0%", "▼3%"),
        (-0.03, "0%;[Red]0%", "-3%"),
        (-7, '0" kg"', "-7 kg"),
        (-7, "0;;", "-7"),
        (-0.25, "0.0%;;", "-25%"),
        (-0.25, "?.??%", "-25%"),
        (-12.5, BUILTIN_FORMATS[44], "$(12.5)"),
        (12.5, BUILTIN_FORMATS[44], "$12.5"),
        (0, BUILTIN_FORMATS[44], "0"),
    ],
)
def test_number_format_section_is_selected_by_sign(path, value, number_format, text):
    workbook_file = openpyxl.Workbook()
    workbook_file.active.append(["text"])
    workbook_file.active.cell(2, 1, value).number_format = number_format
    workbook_file.save(path)
    assert read_input_rows(path) == [(1, text)]


@pytest.mark.parametrize("hidden_attribute", ['hidden="1"', 'width="0"'])
def test_hidden_column_is_sent_only_if_selected(path, hidden_attribute, caplog):
    caplog.set_level("INFO", "jev_gguf")
    save_workbook(
        path, Tickets=[["subject", "id", "text", "subject", "body"], ["Lid", "t1", "old verdict", "salary", "Cracked"]]
    )
    rewrite_part(path, SHEET_PART, "(?=<sheetData>)", f'<cols><col min="2" max="4" {hidden_attribute}/></cols>')
    assert read_input_rows(path) == [("t1", {"subject": "Lid", "body": "Cracked"})]
    assert "Not sent (hidden): id, text, subject." in caplog.text
    assert read_input_rows(path, columns=("text",)) == [("t1", "old verdict")]
