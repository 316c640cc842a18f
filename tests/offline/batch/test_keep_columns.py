import csv
import json

import pytest

from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.readers import create_reader
from jev_gguf.offline.inputs.rows import InputOptions
from tests.offline.inputs.helpers import QUESTIONS, read_input_rows, read_output_rows

TABLE = 'id,Due date,note,note\n1,May,a,b\n2,June,,b,extra\n3\n4,"July,a\n'


def test_keep_uses_names_as_typed_and_includes_error_rows(tmp_path):
    (path := tmp_path / "t.csv").write_text(TABLE)
    source = create_reader(path, InputOptions(questions=QUESTIONS, keep=("DUE_date", "note")))
    assert [row.keep_values for row in source.iter_rows()] == [
        {"DUE_date": "May", "note": ["a", "b"]},
        {"DUE_date": "June", "note": ["b"]},
        {"DUE_date": "", "note": []},
        {"DUE_date": "", "note": []},
    ]


def test_keep_does_not_change_requests(tmp_path):
    path = tmp_path / "t.csv"
    assert read_input_rows(path, TABLE, keep=("note", "id")) == read_input_rows(path)
    with pytest.raises(JevError, match="has no column 'owner'"):
        read_input_rows(path, keep=("owner",))


@pytest.mark.parametrize("text", ["a;=1+1;b", "a; +1", 'a;"=1"', "a\n=1+1", "a\t@x", ";-1+2", "-1+2", "-1;=2"])
def test_keep_escapes_formulas_for_every_delimiter(tmp_path, batch, text):
    (source := tmp_path / "in.jsonl").write_text(json.dumps({"text": text}))
    batch(source, output_path := tmp_path / "out.csv", questions=QUESTIONS, keep=("text",))
    for delimiter in ",;\t":
        with output_path.open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert read_output_rows(output_path)[0]["text"].replace("'", "") == text


def test_keep_does_not_escape_negative_numbers(tmp_path, batch):
    numbers = ["-12.5", "-3", "-1,234.50", "-1e-05", "-7%"]
    (source := tmp_path / "in.csv").write_text("text;sum\n" + "".join(f"late;{number}\n" for number in numbers))
    batch(source, output_path := tmp_path / "out.csv", questions=QUESTIONS, keep=("sum",))
    assert [row["sum"] for row in read_output_rows(output_path)] == numbers
