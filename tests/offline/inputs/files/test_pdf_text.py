"""--as-text extracts a page's text in reading order, or renders the page if its text layer is insufficient."""

import re

import pypdfium2 as pdfium
import pytest

from jev_gguf.offline.inputs.files import pages
from tests.offline.inputs.helpers import build_pdf, read_input_rows

HEBREW, ARABIC = "הלקוח מבקש, החזר 12.50 על ההזמנה.", "يطلب العميل استرداد 250 دينار"
CHAR_CODES = {char: 65 + n for n, char in enumerate(sorted({*HEBREW, *ARABIC, *"()x"} - {" "}))} | {" ": 32}
FULL_PAGE_IMAGE = "q 300 0 0 400 0 0 cm /I Do Q "
FOOTER = "BT /F 6 Tf 20 8 Td (Scanned with PocketScan) Tj ET "
BODY_TEXT = "BT /F 8 Tf 50 300 Td 10 TL " + "(Please refund the lamp, which came broken.) ' " * 12 + "ET "
WIDGET = "/Subtype /Widget /T (name) /DA (/F 8 Tf 0 g) "


def build_stream(data, keys=""):
    return f"<< {keys} /Length {len(data)} >>\nstream\n{data}\nendstream"


def build_single_page_pdf(content, annotation="/Subtype /Link", has_field_list=True):
    """/I is an image and /X a form XObject that contains it. /R is Courier, and maps `CHAR_CODES` to Unicode."""
    pairs = " ".join(f"<{code:02X}> <{ord(char):04X}>" for char, code in CHAR_CODES.items())
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {'/AcroForm << /Fields [5 0 R] >>' if has_field_list else ''} >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 300 400] /Contents 4 0 R /Annots [5 0 R] /Resources "
        "<< /XObject << /I 6 0 R /X 7 0 R >> /Font << /F 8 0 R /R 9 0 R >> >> >>",
        build_stream(content),
        f"<< /Type /Annot /Rect [50 50 200 70] {annotation} >>",
        build_stream("0z0z", "/Subtype /Image /Width 2 /Height 2 /ColorSpace /DeviceGray /BitsPerComponent 8"),
        build_stream("/I Do", "/Subtype /Form /BBox [0 0 1 1] /Resources << /XObject << /I 6 0 R >> >>"),
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Courier /ToUnicode 10 0 R >>",
        build_stream(
            f"1 begincodespacerange <00> <FF> endcodespacerange {len(CHAR_CODES)} beginbfchar {pairs} endbfchar"
        ),
    ]
    body = "".join(f"{number} 0 obj\n{pdf_object}\nendobj\n" for number, pdf_object in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()


def read_page_text(tmp_path, data):
    """Return the page's text, or None if the request is the same as without --as-text."""
    [(_, body)] = read_input_rows(tmp_path / "a.pdf", data, field=None, as_text=True)
    [(_, rendered_body)] = read_input_rows(tmp_path / "a.pdf", field=None)
    return None if body == rendered_body else body["state"]


@pytest.mark.parametrize(
    "content",
    [
        FULL_PAGE_IMAGE + FOOTER,
        FULL_PAGE_IMAGE + FOOTER + "BT /F 30 Tf .7 .7 -.7 .7 60 80 Tm (RECEIVED 12 MAY) Tj ET",
        FULL_PAGE_IMAGE
        + "BT /F 4 Tf 20 42 Td 5 TL "
        + "(This copy is confidential, and meant for its addressee alone.) ' " * 8,
        "q 300 0 0 400 0 0 cm /X Do Q " + FOOTER,
        "".join(f"q 300 0 0 10 0 {y} cm /I Do Q " for y in range(0, 400, 10)) + FOOTER,
        "q 120 0 0 200 90 100 cm /I Do Q " + FOOTER,
        "50 50 m 60 60 70 60 80 50 c f " * 400 + FOOTER,
    ],
    ids=["footer", "stamp", "disclaimer", "nested", "strips", "receipt", "outlines"],
)
def test_scanned_page_with_little_text_is_rendered(tmp_path, caplog, content):
    assert read_page_text(tmp_path, build_single_page_pdf(content)) is None
    assert "a.pdf#page=1 has an image and little text" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        FULL_PAGE_IMAGE + BODY_TEXT,
        FULL_PAGE_IMAGE + "BT 3 Tr /F 8 Tf 50 300 Td (Please refund) Tj ET",
        "q 60 0 0 40 9 350 cm /X Do Q " + FOOTER,
    ],
    ids=["letterhead", "ocr", "logo"],
)
def test_page_text_is_read_despite_letterhead_logo_or_ocr(tmp_path, content):
    assert read_page_text(tmp_path, build_single_page_pdf(content)).startswith(("Please refund", "Scanned with"))


