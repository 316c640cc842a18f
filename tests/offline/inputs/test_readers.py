import codecs
import gzip
import io
import json

import pytest
from PIL import Image

from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.readers import create_reader
from jev_gguf.offline.inputs.rows import InputOptions
from tests.offline.inputs.helpers import QUESTIONS, read_input_rows

CLEAN_CSV = 'id,text,city\na,"Café, late",Oslo\nb,"Said ""no""\nand left",Rome\nc,€5 pour l’été\xa0» ok,Nice\n'
EXPECTED_ROWS = [("a", "Café, late"), ("b", 'Said "no"\nand left'), ("c", "€5 pour l’été\xa0» ok")]
SEMICOLON_CSV = 'id;text;city\na;Café, late;Oslo\nb;"Said ""no""\nand left";Rome\nc;€5 pour l’été\xa0» ok;Nice\n'


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "bom": codecs.BOM_UTF8 + CLEAN_CSV.encode(),
    "utf-16": CLEAN_CSV.encode("utf-16"),
    "utf-16-be without bom": CLEAN_CSV.encode("utf-16-be"),
    "utf-32": CLEAN_CSV.encode("utf-32"),
    "windows-1252": CLEAN_CSV.encode("cp1252"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "semicolons": SEMICOLON_CSV,
    "excel sep directive": "sep=;\n" + SEMICOLON_CSV,
    "tabs": SEMICOLON_CSV.replace(";", "\t"),
    "blank rows": "\n,,\n" + CLEAN_CSV.replace("Oslo\n", "Oslo\n\n , ,\n") + ",,\n",
    "title": 'Tickets, May, 2024\n"Exported by\nthe desk",,\n\n' + CLEAN_CSV,
    "a title that is a column's name": "Text\n" + CLEAN_CSV,
    "code fence": f"\n```csv\n{CLEAN_CSV}```\n\n",
    "header case": CLEAN_CSV.replace("id,text,city", " ID , Text ,CITY"),
    "header repeated": CLEAN_CSV.replace("Oslo\n", "Oslo\n\ufeffid,text,city\n"),
    "spaces around quotes": CLEAN_CSV.replace(',"Café, late",', ' , "Café, late" , '),
}


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_reads_identically_across_encodings_and_dialects(tmp_path, content):
    assert read_input_rows(tmp_path / "t.csv", content) == EXPECTED_ROWS


@pytest.mark.parametrize(("text", "encoding"), [("посылка опоздала", "cp1251"), ("荷物が届きません", "shift_jis")])
def test_encoding_option_selects_decoder(tmp_path, text, encoding):
    assert read_input_rows(tmp_path / "t.csv", f"text\n{text}\n".encode(encoding), encoding=encoding) == [(1, text)]


@pytest.mark.parametrize("text", ["BMI is high", "Ã© ☃☃☃ $$$%%%^^^ \u200b a̐éö̲", "\x1b[31mERR\x1b[0m é", "+AGE- ~{x~}"])
def test_unusual_utf_8_is_detected_as_utf_8(tmp_path, text):
    assert read_input_rows(tmp_path / "t.csv", f"{text},text\nx,{text}\n") == [(1, text)]


def test_encoding_detection_handles_late_non_ascii_character(tmp_path):
    text = "text\n" + ("late " * 99 + "\n") * 999 + "café\n"
    for encoding in ("utf-8", "cp1252"):
        assert read_input_rows(tmp_path / "t.csv", text.encode(encoding))[-1] == (1000, "café")


def test_single_column_csv_preserves_commas(tmp_path):
    rows = read_input_rows(tmp_path / "t.csv", 'text\nlate, again; why\n"lost, too"\n')
    assert rows == [(1, "late, again; why"), (2, "lost, too")]


def test_multiple_state_columns_become_object(tmp_path):
    table = "Ticket No,Subject,Body,Secret\n007,Late,Very,x\n"
    rows = read_input_rows(tmp_path / "t.csv", table, columns=("subject", "BODY"), id_column="ticket_no")
    assert rows == [("007", {"subject": "Late", "body": "Very"})]


def test_column_name_matching_normalizes_unicode(tmp_path):
    assert read_input_rows(tmp_path / "t.csv", "Re\u0301sume\u0301,x\nlate,1\n", columns=("résumé",)) == [(1, "late")]


