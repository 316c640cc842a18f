"""Extract a PDF page's text in reading order, and detect pages that must be rendered as images instead."""

import ctypes
import math
import re
import statistics
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from pypdfium2 import raw

_MARGIN_FRACTION = 0.12  # fraction of the page width and height that contains headers and footers
_MAX_OVERLAY_CHARS = 300  # text added on top of a scan (a stamp, a watermark, a signature caption) is shorter than this
_MIN_SCAN_AREA_FRACTION = 0.125  # fraction of the page area that the images of a scan cover; logos cover less
_MIN_OUTLINE_SEGMENTS = 1000  # about 50 letters drawn as vector outlines
_CONTENT_ANNOTATION_TYPES = (raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_INK, raw.FPDF_ANNOT_STAMP)
_RIGHT_TO_LEFT = ("R", "AL")  # Unicode bidirectional classes
_NUMBER = re.compile(r"\d+(?:[.,:/-]\d+)*")
_LAM_ALEF = re.compile("ل[اأإآ]")  # a ligature, so its two letters have the same position


class RenderingRequiredError(Exception):
    """The text layer would misrepresent the page. The message is the reason, to be appended to the page's row id."""


class _Glyph(NamedTuple):
    char: str
    position: float  # along the baseline, increasing to the right
    width: float

    @property
    def direction(self) -> str:
        return unicodedata.bidirectional(self.char)


def extract_page_text(page: Any) -> str:
    with closing(page.get_textpage()) as layer:
        text: str = layer.get_text_bounded()
        if not text.strip():
            raise RenderingRequiredError("has no text layer")
        if len(_extract_body_text(page, layer)) < _MAX_OVERLAY_CHARS and _is_scan(page):
            raise RenderingRequiredError("has an image and little text")
        if any(_has_annotation_content(page, index) for index in range(raw.FPDFPage_GetAnnotCount(page))):
            raise RenderingRequiredError("has form values or annotations that are not in its text layer")
        if any(unicodedata.bidirectional(char) in _RIGHT_TO_LEFT for char in set(text)):
            text = _restore_reading_order(text, layer)
    # PDFium joins a word that is hyphenated at a line break, and replaces the hyphen with U+0002.
    return text.replace("\r\n", "\n").replace("\x02", "-")


def _extract_body_text(page: Any, layer: Any) -> str:
    left, bottom, right, top = page.get_bbox()
    x_margin, y_margin = _MARGIN_FRACTION * (right - left), _MARGIN_FRACTION * (top - bottom)
    text: str = layer.get_text_bounded(left + x_margin, bottom + y_margin, right - x_margin, top - y_margin)
    return text


def _is_scan(page: Any) -> bool:
    """Return whether the page consists of images or outlined letters, and has no invisible OCR text."""
    image_area, segment_count = 0.0, 0
    for item, scale in _iter_page_objects(page):
        if item.type == raw.FPDF_PAGEOBJ_IMAGE:
            image_area += scale  # an image occupies the unit square before its transform
        elif item.type == raw.FPDF_PAGEOBJ_PATH:
            segment_count += raw.FPDFPath_CountSegments(item)
        elif raw.FPDFTextObj_GetTextRenderMode(item) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            return False
    width, height = page.get_size()
    return bool(image_area > _MIN_SCAN_AREA_FRACTION * width * height) or segment_count > _MIN_OUTLINE_SEGMENTS


def _iter_page_objects(page: Any, form: Any = None, form_scale: float = 1) -> Iterator[tuple[Any, float]]:
    """Yield each image, path and text object, with the area scale factor of its transform to page coordinates.

    `form` and `form_scale` are the enclosing form XObject and its scale factor.
    """
    object_types = raw.FPDF_PAGEOBJ_FORM, raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH, raw.FPDF_PAGEOBJ_TEXT
    for item in page.get_objects(object_types, max_depth=1, form=form):
        matrix = item.get_matrix()
        scale = form_scale * abs(matrix.a * matrix.d - matrix.b * matrix.c)
        if item.type == raw.FPDF_PAGEOBJ_FORM:
            yield from _iter_page_objects(page, item, scale)
        else:
            yield item, scale


