"""Compiles a JSON schema to questions, and to an output template that their answers fill."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jev_gguf.api.structured.alternatives import Alternative, SchemaExpander, SchemaLocation
from jev_gguf.api.structured.keywords import SUPPORTED_TYPES_HINT, Scalar, ScalarKey, enumerate_scalars, to_scalar_key
from jev_gguf.api.structured.templates import (
    ArrayTemplate,
    ConstantTemplate,
    ObjectTemplate,
    OutputTemplate,
    ScalarTemplate,
    to_json,
)
from jev_gguf.errors import RequestError
from jev_gguf.schema import limits, request
from jev_gguf.schema.answers import Decision
from jev_gguf.schema.request import Option, Question
from jev_gguf.schema.unknown_fields import UnknownFields
from jev_gguf.schema.validation import truncate_key, validate_json

ROOT_ID = "$"
_NOUL_VALUES = ("true", "false")  # a noul is a yes/no question
_UNQUOTED_NAME = re.compile(r"[\w -]+")
_WORD_BREAK = re.compile(r"_+|(?<=[a-z])(?=[A-Z])")
_QUESTION_MARK = re.compile("[?？؟]")


@dataclass(frozen=True)
class CompiledSchema:
    questions: tuple[Question, ...]
    template: OutputTemplate
    values: dict[str, Sequence[str]]  # by question id: the schema value of each option

    def collect_probabilities(self, decision: Decision) -> dict[str, dict[str, float]]:
        return {
            question_id: dict(zip(values, answer.probabilities, strict=True))
            for (question_id, values), answer in zip(self.values.items(), decision.answers, strict=True)
        }


def compile_schema(
    schema: object, param: str, instructions: Sequence[str], unknown_fields: UnknownFields
) -> CompiledSchema:
    """Compile `schema`, whose path in the request is `param`.

    `instructions` are prepended to each question. `unknown_fields` collects the unknown keywords.
    """
    validate_json(schema, param)
    expander = SchemaExpander(schema, param, unknown_fields)
    builder = _QuestionBuilder(expander)
    root = _Field(ROOT_ID, "", param, expander.expand(schema, SchemaLocation(param)))
    template = builder.compile_field(root, (*instructions, root.description))
    if not builder.questions:
        raise RequestError(f"has no field with more than one possible value; {SUPPORTED_TYPES_HINT}", param=param)
    return CompiledSchema(tuple(builder.questions), template, builder.values)


class _LabeledValue(NamedTuple):
    json: Scalar
    label: str | None  # the option's description, from its `anyOf` or `oneOf` branch


@dataclass(frozen=True)
class _Field:
    id: str  # the field's dotted path in the output, which is also its question id
    display_name: str  # the field name in natural language, e.g. "Is rude" for `is_rude`
    param: str
    alternatives: list[Alternative]

    @property
    def description(self) -> str:
        """The description, or else the title if it is not just the field name or a class name."""
        for alternative in self.alternatives:
            if not alternative.is_null:
                title = alternative.keywords.title or ""
                is_informative = (
                    alternative.keywords.properties is None
                    and _humanize_name(title).casefold() != self.display_name.casefold()
                )
                return (alternative.keywords.description or (title if is_informative else "")).strip()
        return ""

    def find_containers(self) -> list[tuple[str, Alternative]]:
        """Return `(type, alternative)` for each alternative of type "object" or "array"."""
        non_enum_alternatives = (alternative for alternative in self.alternatives if alternative.keywords.enum is None)
        return [
            (container_type, alternative)
            for alternative in non_enum_alternatives
            for container_type in ("object", "array")
            if container_type in _infer_types(alternative)
        ]

    def build_child_id(self, name: str) -> str:
        # Quoting keeps the ids of different paths unique.
        segment = name if _UNQUOTED_NAME.fullmatch(name) else to_json(name)
        return segment if self.id == ROOT_ID else f"{self.id}.{segment}"

    def format_instruction(self, *, is_description_shared: bool) -> str:
        """Return the field's line of the instructions: its name, followed by its description if it has one.

        A non-object field omits the name if its description is a question that no sibling has (from a shared `$ref`).
        """
        is_object = any(container_type == "object" for container_type, _ in self.find_containers())
        if not self.description:
            return f"{self.display_name}:" if is_object else f"{self.display_name}?"
        is_standalone = _QUESTION_MARK.search(self.description) and not is_description_shared and not is_object
        return self.description if is_standalone else f"{self.display_name}: {self.description}"


class _QuestionBuilder:
    """Walks a schema and collects its questions. `lines` are the instructions, from the root down to the field."""

    def __init__(self, expander: SchemaExpander) -> None:
        self.questions: list[Question] = []
        self.values: dict[str, Sequence[str]] = {}
        self._expander = expander

    def compile_field(self, field: _Field, lines: tuple[str, ...]) -> OutputTemplate:
        values, containers = self._enumerate_values(field), field.find_containers()
        if not containers:
            return self._compile_scalar(field, values, lines)
        if len(containers) > 1 or any(value.json is not None for value in values):
            message = "is a union (anyOf, oneOf or type) that combines an object or an array with a non-null type"
            raise RequestError(f"{message}; use an enum field for the variant", param=field.param)
        [(container_type, alternative)] = containers
        compile_container = self._compile_object if container_type == "object" else self._compile_array
        return compile_container(field, alternative, lines, nullable=bool(values))

    def _enumerate_values(self, field: _Field) -> list[_LabeledValue]:
        """Return the distinct scalars that the field allows."""
        values_by_key: dict[ScalarKey, _LabeledValue] = {}
        is_exclusive = any(alternative.exclusive for alternative in field.alternatives)
        for alternative in field.alternatives:
            keywords = alternative.keywords
            if keywords.enum is None and keywords.type is None and not _infer_types(alternative):
                raise RequestError(f"has no type; {SUPPORTED_TYPES_HINT}", param=field.param)
            branch_values = {
                to_scalar_key(value): _LabeledValue(value, alternative.label)
                for value in enumerate_scalars(keywords, field.param)
            }
            self._expander.track_size(
                values=len(branch_values), characters=sum(len(to_json(value)) for value in branch_values.values())
            )
            if is_exclusive and not values_by_key.keys().isdisjoint(branch_values):
                raise RequestError("has a value in two branches; use anyOf", param=f"{field.param}.oneOf")
            values_by_key.update(branch_values)
        return list(values_by_key.values())

    def _compile_scalar(self, field: _Field, values: list[_LabeledValue], lines: tuple[str, ...]) -> OutputTemplate:
        if not values:
            raise RequestError("allows no value; check its enum, type and bounds", param=field.param)
        if len(values) == 1:
            return ConstantTemplate(to_json(values[0].json))
        is_boolean = {to_scalar_key(value.json) for value in values} == {to_scalar_key(True), to_scalar_key(False)}
        is_range = all(alternative.keywords.enum is None for alternative in field.alternatives)
        is_range = is_range and all(type(value.json) is int and not value.label for value in values)
        instructions = self._join_instructions(lines)
        if is_boolean:
            values = sorted(values, key=lambda value: not value.json)
            question = request.make_noul_question(field.id, instructions, values[0].label, values[1].label)
        elif is_range and len(values) <= limits.MAX_LEVELS:
            values = sorted(values)
            question = request.make_score_question(field.id, instructions, list(_format_values(values)), field.param)
        else:
            options = [
                Option(name, value.label) for name, value in zip(_build_option_names(values), values, strict=True)
            ]
            question = request.make_choice_question(field.id, instructions, options, field.param)
        self._add_question(question, _format_values(values), field.param)
        return ScalarTemplate(field.id, [to_json(value.json) for value in values])

    def _compile_object(
        self, field: _Field, alternative: Alternative, lines: tuple[str, ...], *, nullable: bool
    ) -> OutputTemplate:
        properties = alternative.keywords.properties
        if not properties:
            raise RequestError(f"is an object with no properties; {SUPPORTED_TYPES_HINT}", param=field.param)
        if missing_names := set(alternative.keywords.required or ()) - properties.keys():
            message = f"lists {truncate_key(min(missing_names))!r}, which is not in properties; add it there"
            raise RequestError(message, param=f"{field.param}.required")
        if nullable:
            instructions = self._join_instructions(
                (*lines, f"Is there any information about {field.display_name or 'this'}?")
            )
            self._add_question(request.make_noul_question(field.id, instructions), _NOUL_VALUES, field.param)
        children = {}
        for name, raw_schema in properties.items():
            self._expander.track_size(characters=len(field.id) + len(name))
            location = alternative.location.descend("properties", name)
            alternatives = self._expander.expand(raw_schema, location)
            children[name] = _Field(field.build_child_id(name), _humanize_name(name), location.param, alternatives)
        description_counts = Counter(child.description for child in children.values())
        field_templates = {}
        for name, child in children.items():
            instruction = child.format_instruction(is_description_shared=description_counts[child.description] > 1)
            field_templates[name] = self.compile_field(child, (*lines, instruction))
        return ObjectTemplate(field_templates, field.id if nullable else None)

    def _compile_array(
        self, field: _Field, alternative: Alternative, lines: tuple[str, ...], *, nullable: bool
    ) -> OutputTemplate:
        keywords, location = alternative.keywords, alternative.location.descend("items")
        item = _Field(field.id, field.display_name, location.param, self._expander.expand(keywords.items, location))
        values = self._enumerate_values(item)
        if not values or any(
            alternative.keywords.enum is None and not alternative.is_null for alternative in item.alternatives
        ):
            raise RequestError("must be an enum, because each array value is a yes/no question", param=item.param)
        min_items = keywords.min_items or 0
        max_items = len(values) if keywords.max_items is None else keywords.max_items
        if min_items > min(max_items, len(values)):
            message = "exceeds maxItems or the number of enum values, each of which appears at most once; lower it"
            raise RequestError(message, param=f"{field.param}.minItems")
        texts = {}
        formatted_values, option_names = _format_values(values), _build_option_names(values)
        for value, formatted_value, option_name in zip(values, formatted_values, option_names, strict=True):
            question_id = field.build_child_id(formatted_value)
            instructions = self._join_instructions((*lines, item.description, f'Does "{option_name}" apply?'))
            question = request.make_noul_question(question_id, instructions, value.label)
            self._add_question(question, _NOUL_VALUES, field.param)
            texts[question_id] = to_json(value.json)
        return ArrayTemplate(texts, min_items, max_items, nullable)

    def _join_instructions(self, lines: tuple[str, ...]) -> str:
        """Join `lines` without duplicates, because clients repeat a class's description as the tool description."""
        self._expander.track_size(characters=sum(map(len, lines)))
        return "\n".join(dict.fromkeys(line.strip() for line in lines if line.strip()))

    def _add_question(self, question: Question, values: Sequence[str], param: str) -> None:
        if len(self.questions) == limits.MAX_QUESTIONS:
            raise RequestError(f"brings the schema to over {limits.MAX_QUESTIONS} questions; split it", param=param)
        self._expander.track_size(characters=len(question.id))
        self.questions.append(question)
        self.values[question.id] = values