def test_labels_are_excluded_from_state(tmp_path):
    expected = [("1", {"a": "x", "b": "y"})]
    assert read_input_rows(tmp_path / "t.csv", "id,a,b,Label\n1,x,y,yes\n", labeled=True) == expected
    assert read_input_rows(tmp_path / "t.jsonl", '{"id": "1", "a": "x", "b": "y", "q": true}', labeled=True) == expected


def test_malformed_record_affects_only_its_row(tmp_path):
    rows = read_input_rows(tmp_path / "t.csv", 'id,text\na,"never closed\nb,fine\nc,one, two\nd,\ne,"also fine"\n')
    assert [rows[1], rows[4]] == [("b", "fine"), ("e", "also fine")]
    assert "line 2 has an unmatched quote" in rows[0][1]
    assert "line 4 has more cells" in rows[2][1]
    assert "line 5 has nothing in text" in rows[3][1]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("t.csv", "", "has no rows"),
        ("t.csv", "id,text\n", "has no rows"),
        ("t.csv", "late parcel,Oslo\nlost card,Rome\n", "--column, or add a header row"),
        ("t.csv", "text,state\nlate,Ohio\n", "both a 'state' and a 'text'"),
        ("t.csv", "id,text,ID\n1,a,2\n", "two columns named 'id'"),
        ("t.csv", CLEAN_CSV.encode("utf-16")[:-1], "is not utf-16 text"),
        ("t.csv", gzip.compress(CLEAN_CSV.encode()), "gzip; decompress it"),
        ("t.parquet", b"PAR1\x15\x04\x15\x10\x15\x14L\x15\x02\x15\0\x12\0\0\x08", "export it as CSV"),
        ("t.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("t.json", json.dumps([{"state": "a"}, {"state": "b"}]), "JSON array"),
        ("t.jsonl", json.dumps({"state": "a"}, indent=2), "multi-line JSON"),
        ("missing.csv", None, "does not exist"),
    ],
)
def test_unreadable_file_is_rejected_with_reason(tmp_path, name, content, expected_message):
    with pytest.raises(JevError, match=expected_message):
        read_input_rows(tmp_path / name, content)


def test_jsonl_accepts_any_state_form_and_continues_after_invalid_line(tmp_path):
    lines = [
        '{"ID": 7, "State": "a\u2028b"}',
        "# a comment\n",
        '"bare"',
        '{"text": "t", "note": 1}',
        '{"sensor": 3}',
        '{"state": "cut',
        '{"state": "a", "state": "b"}',
        '{"state": NaN}',
        "[" * 100_000,
        "12",
    ]
    rows = read_input_rows(tmp_path / "t.jsonl", "\r\n".join(lines).encode("utf-16"))
    assert rows[:4] == [(7, "a\u2028b"), (2, "bare"), (3, "t"), (4, "error: line 6 has no state")]
    for (_, message), expected_message in zip(
        rows[4:], ["line 7", "twice", "no state", "deeply", "not a JSON object"], strict=True
    ):
        assert expected_message in message


def test_jsonl_fields_other_than_images_form_state(tmp_path):
    rows = ['{"id": 1, "images": ["a.png"], "make": "Ford", "model": "Ka"}', '{"id": 2, "images": ["b.png"]}']
    assert [body for _, body in read_input_rows(tmp_path / "t.jsonl", "\n".join(rows), field=None)] == [
        {"images": ["a.png"], "state": {"make": "Ford", "model": "Ka"}, "questions": QUESTIONS},
        {"images": ["b.png"], "questions": QUESTIONS},
    ]


def test_jsonl_media_field_is_forwarded_unless_column_flag_is_set(tmp_path):
    def read_body(**input_options):
        content = '{"text": "t", "image": "a.png", "files": ["a.py"]}'
        return read_input_rows(tmp_path / "t.jsonl", content, None, **input_options)[0][1]

    assert read_body() == {"state": "t", "image": "a.png", "files": ["a.py"], "questions": QUESTIONS}
    assert read_body(columns=("files",)) == {"state": ["a.py"], "questions": QUESTIONS}


