import io

import pytest
from PIL import Image

from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.rows import Windowing
from tests.helpers import run_cli
from tests.offline.inputs.helpers import build_pdf, read_input_rows, read_output_rows

LETTER = "Dear Zoë,\n\nThe parcel is late, and the café is closed.\nPlease refund it — “today”.\n"


@pytest.mark.parametrize(
    "text",
    [
        LETTER,
        "One line",
        "Dear Bob,\nWell, it is late.\nYours, Ann\n",
        "{% include header.html %}\nHello.\n",
        "Well, it is late\nYes, very\n",
        "```\ncode\n```\n",
        "# Report\n\nThe first part.\n\nText\n\nThe second part.\n",
        "# Report\n\nTwo tickets came in, and both were about parcels.\n\n"
        "| id | text |\n| --- | --- |\n| 1 | late |\n| 2 | lost |\n",
        "Minutes\n\nid: 7\nWe met, and agreed.\n",
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.MD"])
def test_text_document_is_one_complete_row(tmp_path, name, text):
    assert read_input_rows(tmp_path / name, text) == [(name, text)]


@pytest.mark.parametrize(
    ("text", "input_options"),
    [
        ("id\ttext\n1\tlate\n2\tlost\n", {}),
        ("text\nlate\nlost\n", {}),
        ("Tickets of May\n\nid;text\n1;late\n2;lost\n", {}),
        ("Tickets\n\n| id | text |\n| 1 | late |\n| 2 | lost |\n", {}),
        ("Tickets of May\nid,text,note\n1,late\n2,lost,again\n", {}),
        ("owner,body\nann,late\nbo,lost\n", {"columns": ("body",)}),
        ('{"text": "late"}\n{"text": "lost"}\n', {}),
    ],
)
def test_txt_table_is_read_as_table_unless_as_text(tmp_path, text, input_options):
    assert [state for _, state in read_input_rows(tmp_path / "a.txt", text, **input_options)] == ["late", "lost"]
    assert read_input_rows(tmp_path / "a.txt", as_text=True) == [("a.txt", text)]


@pytest.mark.parametrize("text", ["owner\tbody\nann\tlate\nbo\tlost\n", "text\nlate\nText\nlost\n"])
def test_ambiguous_table_is_not_read_as_document(tmp_path, text):
    with pytest.raises(JevError, match=r"--column|--header-line"):
        read_input_rows(tmp_path / "a.txt", text)


def test_table_with_separator_title_and_footer_is_detected(tmp_path):
    text = "Tickets\n\nid|text\n--|----\n1|late\n2|lost\n\n(2 rows affected)\n"
    assert read_input_rows(tmp_path / "a.txt", text)[1:3] == [("1", "late"), ("2", "lost")]


def test_title_equal_to_question_id_is_header_unless_windowed(tmp_path):
    path, text = tmp_path / "a.txt", "Q\nAcme Ltd\nTwo lamps\n"
    assert read_input_rows(path, text) == [(1, "Acme Ltd"), (2, "Two lamps")]
    assert read_input_rows(path, windows=Windowing(tokens=99)) == [("a.txt", text)]


def test_directory_texts_decode_identically_and_invalid_files_are_error_rows(tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / f"{encoding}.txt").write_text(LETTER, encoding=encoding, newline="\r\n")
    invalid_files = {
        "1.txt": b" \n",
        "2.md": 30 * LETTER.encode() + b"\xff\n",
        "3.txt": b"\x1f\x8b\x08\0",
        "4.txt": b"a\0\0b\1\0\0\0c",
    }
    for name, content in invalid_files.items():
        (tmp_path / name).write_bytes(content)
    states = [state for _, state in read_input_rows(tmp_path)]
    assert states[4:] == [LETTER] * 4
    for state, message in zip(states, ("is empty", "line 121 is not utf-8", "gzip", "error: "), strict=False):
        assert message in state
        assert str(tmp_path) not in state


@pytest.mark.slow
def test_batch_skips_its_questions_and_output_files_in_input_directory(tmp_path, server):
    (tmp_path / "a.txt").write_text(LETTER, encoding="utf-8")
    (tmp_path / "questions.txt").write_text("q: {type: noul}")
    for _ in ("write", "resume"):
        flags = "--questions", "questions.txt", "--url", server.url, "--out", "answers.txt"
        assert run_cli("batch", ".", *flags, cwd=tmp_path).returncode == 0
    assert [row["id"] for row in read_output_rows(tmp_path / "answers.txt")] == ["a.txt"]


def test_as_text_reads_pdf_text_layer_and_renders_page_without_one(tmp_path, caplog):
    (path := tmp_path / "a.pdf").write_bytes(build_pdf(["Invoice 7", "Please pay"], []))
    assert ["images" in body for _, body in read_input_rows(path, field=None)] == [True, True]
    (_, first), (_, second) = read_input_rows(path, field=None, as_text=True)
    assert first["state"] == "Invoice 7\nPlease pay"
    assert Image.open(io.BytesIO(second["images"][0])).size == (300, 300)
    assert "a.pdf#page=2 has no text layer" in caplog.text
