"""The workbook file. It is built from the results at the end of a run, and replaces the previous file atomically."""

import logging
import re
import shutil
import stat
import warnings
from pathlib import Path
from zipfile import ZipFile

from openpyxl import Workbook, load_workbook

from jev_gguf.common.files import commit_file, compute_sha256, create_backup
from jev_gguf.errors import JevError
from jev_gguf.offline.batch.output import run_record
from jev_gguf.offline.batch.output.paths import get_rows_path
from jev_gguf.offline.batch.workbook.cells import MAX_CHARS, TRUNCATION_SUFFIX, to_stored_value
from jev_gguf.offline.batch.workbook.layout import MAX_ROWS, WorkbookLayout
from jev_gguf.offline.batch.workbook.merge import WorkbookMerger
from jev_gguf.offline.batch.workbook.new_sheet import build_workbook
from jev_gguf.offline.batch.workbook.results_table import ResultsTable

log = logging.getLogger(__name__)

# Archive members that openpyxl preserves, or that contain no user content.
_PRESERVED_MEMBER = re.compile(
    r".*(/|\.rels)|\[Content_Types\]\.xml|docProps/.*|xl/(workbook|styles|sharedStrings|calcChain)\.xml"
    r"|xl/(worksheets|theme|tables|printerSettings)/.*|xl/comments.*|xl/drawings/.*\.vml"
)


class WorkbookOutput:
    """Writes the .xlsx output: rebuilds it, or merges into it if the user has saved it.

    To detect a save by the user, `.run.json` stores the `sha256` of the last written workbook. Its `edited` field
    records whether the user has ever saved the workbook.
    """

    def __init__(self, output_path: Path, layout: WorkbookLayout, *, is_new: bool) -> None:
        self._path, self._layout = output_path, layout
        self._last_write: dict[str, object] = (run_record.read_record(output_path) or {}).get("workbook", {})
        if is_new:  # discard stale results, since deleting the workbook restarts the batch
            get_rows_path(output_path).unlink(missing_ok=True)

    def get_metadata(self) -> run_record.RunMetadata:
        return {"workbook": self._last_write}

    def check_size(self, row_count: int) -> None:
        if row_count >= MAX_ROWS:
            raise JevError(
                f"the output has {row_count:,} rows, which exceeds the worksheet limit of {MAX_ROWS - 1:,}; "
                "--out must end with .csv or .jsonl"
            )

    def ensure_exists(self) -> None:
        """Write a header-only workbook if none exists, to distinguish an interrupted run from a deleted workbook."""
        if not self._path.exists() or not self._path.stat().st_size:
            self._replace(build_workbook(self._layout, ()), None, edited=False)

    def write(self) -> None:
        self.ensure_exists()  # the workbook may have been moved during the run
        try:
            while not self._try_write():
                log.info("%s was modified concurrently, so it is reloaded", self._path)
        except PermissionError as error:  # Windows cannot replace a file that Excel has open
            raise JevError(
                f"{self._path} cannot be written ({error.strerror}); close it if it is open, and run the same command "
                "again, which reuses the stored answers"
            ) from error
        self._warn_about_truncated_cells()
        directory, name = self._path.parent, self._path.name
        # The lock files of Excel and LibreOffice.
        if (directory / f"~${name}").exists() or (directory / f".~lock.{name}#").exists():
            log.warning("%s seems to be open; reopen it to see the new answers", self._path)

    def _try_write(self) -> bool:
        """Rebuild the workbook, or merge into it if the user has saved it. Return False after a concurrent save."""
        output_path, current_sha256 = self._path, compute_sha256(self._path)
        is_unmodified = current_sha256 == self._last_write.get("sha256")
        if is_unmodified and not self._last_write["edited"]:
            workbook = build_workbook(self._layout, self._layout.iter_sheet_rows(output_path))
            return self._replace(workbook, current_sha256, edited=False)
        workbook, is_lossless = self._load()
        table = ResultsTable(workbook, output_path)
        merger = WorkbookMerger(table, self._layout, output_path, has_unsupported_features=not is_lossless)
        merger.merge(lambda: self._layout.iter_sheet_rows(output_path))
        if not merger.has_changes:
            return True
        backup_reason = merger.backup_reason
        if not is_lossless and not is_unmodified:
            backup_reason = "has charts, shapes or other features that may not be preserved"
        return self._replace(workbook, current_sha256, edited=True, backup_reason=backup_reason)

    def _load(self) -> tuple[Workbook, bool]:
        """Return (workbook, is_lossless). A UserWarning means that openpyxl dropped an unsupported Excel feature."""
        try:
            with self._path.open("rb") as file, warnings.catch_warnings(record=True) as caught_warnings:
                warnings.simplefilter("always", UserWarning)
                is_lossless = _is_lossless_archive(ZipFile(file))
                workbook = load_workbook(file, rich_text=True)
        except PermissionError:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl raise unrelated exception types
            raise JevError(
                f"{self._path} cannot be read as a workbook ({error}); "
                "save it as a standard .xlsx without a password, or move the file to restart"
            ) from error
        return workbook, is_lossless and not any(warning.category is UserWarning for warning in caught_warnings)

    def _replace(
        self, workbook: Workbook, expected_sha256: str | None, *, edited: bool, backup_reason: str | None = None
    ) -> bool:
        """Replace the file. Return False without replacing it if its SHA-256 is no longer `expected_sha256`."""
        target = self._path.resolve()
        temporary_path = target.with_name(f".{target.name}.partial")
        try:
            temporary_path.touch()
            if expected_sha256:
                shutil.copymode(target, temporary_path)
                # `FILE.rows` holds the same data, so it gets the workbook's permissions, but must remain writable.
                get_rows_path(self._path).chmod(target.stat().st_mode | stat.S_IWUSR)
            workbook.save(temporary_path)
            last_write = {"sha256": compute_sha256(temporary_path), "edited": edited}
            if expected_sha256 and compute_sha256(target) != expected_sha256:
                return False
            if backup_reason:
                create_backup(self._path, backup_reason)
            commit_file(temporary_path, target)
        finally:
            temporary_path.unlink(missing_ok=True)
        self._last_write = last_write
        run_record.update_record(self._path, self.get_metadata())
        return True

    def _warn_about_truncated_cells(self) -> None:
        truncated_ids = [
            result.id
            for result in self._layout.iter_sheet_rows(self._path)
            if any(
                str(to_stored_value(result.cells[header])).endswith(TRUNCATION_SUFFIX)
                for header in self._layout.input_headers
            )
        ]
        if truncated_ids:
            log.warning(
                "A cell is limited to %d characters, so copied text is truncated in %d rows, such as %s; "
                "the model read the full text, and a .csv or .jsonl output preserves it",
                *(MAX_CHARS, len(truncated_ids), truncated_ids[0]),
            )


def _is_lossless_archive(archive: ZipFile) -> bool:
    """Return whether openpyxl preserves every member of the .xlsx archive.

    A drawing without anchors is empty, so it is ignored. LibreOffice adds one on save.
    """
    unknown_members = (name for name in archive.namelist() if not _PRESERVED_MEMBER.fullmatch(name))
    return all(name.startswith("xl/drawings/") and b"Anchor" not in archive.read(name) for name in unknown_members)
