import pytest

from jev_gguf.errors import JevError
from tests.helpers import EDGE_CASE_DIRECTORY
from tests.offline.inputs.helpers import read_input_rows


def test_data_row_with_known_name_is_not_selected_as_header():
    path = EDGE_CASE_DIRECTORY / "header-in-data.csv"
    with pytest.raises(JevError, match=r"line 1 \('message, type'\) or on line 3 .*--header-line.*--column"):
        read_input_rows(path)
    messages = ["my parcel is late", "refund me", "see attached", "thanks"]
    assert read_input_rows(path, columns=("message",)) == list(enumerate(messages, 1))
    assert [state["message"] for _, state in read_input_rows(path, header_line=1)] == messages


@pytest.mark.parametrize(
    ("content", "header_line", "row_count"),
    [
        ("message\nlate\nText\nlost\n", 1, 3),
        ("message\nlate\nno, text\nlost\n", 1, 3),
        ("text\nlate\nText\nlost\n", 1, 3),
        ("text,\nlate,\ntext,\n", 1, 2),
        ("message;kind\nlost card;ID\nlate;parcel\n", 1, 2),
        ("message,kind\n\nrefund me,text\n\nlate,email\n", 1, 2),
        ("message,kind\nrefund me,q\nlate,other\n", 1, 2),
        (",message,kind\n0,refund me,state\n1,late,city\n", 1, 2),
        ("Export\n\nmessage,kind\nlate,email\nrefund me,text\nlost,fax\n", 3, 3),
        ("Text\ntext,city\nlate,Oslo\nlost,Rome\n", 2, 2),
        ("refund me,text\nlate,email\nthanks,text\n", 1, 2),
    ],
)
def test_ambiguous_header_requires_header_line(tmp_path, content, header_line, row_count):
    with pytest.raises(JevError, match="--header-line"):
        read_input_rows(tmp_path / "t.csv", content)
    states = [state for _, state in read_input_rows(tmp_path / "t.csv", header_line=header_line)]
    assert len(states) == row_count
    assert not any(str(state).startswith("error") for state in states)


@pytest.mark.parametrize(
    "preamble", ["Tickets\n", "Tickets, May\n\n", "sep=,\n", "# Exported, by the desk\n", "Tickets,,\nMay,,\n"]
)
def test_title_is_skipped_above_header_with_one_known_name(tmp_path, preamble):
    rows = read_input_rows(tmp_path / "t.csv", preamble + "text,kind\nvery late,text\nText,fax\ntext,kind\nlost,text\n")
    assert rows == [(1, "very late"), (2, "Text"), (3, "lost")]


def test_header_line_overrides_detection(tmp_path):
    content = '"id,text\n' + "notes\n" * 40 + 'body\n"late"\n'
    assert read_input_rows(tmp_path / "t.csv", content, header_line=42) == [(1, "late")]
    with pytest.raises(JevError, match="no header on line 50"):
        read_input_rows(tmp_path / "t.csv", header_line=50)
    with pytest.raises(JevError, match="omit --header-line"):
        read_input_rows(tmp_path / "t.jsonl", '{"text": "late"}', header_line=1)


@pytest.mark.parametrize(
    "extra_header_rows",
    [
        ["Start Date,Response ID,What is wrong?", ",".join(['"{""ImportId"":""x""}"'] * 3)],
        ["Startdatum,Antwort-ID,Was fehlt?", ",".join(['"{""ImportId"":""x""}"'] * 3)],
        ["Start Date,Response ID,What is wrong?"],
        [",,Open-Ended Response"],
        [],
    ],
)
def test_extra_survey_header_rows_are_skipped(tmp_path, extra_header_rows):
    table = "\n".join(
        ["StartDate,ResponseId,Q4", *extra_header_rows, "2026-03-02,R_a,The queue", "2026-03-03,R_b,Nothing"]
    )
    assert read_input_rows(tmp_path / "t.csv", table, columns=("Q4",)) == [(1, "The queue"), (2, "Nothing")]
