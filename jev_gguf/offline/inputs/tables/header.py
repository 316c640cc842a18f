"""Locate a table's header by its column names, skipping any title rows above it."""

from collections.abc import Collection
from itertools import islice, zip_longest
from statistics import median_high

from jev_gguf.common.names import normalize_name
from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.column_names import MEDIA_NAMES, STATE_NAMES
from jev_gguf.offline.inputs.rows import InputOptions
from jev_gguf.offline.inputs.tables.column_checks import is_media_column
from jev_gguf.offline.inputs.tables.records import Grid, TableRecord

MAX_HEADER_SEARCH_ROWS = 30
_PREAMBLE_PREFIXES = ("sep=", "# ")  # Excel's delimiter directive, and a comment


def find_header(grid: Grid, input_options: InputOptions) -> TableRecord:
    if input_options.header_line:
        header = next(grid.iter_records(input_options.header_line), None)
        if header is None or header.line != input_options.header_line or not header.cells:
            raise JevError(f"{grid.path} has no header on line {input_options.header_line}; check --header-line")
        return header

    # A name is "reliable" evidence of a header if it rarely occurs as a cell value. Question ids often do.
    reliable_names = {*map(normalize_name, (*(input_options.columns or STATE_NAMES), *input_options.media_columns))}
    reliable_names |= {input_options.id_name, *map(normalize_name, input_options.label_columns.values() or ["label"])}
    known_columns = (reliable_names - {"label"}) | {*input_options.map_label_columns()}
    first_records = list_header_candidates(grid, known_columns)

    def find_known_names(record: TableRecord) -> set[str]:
        columns = _collect_column_values(record, first_records)
        media = {name for name in MEDIA_NAMES if name in columns and is_media_column(name, columns[name])}
        return (known_columns & columns.keys()) | media

    header = max(first_records, key=lambda record: len(find_known_names(record)))
    if not find_known_names(header):
        expected_names = " or ".join(map(repr, input_options.columns or STATE_NAMES))
        raise JevError(
            f"{grid.path} has no column named {expected_names} (line {header.line} contains {header}); "
            "specify the state column with --column, or add a header row"
        )
    if len(reliable_names.intersection(header.names)) >= 2:
        return header

    if alternative := _find_alternative_header(header, first_records, reliable_names):
        upper, lower = sorted((header, alternative), key=lambda record: record.line)
        column_hint = "" if input_options.columns else ", or specify the state column with --column"
        raise JevError(
            f"{grid.path} could have its header on line {upper.line} ({upper}) or on line "
            f"{lower.line} ({lower}); select one with --header-line{column_hint}"
        )
    columns = _collect_column_values(header, first_records)
    if len(header.cells) > 1 and all(_is_category_value(name, columns[name]) for name in find_known_names(header)):
        raise JevError(
            f"{grid.path}, line {header.line} ({header}) may be a data row; "
            f"add a header row, or pass --header-line {header.line} if that line is the header"
        )
    return header


def count_extra_header_rows(grid: Grid, header: TableRecord) -> int:
    """Count the additional header rows directly below `header`, which survey tools export."""

    def is_extra_header(record: TableRecord) -> bool:
        # Qualtrics has "Start Date" under StartDate, and then each column's ImportId.
        pairs = zip(header.cells, record.cells, strict=False)
        respelled_count = sum(name != cell and name.lower() == cell.replace(" ", "").lower() for name, cell in pairs)
        has_import_ids = bool(record.cells) and all(cell.startswith('{"ImportId"') for cell in record.cells if cell)
        is_survey_monkey_header = "Open-Ended Response" in record.cells and not record.cells[0]
        return respelled_count >= 2 or has_import_ids or is_survey_monkey_header

    next_records = islice(grid.iter_records_below(header), 2)
    return max((count for count, record in enumerate(next_records, 1) if is_extra_header(record)), default=0)


def list_header_candidates(grid: Grid, known_columns: Collection[str]) -> list[TableRecord]:
    """Return the non-blank records among the first MAX_HEADER_SEARCH_ROWS.

    If names in `known_columns` are in cells merged across several rows, only the last of those rows is a candidate.
    """
    first_records = [record for record in islice(grid.iter_records(), MAX_HEADER_SEARCH_ROWS) if record.cells]
    if not first_records:
        raise JevError(f"{grid.path} has no rows")

    def is_upper_merged_row(record: TableRecord, next_record: TableRecord | None) -> bool:
        names = {name for name in record.names if name in known_columns}
        return bool(names and next_record and next_record.is_merged_with_above and names.issubset(next_record.names))

    return [
        record
        for record, next_record in zip_longest(first_records, first_records[1:])
        if not is_upper_merged_row(record, next_record)
    ]


def _find_alternative_header(
    header: TableRecord, first_records: list[TableRecord], reliable_names: set[str]
) -> TableRecord | None:
    """Return another plausible header, or None. Called when `header` has fewer than two of `reliable_names`."""
    records_above = [record for record in first_records if record.line < header.line]
    records_below = [record for record in first_records if record.line > header.line]
    # If `header` is a title that contains a known name, the real header is below it and as wide as the data rows.
    for record in records_below:
        if reliable_names.intersection(record.names) and _estimate_table_width(record, first_records) > header.width:
            return record
    # If it is a data row that contains a known name, the real header is above it and equally wide. Titles are narrower.
    wide_records = [
        record
        for record in records_above
        if record.width >= _estimate_table_width(header, first_records)
        and not record.cells[0].startswith(_PREAMBLE_PREFIXES)
    ]
    has_blank_line_above = bool(records_above) and header.line > records_above[-1].last_line + 1
    has_blank_line_below = bool(records_below) and records_below[0].line > header.last_line + 1
    if len(wide_records) == 1 and has_blank_line_above and not has_blank_line_below:
        return None  # the wide record is a title: a blank line follows it, and no blank line separates the data rows
    return wide_records[0] if wide_records else None


def _collect_column_values(header: TableRecord, first_records: list[TableRecord]) -> dict[str, list[str]]:
    rows = [
        record.cells for record in first_records if record.line > header.line and {*record.names} != {*header.names}
    ]
    return {
        name: [cells[index] for cells in rows if index < len(cells) and cells[index]]
        for index, name in enumerate(header.names)
    }


def _is_category_value(name: str, cells: list[str]) -> bool:
    """Return whether `name` recurs in `cells` and all are single words, such as `text` among `email` and `phone`."""
    return name in map(normalize_name, cells) and all(len(cell.split()) == 1 for cell in cells)


def _estimate_table_width(header: TableRecord, first_records: list[TableRecord]) -> int:
    """Return the width of `header`, capped at the median cell count of the rows below it."""
    widths = [len(record.cells) for record in first_records if record.line > header.line]
    return min(header.width, median_high(widths or [1]))