def _has_annotation_content(page: Any, index: int) -> bool:
    """Return whether annotation `index` is free text, ink, a stamp or a filled-in form field."""
    annotation = raw.FPDFPage_GetAnnot(page, index)
    try:
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        if subtype != raw.FPDF_ANNOT_WIDGET:
            return subtype in _CONTENT_ANNOTATION_TYPES
        value = (ctypes.c_ushort * 4)()  # fits "Off", an unchecked checkbox; PDFium does not write longer values
        if page.formenv:
            size = raw.FPDFAnnot_GetFormFieldValue(page.formenv, annotation, value, ctypes.sizeof(value))
        else:  # merged PDFs often lack the form's field list
            size = raw.FPDFAnnot_GetStringValue(annotation, b"V", value, ctypes.sizeof(value))
        return bool(size > ctypes.sizeof(value)) or bytes(value).decode("utf-16-le").rstrip("\0") not in ("", "Off")
    finally:
        raw.FPDFPage_CloseAnnot(annotation)


def _restore_reading_order(text: str, layer: Any) -> str:
    """Repair right-to-left lines by glyph position. PDFium reverses them even if they were painted in reading order."""
    lines = text.split("\r\n")
    repaired_lines = {}
    for is_break, group in groupby(_iter_glyphs(layer), key=lambda glyph: glyph.char in "\r\n"):
        glyphs = list(group)
        if is_break or _is_in_reading_order(glyphs):
            continue
        line = "".join(glyph.char for glyph in glyphs)
        visible_glyphs = [glyph for glyph in glyphs if not glyph.char.isspace()]
        if line not in lines or not _can_be_sorted(visible_glyphs):
            raise RenderingRequiredError("has right-to-left text with an ambiguous order")
        repaired_lines[line] = _join_right_to_left(visible_glyphs)
    return "\r\n".join(repaired_lines.get(line, line) for line in lines)


def _iter_glyphs(layer: Any) -> Iterator[_Glyph]:
    x, y, matrix = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX()
    for index in range(layer.count_chars()):
        raw.FPDFText_GetCharOrigin(layer, index, x, y)
        raw.FPDFText_GetMatrix(layer, index, matrix)
        angle = math.atan2(matrix.b, matrix.a)
        cosine, sine = math.cos(angle), math.sin(angle)
        left, bottom, right, top = layer.get_charbox(index, loose=True)
        char = chr(min(raw.FPDFText_GetUnicode(layer, index), sys.maxunicode))
        yield _Glyph(char, x.value * cosine + y.value * sine, abs((right - left) * cosine) + abs((top - bottom) * sine))


def _is_in_reading_order(line: list[_Glyph]) -> bool:
    """Return whether each right-to-left letter is positioned to the left of the preceding one."""
    letters = [glyph for glyph in line if glyph.direction in ("L", *_RIGHT_TO_LEFT)]
    for first, second in pairwise(letters):
        if "L" in (first.direction, second.direction) or first.position > second.position:
            continue
        if first.position < second.position or not _LAM_ALEF.fullmatch(first.char + second.char):
            return False
    return True


def _can_be_sorted(line: list[_Glyph]) -> bool:
    """Return whether sorting `line` by position restores its reading order.

    It does not for ligatures, vowel marks, bidirectional text or mirrored brackets.
    """
    if any(glyph.direction in ("L", "NSM") or unicodedata.mirrored(glyph.char) for glyph in line):
        return False
    return len({glyph.position for glyph in line}) == len(line)


def _join_right_to_left(line: list[_Glyph]) -> str:
    """Join glyphs from right to left. Insert spaces at gaps, because PDFium misplaces the spaces of a reversed line."""
    glyphs = sorted(line, key=lambda glyph: -glyph.position)
    min_gap = statistics.mean(glyph.width for glyph in line) / 4
    text = glyphs[0].char
    for right, left in pairwise(glyphs):
        if right.position - left.position - left.width > min_gap:
            text += " "
        text += left.char
    return _NUMBER.sub(lambda number: number[0][::-1], text)  # numbers are written left to right