def test_jsonl_blank_state_is_error_row(tmp_path):
    rows = read_input_rows(tmp_path / "t.jsonl", '{"text": null}\n{"text": " ", "images": []}\n{}\n{"text": 0}')
    assert [state for _, state in rows] == [*(f"error: line {n} has no state" for n in (1, 2, 3)), 0]


def test_jsonl_request_preserves_questions_and_media(tmp_path):
    request = {"state": "s", "images": ["AAAA"], "questions": QUESTIONS}
    assert read_input_rows(tmp_path / "t.jsonl", json.dumps(request), field=None, questions=None) == [(1, request)]
    with pytest.raises(JevError, match="--questions"):
        read_input_rows(tmp_path / "t.jsonl", '{"state": "s"}', questions=None)


def test_directory_yields_files_and_pages_in_natural_order(tmp_path):
    red, blue = (Image.new("RGB", (72, 36), color) for color in ("red", "blue"))
    (tmp_path / "sub").mkdir()
    for name in ("p10.png", "p2.JPG", ".hidden.png"):
        red.save(tmp_path / name)
    for name in ("scan.pdf", "fax.tiff"):
        red.copy().save(tmp_path / "sub" / name, save_all=True, append_images=[blue.copy()])
    for name in ("broken.pdf", "clip.mp4", "notes.txt", "notes.docx"):
        (tmp_path / name).write_bytes(b"junk")

    rows = dict(read_input_rows(tmp_path, field=None))
    pages = [f"sub/{name}#page={page}" for name in ("fax.tiff", "scan.pdf") for page in (1, 2)]
    assert list(rows) == ["broken.pdf", "clip.mp4", "notes.txt", "p2.JPG", "p10.png", *pages]
    assert "damaged" in rows["broken.pdf"]
    assert [video["data"].read_bytes() for video in rows["clip.mp4"]["videos"]] == [b"junk"]
    images = [Image.open(io.BytesIO(rows[page]["images"][0])) for page in pages]
    assert [image.getpixel((9, 9))[2] > 200 for image in images] == [False, True, False, True]
    assert images[-1].size == (150, 75)


def test_pdf_page_render_size_is_bounded(tmp_path):
    Image.new("RGB", (100, 100)).save(tmp_path / "poster.pdf", resolution=0.5)
    [(_, [png])] = read_input_rows(tmp_path / "poster.pdf", field="images")
    assert max(Image.open(io.BytesIO(png)).size) <= 2049


def test_directory_digest_depends_only_on_input_files(tmp_path):
    (tmp_path / "a.png").write_bytes(b"one")
    source = create_reader(tmp_path, InputOptions(questions=QUESTIONS))
    original_digest = source.compute_digest()
    (tmp_path / "results.csv").write_text("id")
    assert source.compute_digest() == original_digest
    (tmp_path / "a.png").write_bytes(b"two")
    assert source.compute_digest() != original_digest


@pytest.mark.parametrize("index", [0, 300])
def test_jsonl_row_missing_state_field_is_error_row(tmp_path, index):
    lines = ['{"date": "2024-03-05"}'] * 300
    lines.insert(index, '{"text": "late", "date": "2024-03-04"}')
    states = [state for _, state in read_input_rows(tmp_path / "t.jsonl", "\n".join(lines))]
    assert states.pop(index) == "late"
    assert all(state.endswith("has no state") for state in states)


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("t.csv", "id,text\n2,a\n,b\n,c\n", ["2", "row 2", 3]),
        ("t.csv", 'id,text\n,a\nrow 1,b\n1,c\n"x\n4,d\n', ["row row 1", "row 1", "1", "row 4", "4"]),
        ("t.jsonl", '{"id": NaN, "text": "a"}\n{"id": " ", "text": "b"}\n{"id": 1, "text": "c"}', ["row 1", 2, 1]),
        ("t.jsonl", '{"id": 2, "text": "a"}\n{"id": 7, "text": "cut', [2, "row 2"]),
    ],
)
def test_generated_ids_do_not_collide_with_explicit_ids(tmp_path, name, content, ids):
    assert [row_id for row_id, _ in read_input_rows(tmp_path / name, content)] == ids


def test_jsonl_nan_is_missing_value(tmp_path):
    content = json.dumps({"id": "x", "subject": "Late", "price": float("nan")})
    assert read_input_rows(tmp_path / "t.jsonl", content) == [("x", {"subject": "Late", "price": None})]
