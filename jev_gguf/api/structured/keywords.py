"""The keywords of one JSON Schema object, and the scalar values that they allow."""

import math
import operator
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, model_validator
from pydantic.alias_generators import to_camel

from jev_gguf.errors import RequestError
from jev_gguf.schema import limits

type Scalar = str | int | float | bool | None
SUPPORTED_TYPES_HINT = (
    "a field can be a boolean, an enum, an integer with a minimum and a maximum, an array of an enum's values, "
    "or an object of such fields"
)
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _parse_types(value: object) -> frozenset[str]:
    names: list[Any] = value if isinstance(value, list) else [value]
    if not all(name in _TYPES for name in names):
        raise ValueError(f"must be one or more of {', '.join(_TYPES)}")
    return frozenset([*names, "integer"] if "number" in names else names)


def _validate_scalar(value: object) -> object:
    if isinstance(value, dict | list):
        raise ValueError("must be text, a number, a boolean or null")
    return value


def _validate_number(value: object) -> object:
    if type(value) not in (int, float):
        raise ValueError("must be a number")
    return value


_EnumValue = Annotated[Any, AfterValidator(_validate_scalar)]
_Bound = Annotated[float, PlainValidator(_validate_number)]  # pydantic's own float would round a large integer
_Count = Annotated[int, Field(ge=0)]


class Keywords(BaseModel):
    """The supported keywords. `const` is converted to an `enum` with one value."""

    model_config = ConfigDict(strict=True, alias_generator=to_camel)

    title: str | None = None
    description: str | None = None
    ref: str | None = Field(None, alias="$ref")
    all_of: list[Any] | None = None
    any_of: list[Any] | None = None
    one_of: list[Any] | None = None
    nullable: bool | None = None  # OpenAPI's keyword

    type: Annotated[frozenset[str], PlainValidator(_parse_types)] | None = None
    enum: list[_EnumValue] | None = None
    const: _EnumValue = None
    minimum: _Bound | None = None
    maximum: _Bound | None = None
    exclusive_minimum: _Bound | None = None
    exclusive_maximum: _Bound | None = None
    multiple_of: Annotated[int, Field(gt=0)] | None = None
    min_length: _Count | None = None
    max_length: _Count | None = None

    items: Any = None
    min_items: _Count | None = None
    max_items: _Count | None = None
    properties: dict[str, Any] | None = None
    required: list[str] | None = None
    additional_properties: Any = None

    @model_validator(mode="after")
    def _convert_const_to_enum(self) -> Self:
        if "const" in self.model_fields_set:
            self.enum, self.const = intersect_values(self.enum, [self.const]), None
        return self


class ScalarKey(NamedTuple):
    """A key that compares scalars as JSON does: 1 equals 1.0, but not true."""

    is_boolean: bool
    value: Scalar


def to_scalar_key(value: Scalar) -> ScalarKey:
    return ScalarKey(isinstance(value, bool), value)


def intersect_values(first: list[Scalar] | None, second: list[Scalar]) -> list[Scalar]:
    """Return the values of `second` that are also in `first`. `first=None` allows every value."""
    if first is None:
        return second
    allowed = set(map(to_scalar_key, first))
    return [value for value in second if to_scalar_key(value) in allowed]


def enumerate_scalars(keywords: Keywords, param: str) -> list[Scalar]:
    """Return every scalar that `keywords` allow. Raises RequestError for a type that cannot be enumerated."""
    if keywords.enum is not None:
        return [value for value in keywords.enum if _is_allowed(keywords, value)]
    types = keywords.type or frozenset()
    if "string" in types:
        raise RequestError(f"is free text, which this server does not generate; {SUPPORTED_TYPES_HINT}", param=param)
    if "number" in types:
        message = (
            f"is a number without an enum; {SUPPORTED_TYPES_HINT}. The response includes each answer's probabilities"
        )
        raise RequestError(message, param=param)
    values: list[Scalar] = [True, False] if "boolean" in types else []
    if "integer" in types:
        values += _enumerate_integers(keywords, param)
    return [*values, None] if "null" in types else values


def _enumerate_integers(keywords: Keywords, param: str) -> range:
    lower_bounds = [math.ceil(keywords.minimum)] if keywords.minimum is not None else []
    upper_bounds = [math.floor(keywords.maximum)] if keywords.maximum is not None else []
    if keywords.exclusive_minimum is not None:
        lower_bounds.append(math.floor(keywords.exclusive_minimum) + 1)
    if keywords.exclusive_maximum is not None:
        upper_bounds.append(math.ceil(keywords.exclusive_maximum) - 1)
    if not lower_bounds or not upper_bounds:
        raise RequestError(f"is an integer without both bounds; {SUPPORTED_TYPES_HINT}", param=param)
    step = keywords.multiple_of or 1
    first_value = max(lower_bounds) + -max(lower_bounds) % step
    values = range(first_value, min(upper_bounds) + 1, step)
    if values[limits.MAX_SCHEMA_INTEGERS :]:
        message = (
            f"allows over {limits.MAX_SCHEMA_INTEGERS} integers; narrow its minimum and maximum, or set multipleOf"
        )
        raise RequestError(message, param=param)
    return values


def _is_allowed(keywords: Keywords, value: Scalar) -> bool:
    if keywords.type is not None and _get_json_type(value) not in keywords.type:
        return False
    if value is None or isinstance(value, bool):
        return True
    if isinstance(value, str):
        is_too_long = keywords.max_length is not None and len(value) > keywords.max_length
        return len(value) >= (keywords.min_length or 0) and not is_too_long
    if keywords.multiple_of and Fraction(value) % keywords.multiple_of:
        return False
    bounds = (
        (operator.ge, keywords.minimum),
        (operator.le, keywords.maximum),
        (operator.gt, keywords.exclusive_minimum),
        (operator.lt, keywords.exclusive_maximum),
    )
    return all(compare(value, bound) for compare, bound in bounds if bound is not None)


def _get_json_type(value: Scalar) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {type(None): "null", bool: "boolean", int: "integer", str: "string"}[type(value)]
