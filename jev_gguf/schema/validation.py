"""Validation that applies to the request bodies of every protocol."""

import math
from typing import Any

from pydantic import BaseModel, ValidationError

from jev_gguf.errors import RequestError
from jev_gguf.schema import limits


def validate_model[Model: BaseModel](model: type[Model], value: object, param: str = "") -> Model:
    """Validate `value` as `model`. The RequestError names the first invalid field without echoing its content."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first_error = error.errors(include_input=False, include_url=False)[0]
        path = ".".join(str(part) for part in (param, *first_error["loc"]) if part != "")
        message = {
            "missing": "this field is required",
            "model_type": "must be a JSON object",
            "dict_type": "must be a JSON object",
        }.get(first_error["type"], first_error["msg"].removeprefix("Value error, ").replace("Input should", "must"))
        code = "missing" if first_error["type"] == "missing" else "invalid_request"
        raise RequestError(message, param=path or "body", code=code) from None


def validate_json(value: object, param: str) -> None:
    """Reject what a prompt cannot contain: non-JSON types, NaN, infinity, lone surrogates, excessive depth or size."""
    if value is None or (isinstance(value, str) and value.isascii()):
        return
    level: list[Any] = [value]
    value_count = indentation = 0
    for depth in range(limits.MAX_DEPTH + 1):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, str):
                if not item.isascii() and _has_surrogate(item):
                    raise RequestError("contains half of a surrogate pair; send valid Unicode", param=param)
            elif isinstance(item, dict):
                if not all(isinstance(key, str) for key in item):
                    raise RequestError("object keys must be strings", param=param)
                next_level += item
                next_level += item.values()
            elif isinstance(item, list | tuple):
                next_level += item
            elif isinstance(item, float):
                if not math.isfinite(item):
                    raise RequestError("contains a number that is not finite; send null or a string", param=param)
            elif not (item is None or isinstance(item, int)):
                raise RequestError(f"contains a {type(item).__name__}, which is not a JSON value", param=param)
        if not next_level:
            return
        value_count += len(next_level)
        if value_count > limits.MAX_VALUES:
            raise make_value_count_error(param)
        indentation += depth * len(next_level)  # a lower bound on the characters that pretty-printing adds
        if indentation > limits.MAX_TEXT_CHARS:
            raise make_text_length_error(param)
        level = next_level
    raise make_depth_error(param)


def make_depth_error(param: str) -> RequestError:
    return RequestError(f"is nested more than {limits.MAX_DEPTH} levels deep; flatten it", param=param)


def make_value_count_error(param: str) -> RequestError:
    message = f"contains more than {limits.MAX_VALUES} JSON values, keys included; send fewer"
    return RequestError(message, param=param, code="max_tokens_exceeded")


def make_text_length_error(param: str) -> RequestError:
    message = f"brings the request's text to over {limits.MAX_TEXT_CHARS} characters; shorten it"
    return RequestError(message, param=param, code="max_tokens_exceeded")


def collect_strings(value: object) -> list[str]:
    """Return every string in a validated JSON value, keys included, in unspecified order."""
    strings, stack = [], [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            strings += item
            stack += item.values()
        elif isinstance(item, list | tuple):
            stack += item
    return strings


def truncate_key(key: str) -> str:
    """Truncate a client's key for use in a field path, which is copied for each value under the key."""
    return key if len(key) <= 256 else f"{key[:256]}..."


def _has_surrogate(text: str) -> bool:
    try:
        text.encode()  # ten times faster than a regex search, and both hold the GIL
    except UnicodeEncodeError:
        return True
    return False
