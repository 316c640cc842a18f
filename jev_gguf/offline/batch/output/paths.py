"""Paths of an output's sidecar files."""

from pathlib import Path


def is_workbook_path(output_path: Path) -> bool:
    return output_path.suffix.lower() == ".xlsx"


def get_rows_path(output_path: Path) -> Path:
    """Return the file that results are appended to: the output itself, or `FILE.rows` for a workbook.

    An .xlsx file cannot be appended to, so it is built from `FILE.rows`.
    """
    return output_path.with_name(output_path.name + ".rows") if is_workbook_path(output_path) else output_path


def get_run_record_path(output_path: Path) -> Path:
    return output_path.with_name(output_path.name + ".run.json")


def get_digests_path(output_path: Path) -> Path:
    return output_path.with_name(output_path.name + ".digests")


def get_staging_path(output_path: Path) -> Path:
    """Return the file that --update writes to. On success, it and its sidecar files replace those of the output."""
    target = get_rows_path(output_path).resolve()
    return target.with_name(f".{target.name}.update")
