"""Converts Python, numpy and pandas values to plain JSON values. Not used for HTTP bodies.

pydantic's `to_jsonable_python` converts the scalars, but is unsuitable for containers: it accepts sets, bytes and
paths, merges keys that serialize alike, fails on NaT, has no size limit, and does not report an invalid value's path.
"""

import dataclasses
import datetime
import json
import math
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from enum import Enum, EnumType
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
from PIL import Image
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from jev_gguf.errors import RequestError
from jev_gguf.schema import limits
from jev_gguf.schema.request import Json
from jev_gguf.schema.validation import make_depth_error, make_value_count_error, truncate_key

_BYTES_TYPES = bytes | bytearray | memoryview
type KeyValuePairs = Iterable[tuple[Any, Any]]


def convert_body(body: object) -> object:
    """Convert a request body's state and questions to JSON values. Its media are left unchanged."""
    if (pairs := _get_key_value_pairs(body)) is None:
        return body
    converted = dict(_convert_keys(pairs, "body"))
    if "state" in converted:
        converted["state"] = to_json_value(converted["state"], "state")
    if "questions" in converted:
        converted["questions"] = convert_questions(converted["questions"])
    return converted


def convert_questions(questions: object) -> object:
    """Convert each question. A value that is not a mapping is returned unchanged, for `parse_questions` to reject."""
    if (pairs := _get_key_value_pairs(questions)) is None:
        return questions
    return {
        id: _convert_question(question, f"questions.{truncate_key(id)}")
        for id, question in _convert_keys(pairs, "questions")
    }


def to_json_value(value: object, param: str) -> Json:
    return _JsonConverter(param).convert(value, param)


def iter_items(states: Iterable[object]) -> Iterator[object]:
    """Iterate over a DataFrame's rows, or over any other iterable's items."""
    if _is_pandas(states, "DataFrame", "Series", "Index"):
        return iter(_iter_rows(states, "states") if _is_pandas(states, "DataFrame") else _get_column_values(states))
    if isinstance(states, str | _BYTES_TYPES | Mapping | BaseModel) or _is_itertuples_row(states):
        message = f"is a single {type(states).__name__}; pass a list of states, or pass a single state to decide"
        raise RequestError(message, param="states")
    return map(_strip_row_label, states)


def _strip_row_label(item: Any) -> object:
    """Unwrap a `(label, row)` pair from `iterrows`, recognized by the label being the row's name."""
    is_pair = type(item) is tuple and len(item) == 2 and _is_pandas(item[1], "Series")
    return item[1] if is_pair and item[0] is item[1].name else item


def _convert_question(question: object, param: str) -> object:
    if (pairs := _get_key_value_pairs(question)) is None:
        return question
    converted = dict(pairs)
    criteria = converted.get("criteria")
    if _is_pandas(criteria, "Series") and not all(isinstance(label, str) for label in converted["criteria"].index):
        converted["criteria"] = converted["criteria"].array  # a column, whose index does not contain option names
    for name in ("type", "instructions", "criteria"):
        if name in converted:
            converted[name] = to_json_value(converted[name], f"{param}.{name}")
    names = converted.get("criteria")
    if converted.get("type") == "choice" and isinstance(names, list) and not isinstance(criteria, list | tuple):
        if None in names:
            raise RequestError("contains a missing value; remove it with dropna()", param=f"{param}.criteria")
        converted["criteria"] = [_to_key_string(name) for name in names]
    return converted


