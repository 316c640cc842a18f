"""Read input and output rows as plain values, record backend requests, and build PDFs."""

import csv
import ctypes
import io
import json
from dataclasses import replace

import openpyxl
import pypdfium2 as pdfium

from jev_gguf.errors import RequestError, UnavailableError
from jev_gguf.offline.inputs.readers import count_rows, create_reader
from jev_gguf.offline.inputs.rows import InputOptions

QUESTIONS = {"q": {"type": "noul"}}


def read_input_rows(path, content=None, field="state", labeled=False, **input_options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    options = InputOptions(**{"questions": QUESTIONS} | input_options)
    source = create_reader(path, replace(options, labels_from=options.map_label_columns()) if labeled else options)
    row_count = count_rows(path, source.iter_rows())
    rows = []
    for row in source.iter_rows():
        try:
            rows.append((row.id, row.load()[field] if field else row.load()))
        except RequestError as error:
            rows.append((row.id, f"error: {error}"))
    assert len(rows) == row_count
    return rows


def read_output_rows(output_path):
    if output_path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(output_path)["answers"].values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with output_path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if output_path.suffix == ".csv" else map(json.loads, file))


class RecordingBackend:
    def __init__(self, backend):
        self._backend = backend
        self.requests = []
        self.fail_after = None

    def submit(self, body, **options):
        if len(self.requests) == self.fail_after:
            self.fail_after = None
            raise UnavailableError("the engine has failed")
        self.requests.append(body)
        future = self._backend.submit(body, **options)
        future.exception()  # wait, so that an injected failure occurs after the previous rows are written
        return future

    def __getattr__(self, name):
        return getattr(self._backend, name)


def build_pdf(*pages):
    """Build a PDF with 2 x 2 inch pages. Each item of `pages` is a list of text lines."""
    document = pdfium.PdfDocument.new()
    for lines in pages:
        page = document.new_page(144, 144)
        for number, line in enumerate(lines):
            text = pdfium.raw.FPDFPageObj_NewTextObj(document, b"Helvetica", 10)
            characters = memoryview(f"{line}\0".encode("utf-16-le")).cast("H")
            pdfium.raw.FPDFText_SetText(text, (ctypes.c_ushort * len(characters))(*characters))
            pdfium.raw.FPDFPageObj_Transform(text, 1, 0, 0, 1, 10, 120 - 14 * number)
            pdfium.raw.FPDFPage_InsertObject(page, text)
        page.gen_content()
    document.save(file := io.BytesIO())
    return file.getvalue()