def _infer_types(alternative: Alternative) -> frozenset[str]:
    """Return `type`, or infer it from `properties` or `items`.

    Nothing is inferred in a `oneOf`, where a branch without `type` would also match null.
    """
    keywords = alternative.keywords
    if keywords.type is not None or alternative.exclusive:
        return keywords.type or frozenset()
    implied = {"object": keywords.properties, "array": keywords.items}
    return frozenset(type_name for type_name, keyword in implied.items() if keyword is not None)


def _humanize_name(name: str) -> str:
    words = _WORD_BREAK.sub(" ", name).strip()
    return words[:1].upper() + words[1:]


def _format_values(values: list[_LabeledValue]) -> list[str]:
    """Keep strings as they are and serialize other values as JSON. On a collision, such as "1" and 1, serialize all."""
    formatted = [value.json if isinstance(value.json, str) else to_json(value.json) for value in values]
    return formatted if len(set(formatted)) == len(formatted) else [to_json(value.json) for value in values]


def _build_option_names(values: list[_LabeledValue]) -> list[str]:
    """Return a natural-language option name for each value. On a collision, serialize all values as JSON."""
    has_text = any(isinstance(value.json, str) for value in values)
    literal_names = {True: "yes", False: "no", None: "none of these" if has_text else "unknown"}
    names = []
    for value, _ in values:
        if value is None or isinstance(value, bool):
            names.append(literal_names[value])
        else:
            names.append(value if isinstance(value, str) and _humanize_name(value) else to_json(value))
    return names if len(set(names)) == len(names) else [to_json(value.json) for value in values]
