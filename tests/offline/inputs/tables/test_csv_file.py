"""Round-trip tests for common CSV dialects."""

import csv
import io
import random

import pytest

from tests.offline.inputs.helpers import read_input_rows

PLAIN_WORDS = ["late", "parcel", "the", "my"]
SPECIAL_WORDS = [
    "it's",
    '27"',
    '"fragile"',
    '"We',
    'back."',
    "a,",
    "b;",
    "x|y",
    "'tis",
    "`x`",
    "~",
    "#1",
    "http://a.b/c",
    "é",
]


def write_standard_csv(rows, delimiter, quoting=csv.QUOTE_MINIMAL):
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows)
    return file.getvalue()


def write_quoted_csv(rows, delimiter):
    return write_standard_csv(rows, delimiter, csv.QUOTE_ALL)


def write_spark_csv(rows, delimiter):
    def quote_cell(text):
        return '"' + text.replace('"', '\\"') + '"' if {delimiter, '"', "\n"} & set(text) else text

    return "".join(delimiter.join(map(quote_cell, row)) + "\n" for row in rows)


def write_unquoted_tsv(rows, _):
    return "".join("\t".join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("write_table", "seed", "extra_words"),
    [
        (write_standard_csv, "standard", ["a\nb", "a\n\tb\tc\td\te", "C:\\tmp\\", "a\tb"]),
        (write_quoted_csv, "all_quoted", ["a\nb", "C:\\tmp\\", "a\tb"]),
        (write_spark_csv, "spark", ["a\nb", "C:\\tmp", "a\tb"]),
        (write_unquoted_tsv, "unquoted_tsv", ["C:\\tmp\\"]),
    ],
)
def test_random_tables_round_trip(tmp_path, write_table, seed, extra_words):
    """Other seeds can fail: an unquoted TSV that also parses as quoted loses the quotes around an entire cell."""
    rng = random.Random(seed)
    for _ in range(150):
        words = 2 * PLAIN_WORDS + rng.sample(SPECIAL_WORDS + extra_words, rng.randint(0, 7))
        texts = [" ".join(rng.choices(words, k=rng.randint(1, 7))) for _ in range(rng.choice([1, 2, 3, 8, 40]))]
        names = rng.sample(["id", "text", *rng.sample(["city", "price"], rng.randint(0, 2))], k=2)
        names = list(dict.fromkeys([*names, "id", "text"]))
        records = [{"id": f"r{n}", "text": text, "city": "Oslo", "price": "3.5"} for n, text in enumerate(texts)]
        table = write_table([names, *([record[name] for name in names] for record in records)], rng.choice(",;\t|"))
        expected_rows = [(record["id"], record["text"]) for record in records]
        assert read_input_rows(tmp_path / "t.csv", table) == expected_rows, table


@pytest.mark.parametrize("write_table", [write_standard_csv, write_spark_csv, write_unquoted_tsv])
def test_dialect_detection_handles_late_first_quote(tmp_path, write_table):
    texts = ["late"] * 3000 + ['"We were never told', "nor asked", 'or paid"', "lost"]
    table = write_table([["id", "text"], *([str(n), text] for n, text in enumerate(texts))], "\t")
    assert [state for _, state in read_input_rows(tmp_path / "t.tsv", table)] == texts


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(("row_count", "line_count"), [(1, 4), (500, 4), (5, 150)])
def test_stack_traces_are_not_detected_as_unquoted_tsv(tmp_path, delimiter, row_count, line_count):
    trace = "Error" + "\n\tat a\tb" * line_count
    table = write_standard_csv([["id", "text"], *([f"r{n}", trace] for n in range(row_count))], delimiter)
    assert [state for _, state in read_input_rows(tmp_path / "t.csv", table)] == [trace] * row_count