@pytest.mark.parametrize("has_field_list", [True, False])
@pytest.mark.parametrize(
    ("annotation", "is_rendered"),
    [
        (WIDGET + "/FT /Tx /V (Ann Smith)", True),
        (WIDGET + "/FT /Tx /V (7)", True),
        (WIDGET + "/FT /Btn /V /Yes /AS /Yes /AP << /N << /Yes 7 0 R >> >>", True),
        ("/Subtype /FreeText /Contents (Rejected)", True),
        (WIDGET + "/FT /Tx", False),
        (WIDGET + "/FT /Btn /V /Off /AS /Off /AP << /N << /Yes 7 0 R >> >>", False),
        (WIDGET + "/FT /Sig /V << /Type /Sig >>", False),
        ("/Subtype /Highlight", False),
    ],
)
def test_page_is_rendered_if_filled_in_or_annotated(tmp_path, annotation, is_rendered, has_field_list):
    assert (
        read_page_text(tmp_path, build_single_page_pdf(BODY_TEXT, annotation, has_field_list)) is None
    ) == is_rendered


def build_right_to_left_pdf(line, run_pattern, right_to_left, rotated=False):
    """Build a PDF of `line` with one glyph run per match of `run_pattern`, painted right to left or left to right."""
    visual_text = re.sub(r"\d[\d.]*\d", lambda number: number[0][::-1], line)  # visual order, right to left
    runs = []
    for match in re.finditer(run_pattern, visual_text):
        codes = [f"<{CHAR_CODES[char]:02X}>" for char in match[0]]
        x = 270 - 6 * (match.start() if right_to_left else match.end() - 1)
        runs.append(f"1 0 0 1 {x} 150 Tm [{' 1200 '.join(codes) if right_to_left else ''.join(codes[::-1])}] TJ")
    rotation = "0 1 -1 0 300 0 cm" if rotated else ""
    return build_single_page_pdf(f"{rotation} BT /R 10 Tf {' '.join(runs if right_to_left else runs[::-1])} ET")


@pytest.mark.parametrize("line", [HEBREW, ARABIC])
@pytest.mark.parametrize("run_pattern", [".+", r"\S+| ", "."])
@pytest.mark.parametrize("right_to_left", [True, False])
def test_right_to_left_text_is_in_reading_order_for_any_paint_order(tmp_path, line, run_pattern, right_to_left):
    assert read_page_text(tmp_path, build_right_to_left_pdf(line, run_pattern, right_to_left)) == line


def test_right_to_left_text_on_rotated_page_is_in_reading_order(tmp_path):
    assert read_page_text(tmp_path, build_right_to_left_pdf(HEBREW, ".+", right_to_left=True, rotated=True)) == HEBREW


@pytest.mark.parametrize("line", ["הלקוח xx מבקש", "הלקוח (מבקש) החזר"])
def test_right_to_left_line_with_ambiguous_order_is_rendered(tmp_path, line):
    assert read_page_text(tmp_path, build_right_to_left_pdf(line, ".+", right_to_left=True)) is None


@pytest.mark.parametrize("as_text", [True, False])
def test_pdf_is_reopened_by_bytes_read_not_per_page(tmp_path, monkeypatch, as_text):
    (path := tmp_path / "a.pdf").write_bytes(build_pdf(*([f"Page {n}"] for n in range(20))))
    opened_paths, open_document = [], pdfium.PdfDocument
    monkeypatch.setattr(pdfium, "PdfDocument", lambda path: opened_paths.append(path) or open_document(path))
    rows = read_input_rows(path, field=None, as_text=as_text)
    assert len(opened_paths) == 2  # to count the rows, and to read them
    monkeypatch.setattr(pages, "_REOPEN_BYTES", path.stat().st_size // 4 + 1)
    assert read_input_rows(path, field=None, as_text=as_text) == rows
    assert len(opened_paths) - 2 == (8 if as_text else 5)
