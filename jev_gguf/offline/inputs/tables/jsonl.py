"""Read JSON Lines. Each line is a complete request, or only a state if --questions supplies the questions."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from jev_gguf.common.files import compute_sha256
from jev_gguf.common.names import normalize_name
from jev_gguf.common.strict_json import parse_json
from jev_gguf.common.text_file import TextFile
from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.column_names import STATE_NAMES
from jev_gguf.offline.inputs.media_names import add_media
from jev_gguf.offline.inputs.rows import InputOptions, Row, make_error_row
from jev_gguf.offline.inputs.tables.column_checks import (
    SAMPLE_ROWS,
    truncate_value,
    validate_media_columns,
    validate_state_column,
)
from jev_gguf.schema.systemone import MediaFields

log = logging.getLogger(__name__)

# Forwarded so that request validation rejects them, as in the API. With --column they are treated as plain data.
_UNSUPPORTED_MEDIA_FIELDS = {"audio", "image", "video"}


class JsonlSource:
    def __init__(self, file: TextFile, input_options: InputOptions) -> None:
        self._file = file
        self._input_options = input_options
        if input_options.header_line:
            raise JevError(f"{file.path} is JSONL, which has no header; omit --header-line")
        # Media fields and --keep fields are optional in each row.
        self._required_fields = replace(input_options, media_columns=(), keep=()).list_required_columns()
        self._withheld_fields = input_options.get_withheld_columns()
        self._media_columns = list(dict.fromkeys(map(normalize_name, input_options.media_columns)))
        data_fields = {
            *map(normalize_name, input_options.columns),
            *(_UNSUPPORTED_MEDIA_FIELDS if input_options.columns else ()),
        }
        data_fields |= {input_options.id_name, *self._media_columns}
        self._media_fields = [name for name in MediaFields.model_fields if name not in data_fields]
        first_lines = [line for _, line in islice(self._iter_lines(), 20)]
        if first_lines and _is_single_json_document(first_lines):
            raise JevError(
                f"{file.path} is multi-line JSON or a JSON array, not one row per line; "
                "convert it with `jq -c .`, or `jq -c '.[]'` for an array"
            )
        has_questions = any("questions" in line.casefold() for line in first_lines)
        if first_lines and input_options.questions is None and not has_questions:
            raise JevError(f"the rows of {file.path} have no `questions`; specify a questions file with --questions")
        # If any row has a state field, a row without one is an error: its date or tags must not be sent as the state.
        self._has_state_field = any(
            not _is_blank(fields.get(name)) for fields in self._iter_objects() for name in STATE_NAMES
        )
        self._validate_fields()

    def compute_digest(self) -> str:
        return compute_sha256(self._file.path)

    def iter_rows(self) -> Iterator[Row]:
        for position, (line_number, line) in enumerate(self._iter_lines(), 1):
            try:
                row = self._make_row(parse_json(line), position, line_number)
            except json.JSONDecodeError as error:
                message = f"line {line_number} is not valid JSON: {error.msg}, column {error.pos + 1}"
                row = make_error_row(position, message, has_generated_id=True)
            except ValueError as error:
                row = make_error_row(position, f"line {line_number} is not valid JSON: {error}", has_generated_id=True)
            yield row

    def _iter_lines(self) -> Iterator[tuple[int, str]]:
        for line_number, line in enumerate(map(str.strip, self._file.iter_lines()), 1):
            if line and not line.startswith(("#", "//", "```")):
                yield line_number, line

    def _iter_objects(self) -> Iterator[dict[str, Any]]:
        for _, line in self._iter_lines():
            with suppress(ValueError):
                record = parse_json(line)
                if isinstance(record, dict):
                    yield {normalize_name(key): value for key, value in record.items()}

    def _make_row(self, record: Any, position: int, line_number: int) -> Row:
        input_options = self._input_options
        if not isinstance(record, dict):
            if input_options.questions is None or not isinstance(record, str | list):
                return make_error_row(position, f"line {line_number} is not a JSON object", has_generated_id=True)
            record = {"state": record}
        fields = {normalize_name(key): value for key, value in record.items()}
        row_id: Any = fields.get(input_options.id_name)
        has_generated_id = _is_blank(row_id)
        if has_generated_id:
            row_id = position
        elif not isinstance(row_id, str | int):
            row_id = json.dumps(row_id, ensure_ascii=False)
        keep_values = {name: fields.get(normalize_name(name)) for name in input_options.keep}
        reject_row = partial(make_error_row, row_id, keep_values=keep_values, has_generated_id=has_generated_id)
        if len(fields) < len(record):
            return reject_row(f"line {line_number} has a duplicate field (names ignore letter case and spacing)")
        for name in self._required_fields:
            if normalize_name(name) not in fields:
                return reject_row(f"line {line_number} has no field {name!r}")

        body = self._extract_media_fields(fields)
        labels = {
            question_id: fields[name]
            for name, question_id in input_options.labels_from.items()
            if name in fields and name not in body
        }
        if isinstance(fields.get("labels"), dict):
            labels |= fields["labels"]
        names = self._select_state_fields(fields)
        if len(names) == 1 and (input_options.columns or names[0] in STATE_NAMES or isinstance(fields[names[0]], str)):
            body["state"] = fields[names[0]]
        elif names:
            body["state"] = {name: fields[name] for name in names}
        for name in self._media_columns:
            add_media(body, name, fields.get(name))
        # Reject an empty state, because its answer would be indistinguishable from a valid answer.
        if input_options.questions is not None and all(map(_is_blank, body.values())):
            return reject_row(f"line {line_number} has no state")
        body["questions"] = input_options.questions or fields.get("questions")
        return Row(row_id, lambda: body, labels, has_generated_id=has_generated_id, keep_values=keep_values)

    def _extract_media_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the API's media fields in `fields`, except a scalar named after a question, which is a label."""
        return {
            name: fields[name]
            for name in self._media_fields
            if name in fields and (name not in self._withheld_fields or isinstance(fields[name], list | dict))
        }

    def _list_data_fields(self, fields: dict[str, Any]) -> list[str]:
        """Return the names in `fields`, without the id, the media fields, and a request's `questions` and `model`."""
        reserved_names = {self._input_options.id_name, *self._extract_media_fields(fields), *self._media_columns}
        reserved_names |= {"questions", "model"} if "questions" in fields else set()
        return [name for name in fields if name not in reserved_names]

    def _is_label(self, name: str, fields: dict[str, Any]) -> bool:
        return name in self._withheld_fields or (name == "labels" and isinstance(fields[name], dict))

    def _select_state_fields(self, fields: dict[str, Any]) -> list[str]:
        input_options = self._input_options
        if input_options.columns:
            return [normalize_name(name) for name in input_options.columns]
        names = [name for name in STATE_NAMES if name in fields][:1]
        if names or input_options.questions is None or self._has_state_field:
            return names
        data_fields = self._list_data_fields(fields)
        is_only_field = len(data_fields) == 1 and not (self._extract_media_fields(fields) or self._media_columns)
        if is_only_field and isinstance(fields[data_fields[0]], str) and not input_options.labels_from:
            return data_fields  # the only field must be the state, even if it is named after a question
        return [name for name in data_fields if not self._is_label(name, fields)]

    def _validate_fields(self) -> None:
        """Check the flags against the fields, and the state and media fields of a sample of rows.

        The sample skips rows with `questions`: they are complete requests, whose fields the API defines.
        """
        path, input_options = self._file.path, self._input_options
        for flag, names in (("--media-column", input_options.media_columns), ("--keep", input_options.keep)):
            for name in names:
                if not any(normalize_name(name) in fields for fields in self._iter_objects()):
                    raise JevError(f"no row of {path} has a field {name!r}; check {flag}")
        loads_media = bool(self._media_columns)
        sample: dict[str, list[Any]] = {}
        state_siblings: dict[str, list[str]] = {}  # the other string fields of rows that have a `state`
        state_fields: dict[str, None] = {}
        label_fields: dict[str, None] = {}
        for fields in islice(self._iter_objects(), SAMPLE_ROWS if input_options.questions else 0):
            loads_media = loads_media or bool(self._extract_media_fields(fields))
            if "questions" in fields:
                continue
            state_fields |= dict.fromkeys(self._select_state_fields(fields))
            for name in self._list_data_fields(fields):
                if name not in state_fields and self._is_label(name, fields):
                    label_fields[name] = None
                elif not _is_blank(fields[name]):
                    value = truncate_value(fields[name])
                    sample.setdefault(name, []).append(value)
                    if "state" in fields and name != "state" and isinstance(value, str):
                        state_siblings.setdefault(name, []).append(value)
        if not input_options.columns and "state" in sample:
            validate_state_column(path, sample["state"], state_siblings)
        validate_media_columns(path, input_options, sample, state_fields, loads_media=loads_media)
        if label_fields:
            log.info("Not sent (labels): %s.", ", ".join(label_fields))


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _is_single_json_document(first_lines: list[str]) -> bool:
    first_line = first_lines[0]
    if first_line.startswith("[{"):
        return len(first_lines) == 1 or not first_line.endswith("]")
    return first_line == "[" or (first_line == "{" and len(first_lines) > 1 and first_lines[1].startswith('"'))
