"""Expands a schema's `$ref`, `allOf`, `anyOf` and `oneOf` into a flat list of alternatives."""

from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from pydantic.alias_generators import to_camel

from jev_gguf.api.structured.keywords import SUPPORTED_TYPES_HINT, Keywords, intersect_values
from jev_gguf.errors import RequestError
from jev_gguf.schema import limits
from jev_gguf.schema.unknown_fields import FieldSpec, UnknownFields
from jev_gguf.schema.validation import make_text_length_error, truncate_key, validate_model

# Annotations and identifiers, and two constraints that are safe to ignore: `format`, because every output string is an
# enum value, and `uniqueItems`, because output arrays have no duplicates.
_IGNORED_KEYWORDS = """
    $anchor $comment $defs $id $schema default definitions deprecated discriminator example examples format
    propertyOrdering readOnly uniqueItems writeOnly
"""
_UNSUPPORTED_KEYWORD_NAMES = """
    $dynamicRef $recursiveRef additionalItems contains dependencies dependentRequired dependentSchemas else if
    maxContains maxProperties minContains minProperties not pattern patternProperties prefixItems propertyNames then
    unevaluatedItems unevaluatedProperties
"""
_UNSUPPORTED_KEYWORDS = frozenset(_UNSUPPORTED_KEYWORD_NAMES.split())
_FIELDS = FieldSpec(
    {*(field.alias or name for name, field in Keywords.model_fields.items()), *_IGNORED_KEYWORDS.split()},
    content_fields=("description", "enum", "minItems", "maxItems", "multipleOf"),
)
_COMBINATORS = ("ref", "all_of", "any_of", "one_of", "nullable")
_NULL = Keywords.model_validate({"type": "null"})


@dataclass(frozen=True)
class SchemaLocation:
    """The location of a subschema. `param` is its dotted path in the request, as if every `$ref` were inlined."""

    param: str
    depth: int = 0
    refs: tuple[str, ...] = ()  # the `$ref`s followed to reach this location

    def descend(self, *names: str) -> SchemaLocation:
        return SchemaLocation(".".join([self.param, *map(truncate_key, names)]), self.depth + 1, self.refs)


@dataclass(frozen=True)
class Alternative:
    keywords: Keywords  # every field in `_COMBINATORS` is None
    location: SchemaLocation
    label: str | None = None  # describes this alternative's values, whereas `keywords.description` describes the field
    exclusive: bool = False  # a branch of a `oneOf`, so no other alternative may share a value with it

    @property
    def is_null(self) -> bool:
        return self.keywords.type == _NULL.type or self.keywords.enum == [None]


