"""The row type that every reader produces, and the options that control reading."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jev_gguf.common.names import normalize_name
from jev_gguf.errors import RequestError
from jev_gguf.offline.inputs.column_names import STATE_NAMES

type Body = dict[str, Any]


class TypedCell(NamedTuple):
    """A workbook cell's number, date or boolean. A date is a serial day number in Excel's 1900 date system."""

    value: float
    number_format: str


@dataclass(frozen=True, eq=False)
class Row:
    id: str | int
    # Returns the request body or raises RequestError. Lazy, so that counting rows and resuming render no pages.
    load: Callable[[], Body]
    labels: dict[str, Any] = field(default_factory=dict)  # question id -> correct answer, as written in the input
    has_generated_id: bool = False  # the input has no id for this row, so `id` is its 1-based position
    keep_values: dict[str, Any] = field(default_factory=dict)  # the values of the --keep columns
    parent_row: Row | None = None  # for a page or a window, the row of the file or long text that contains it
    # Hashes the row's image, video or PDF file. Used to detect changes, because `load` is too costly for media.
    media_digest: Callable[[], str] | None = None
    keep_typed_cells: dict[str, TypedCell] = field(default_factory=dict)  # the non-text --keep cells of a workbook

    def load_state_text(self) -> str | None:
        """Return the state sent to the model, as JSON unless it is a string. Return None if there is no state."""
        try:
            state = None if self.media_digest else self.load().get("state")
        except RequestError:
            return None
        return state if state is None or isinstance(state, str) else json.dumps(state, ensure_ascii=False)


type RowIteratorFactory = Callable[[], Iterator[Row]]


class RowSource(Protocol):
    def iter_rows(self) -> Iterator[Row]:
        """Yield the same rows in the same order on every call."""

    def compute_digest(self) -> str:
        """Return a digest of the input's content."""


def group_by_parent_row(parts: Iterable[Row]) -> Iterator[tuple[Row, Iterable[Row]]]:
    """Group consecutive pages or windows by parent row. Rows are compared by identity, because ids may repeat."""
    return groupby(parts, key=lambda part: part.parent_row or part)


@dataclass(frozen=True)
class ParentRowSource:
    """Yields one parent row for all the pages or windows of each file, matching the output of --combine."""

    source: RowSource

    def iter_rows(self) -> Iterator[Row]:
        return (parent_row for parent_row, _ in group_by_parent_row(self.source.iter_rows()))

    def compute_digest(self) -> str:
        return self.source.compute_digest()


@dataclass(frozen=True, kw_only=True)
class Windowing:
    """The values of --every, --overlap and --frames."""

    seconds: float | None = None
    overlap_seconds: float = 0
    frames: int | None = None
    tokens: int | None = None
    overlap_tokens: int = 0

    @property
    def frames_per_window(self) -> int:
        # The default is low: with more frames, SmolVLM-256M answers "no" about content that is clearly visible.
        return self.frames or max(2, self.min_frames)

    @property
    def min_frames(self) -> int:
        """The minimum frames per window. With fewer, two overlapping windows would contain identical frames."""
        return math.ceil(self.seconds / (self.seconds - self.overlap_seconds) - 1e-9) if self.seconds else 1


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """Options that control how input records are converted to requests."""

    questions: dict[str, Any] | None = None
    columns: tuple[str, ...] = ()  # --column: the columns that form the state
    id_column: str | None = None
    media_columns: tuple[str, ...] = ()
    media_allowed: bool = False  # --media-root or --media-host was passed
    media_root: Path | None = None
    keep: tuple[str, ...] = ()  # --keep: the columns to copy to the output
    keep_text: bool = False
    header_line: int | None = None
    sheet: str | None = None
    as_text: bool = False
    windows: Windowing = Windowing()
    excluded_files: tuple[Path, ...] = ()  # the command's other files, not to be read as text documents of the input
    encoding: str | None = None
    label_columns: dict[str, str] = field(default_factory=dict)  # --label-column: question id -> column name
    # The columns to read into `Row.labels`: normalized name -> question id. Empty if labels are not read from the rows.
    labels_from: dict[str, str] = field(default_factory=dict)
    state_optional: bool = False  # a table row may contain only an id and labels

    @property
    def id_name(self) -> str:
        return normalize_name(self.id_column or "id")

    def list_required_columns(self) -> list[str]:
        """Return the column names specified by flags, not normalized."""
        label_columns = self.label_columns.values() if self.labels_from else ()
        names = (*self.columns, *self.media_columns, *self.keep, self.id_column, *label_columns)
        return [name for name in names if name]

    def map_label_columns(self) -> dict[str, str]:
        """Map the normalized name of each possible label column to its question id. `label_columns` take precedence."""
        defaults = {
            name: question_id
            for name, question_id in self._map_default_label_columns().items()
            if question_id not in self.label_columns
        }
        return defaults | {normalize_name(name): question_id for question_id, name in self.label_columns.items()}

    def get_withheld_columns(self) -> set[str]:
        """Return the possible label columns, which are not sent to the model unless --column names them.

        The set is the same for every command, so `eval` measures the same requests that `batch` sends.
        """
        return {*self._map_default_label_columns(), *self.map_label_columns()}

    def _map_default_label_columns(self) -> dict[str, str]:
        question_ids = list(self.questions or ())
        ids_by_column = {
            normalize_name(question_id): question_id
            for question_id in question_ids
            if normalize_name(question_id) not in STATE_NAMES
        }
        return ids_by_column | {"label": question_ids[0]} if len(question_ids) == 1 else ids_by_column


def make_error_row(
    row_id: str | int, message: str, keep_values: dict[str, Any] | None = None, *, has_generated_id: bool = False
) -> Row:
    def load_body() -> Body:
        raise RequestError(message, code="invalid_row")

    return Row(row_id, load_body, has_generated_id=has_generated_id, keep_values=keep_values or {})