class _JsonConverter:
    """Converts one request field, enforcing the same size and depth limits as `validate_json`."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._value_count = 0
        self._ancestor_ids: list[int] = []

    def convert(self, value: Any, path: str) -> Json:
        if self._value_count > limits.MAX_VALUES:
            raise make_value_count_error(self._param)
        self._value_count += 1
        if value is None or type(value) in (str, int, bool):
            return value
        if not isinstance(value, dict | list):
            scalar = _convert_scalar(value)
            if scalar is not NotImplemented:
                return scalar
        if id(value) in self._ancestor_ids:
            raise RequestError("contains a circular reference; break the cycle", param=path)
        if len(self._ancestor_ids) > limits.MAX_DEPTH:
            raise make_depth_error(self._param)
        self._ancestor_ids.append(id(value))
        try:
            return self._convert_container(value, path)
        finally:
            self._ancestor_ids.pop()

    def _convert_container(self, value: Any, path: str) -> Json:
        if isinstance(value, Enum) and not isinstance(value, tuple):
            return self.convert(value.value, path)
        if isinstance(value, np.ndarray) and value.ndim == 0:
            return self.convert(value[()], path)
        if isinstance(value, BaseModel):
            return self.convert(self._dump_model(value, path), path)
        if (pairs := _get_key_value_pairs(value)) is not None:
            return {
                name: self.convert(item, f"{path}.{truncate_key(name)}") for name, item in _convert_keys(pairs, path)
            }
        if (elements := _get_elements(value, path)) is not None:
            return [self.convert(item, f"{path}.{index}") for index, item in enumerate(elements)]
        if isinstance(value, _BYTES_TYPES | PurePath | Image.Image):
            hint = "pass text as a str, and an image in images or assets"
        else:
            hint = "sort it into a list" if isinstance(value, Set) else "convert it to text, a list or a dict"
        raise RequestError(f"contains a {type(value).__name__}, which is not a JSON value; {hint}", param=path)

    def _dump_model(self, model: BaseModel, path: str) -> object:
        try:
            return model.model_dump(mode="json", fallback=lambda unknown_value: self.convert(unknown_value, path))
        except TypeError, ValueError, RequestError:  # pydantic cannot serialize NaT, or report an error's path
            return model.model_dump()


def _convert_scalar(value: Any) -> Json:
    """Convert a number, a string, a time or a missing value to JSON. Return NotImplemented for anything else."""
    if isinstance(value, np.datetime64 | np.timedelta64):  # before integers, because timedelta64 is an np.integer
        if np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as"):
            value = value.astype(f"{value.dtype.kind}8[us]")
        time = value.item()
        # `item` returns an int for units that `datetime` cannot represent.
        return NotImplemented if isinstance(time, int) else to_jsonable_python(time)
    if isinstance(value, str):
        return str.__str__(value)  # bypasses a subclass's `__str__`
    if isinstance(value, np.floating):
        value = float(np.format_float_scientific(value))  # shortest round-trip digits, so float32's 0.1 stays 0.1
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    if _is_missing(value):
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID):
        return to_jsonable_python(value)
    return str(value) if _is_pandas(value, "Period", "Interval") else NotImplemented


def _is_missing(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and np.ma.is_masked(value)
    if isinstance(value, Decimal):
        return value.is_nan()
    return _is_pandas(value, "NAType", "NaTType")


def _get_key_value_pairs(value: Any) -> KeyValuePairs | None:
    """Return the key-value pairs if `value` converts to a JSON object, or else None."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, BaseModel):
        return iter(value)  # not `model_dump`: for a Jev SDK question, it replaces an image with a reference
    if _is_itertuples_row(value):
        return zip(value._fields, value, strict=True)
    if isinstance(value, list | tuple):
        return None
    if _is_pandas(value, "Series"):
        return zip(value.index, _get_column_values(value), strict=True)
    if isinstance(value, np.void) and value.dtype.names:
        return ((name, value[name]) for name in value.dtype.names)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return None


def _get_elements(value: Any, path: str) -> Iterable[object] | None:
    """Return the elements if `value` converts to a JSON array, or else None."""
    if _is_pandas(value, "DataFrame"):
        return _iter_rows(value, path)
    if _is_pandas(value, "Series", "Index", "ExtensionArray"):
        return _get_column_values(value)
    is_array = isinstance(value, Sequence | KeysView | ValuesView | EnumType | np.ndarray)
    return value if is_array and not isinstance(value, _BYTES_TYPES) else None


def _iter_rows(table: Any, path: str) -> Iterable[object]:
    """Yield a DataFrame's rows as dicts.

    It is read by column, because pandas' row iterators cast ints to floats, widen float32 or rename columns.
    """
    columns = {name: _get_column_values(column) for name, column in _convert_keys(table.items(), path)}
    rows = zip(range(len(table)), *columns.values(), strict=True)
    return (dict(zip(columns, values, strict=True)) for _, *values in rows)


def _get_column_values(column: Any) -> Iterable[object]:
    """Return a column's values. Iterating over it directly would widen its floats, which adds digits."""
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
    is_float = isinstance(dtype, np.dtype) and dtype.kind == "f"
    values: Iterable[object] = column.to_numpy(dtype, na_value=np.nan) if is_float else column
    return values


def _convert_keys(pairs: KeyValuePairs, path: str) -> Iterator[tuple[str, Any]]:
    seen_names = set()
    for key, value in pairs:
        name = key if type(key) is str else _to_key_string(to_json_value(key, path))
        if name in seen_names:
            raise RequestError(f"has two keys that both convert to {truncate_key(name)!r}; rename one", param=path)
        seen_names.add(name)
        yield name, value


def _to_key_string(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_itertuples_row(value: object) -> bool:
    """Return whether `value` is a row from `itertuples`. Any other named tuple converts to an array, as in `json`."""
    return isinstance(value, tuple) and type(value).__module__.startswith("pandas.") and hasattr(value, "_fields")


def _is_pandas(value: object, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of these pandas classes, by name, as pandas is not a dependency."""
    return any(
        base.__name__ in class_names and base.__module__.split(".")[0] == "pandas" for base in type(value).__mro__
    )