class SchemaExpander:
    """Expands the subschemas of one schema. A few references can expand to millions of values, so work is limited."""

    def __init__(self, root: object, param: str, unknown_fields: UnknownFields) -> None:
        self._root = root
        self._param = param
        self._unknown_fields = unknown_fields
        self._value_count = self._character_count = 0

    def track_size(self, *, values: int = 0, characters: int = 0) -> None:
        """Add to the expanded schema's value and character counts, and raise if either exceeds its limit."""
        self._value_count += values
        self._character_count += characters
        if self._value_count > limits.MAX_SCHEMA_VALUES:
            message = f"expands to over {limits.MAX_SCHEMA_VALUES} keywords and values; use fewer fields"
            raise RequestError(message, param=self._param, code="max_tokens_exceeded")
        if self._character_count > limits.MAX_TEXT_CHARS:
            raise make_text_length_error(self._param)

    def expand(self, raw_schema: object, location: SchemaLocation) -> list[Alternative]:
        """Return alternatives such that a value matches `raw_schema` if it matches any one of them."""
        keywords = self._parse_keywords(raw_schema, location)
        groups = [self.expand(item, location.descend()) for item in keywords.all_of or ()]
        if keywords.ref is not None:
            groups.append(self._expand_reference(keywords.ref, location))
        if keywords.any_of is not None:
            groups.append(self._expand_branches(keywords.any_of, location))
        if keywords.one_of is not None:
            groups.append([replace(item, exclusive=True) for item in self._expand_branches(keywords.one_of, location)])
        result = [Alternative(keywords.model_copy(update=dict.fromkeys(_COMBINATORS)), location)]
        for group in groups:
            result = [self._merge_alternatives(outer, inner) for outer in result for inner in group]
        if keywords.nullable and not any(item.is_null for item in result):
            result.append(Alternative(_NULL, location))
        return result

    def _parse_keywords(self, raw_schema: object, location: SchemaLocation) -> Keywords:
        if location.depth > limits.MAX_SCHEMA_DEPTH:
            raise RequestError(
                f"is nested over {limits.MAX_SCHEMA_DEPTH} schemas deep; flatten it", param=location.param
            )
        if not isinstance(raw_schema, dict):
            raise RequestError(f"must be a JSON schema, as an object; {SUPPORTED_TYPES_HINT}", param=location.param)
        self.track_size(
            values=1 + sum(1 + len(value) if isinstance(value, list | dict) else 1 for value in raw_schema.values()),
            characters=sum(len(value) for value in raw_schema.values() if isinstance(value, str)),
        )
        if unsupported := _UNSUPPORTED_KEYWORDS.intersection(raw_schema):
            raise RequestError(
                f"is not supported; omit it: {SUPPORTED_TYPES_HINT}", param=f"{location.param}.{min(unsupported)}"
            )
        if "$id" in raw_schema and raw_schema is not self._root:
            message = "is supported only at the root, because it changes how $ref is resolved"
            raise RequestError(message, param=f"{location.param}.$id")
        self._unknown_fields.check_fields(raw_schema, _FIELDS, location.param)
        return validate_model(Keywords, raw_schema, location.param)

    def _expand_reference(self, ref: str, location: SchemaLocation) -> list[Alternative]:
        param = f"{location.param}.$ref"
        if ref in location.refs:
            raise RequestError(f"{truncate_key(ref)!r} is recursive; inline the nesting levels you need", param=param)
        base, *segments = unquote(ref).split("/")
        target: Any = self._root if base == "#" else None
        for segment in segments:
            if isinstance(target, list):
                self.track_size(values=len(target))
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(segment.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if target is None:
            message = f"{truncate_key(ref)!r} is not in this schema; add the definition to it, as in '#/$defs/Name'"
            raise RequestError(message, param=param)
        return self.expand(target, replace(location.descend(), refs=(*location.refs, ref)))

    def _expand_branches(self, branches: list[Any], location: SchemaLocation) -> list[Alternative]:
        """Expand `anyOf` or `oneOf` branches, turning each branch's description into the label of its values.

        If only one alternative is non-null, it keeps its description, which then describes the field.
        """
        alternatives = [alternative for branch in branches for alternative in self.expand(branch, location.descend())]
        has_multiple = sum(not alternative.is_null for alternative in alternatives) > 1
        return [
            _move_description_to_label(alternative) if has_multiple or alternative.is_null else alternative
            for alternative in alternatives
        ]

    def _merge_alternatives(self, outer: Alternative, inner: Alternative) -> Alternative:
        """Return the alternative that matches only the values that match both `outer` and `inner`."""
        first, second, param = outer.keywords, inner.keywords, outer.location.param
        description = "\n".join(text for text in (first.description, second.description) if text)
        update: dict[str, Any] = {"title": first.title or second.title, "description": description}
        if first.type is not None and second.type is not None:
            update["type"] = first.type & second.type
        if second.enum is not None:
            update["enum"] = intersect_values(first.enum, second.enum)
        for name, value in vars(second).items():
            if value is None or name in update:
                continue
            if getattr(first, name) is not None:
                message = "is specified twice through $ref, allOf, anyOf or oneOf; specify it once"
                raise RequestError(message, param=f"{param}.{to_camel(name)}")
            update[name] = value
        for keywords, other_keywords in ((first, second), (second, first)):
            if keywords.additional_properties not in (None, True) and other_keywords.properties:
                message = "applies to the properties of another subschema; move it to that subschema"
                raise RequestError(message, param=f"{param}.additionalProperties")
        self.track_size(
            values=len(update) + len(first.enum or ()) + len(second.enum or ()), characters=len(description)
        )
        label, exclusive = inner.label or outer.label, outer.exclusive or inner.exclusive
        return Alternative(first.model_copy(update=update), inner.location, label, exclusive)


def _move_description_to_label(branch: Alternative) -> Alternative:
    keywords = branch.keywords
    # The title of a branch with several values is only a class name.
    title = keywords.title if len(keywords.enum or ()) == 1 else None
    stripped_keywords = keywords.model_copy(update={"title": None, "description": None})
    return replace(branch, keywords=stripped_keywords, label=branch.label or keywords.description or title)
