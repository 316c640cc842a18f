"""The structured output that an OpenAI request specifies: a response format's JSON schema, or a call to one tool."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import AfterValidator, BaseModel, Field

from jev_gguf.api.structured.schema_compiler import CompiledSchema, compile_schema
from jev_gguf.errors import RequestError
from jev_gguf.schema.unknown_fields import FieldSpec, UnknownFields
from jev_gguf.schema.validation import validate_json, validate_model

type JsonObject = dict[str, Any]


class OutputSpec(NamedTuple):
    schema: object
    param: str  # the path of the schema in the request
    description: str | None = None
    tool_name: str | None = None  # the name of the function to call

    def compile(self, instructions: Sequence[str], unknown_fields: UnknownFields) -> CompiledSchema:
        return compile_schema(self.schema, self.param, [*instructions, self.description or ""], unknown_fields)


class _Format(BaseModel):
    description: str | None = None
    json_schema: Any = Field(alias="schema")


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Any


_FORMAT_FIELDS = FieldSpec(("type", "name", "description", "schema", "strict"), ("description", "schema"))
_FUNCTION_FIELDS = FieldSpec(("type", "name", "description", "parameters", "strict"), ("description", "parameters"))


def reject_field(reason: str) -> AfterValidator:
    """Return a validator that rejects an unsupported field with `reason`, unless the field is empty."""

    def validate_empty(value: object) -> None:
        if value:
            raise ValueError(reason)

    return AfterValidator(validate_empty)


def parse_response_format(
    response_format: JsonObject | None, param: str, unknown_fields: UnknownFields
) -> OutputSpec | None:
    """Parse a response format. Returns None if the format is plain text."""
    if not response_format or {key: value for key, value in response_format.items() if value} == {"type": "text"}:
        return None
    fields, fields_param = _unwrap_fields(response_format, "json_schema", param)
    # llama-server and Fireworks accept a schema with the type json_object.
    if response_format.get("type") != "json_schema" and (
        response_format.get("type") != "json_object" or "schema" not in fields
    ):
        raise RequestError(
            'must be "json_schema", because the questions are derived from a schema', param=f"{param}.type"
        )
    unknown_fields.check_fields(fields, _FORMAT_FIELDS, fields_param)
    body = validate_model(_Format, fields, fields_param)
    validate_json(body.description, f"{fields_param}.description")
    return OutputSpec(body.json_schema, f"{fields_param}.schema", body.description)


def is_tool_forced(tool_choice: object) -> bool:
    return tool_choice not in (None, "auto", "none")


def select_output_spec(
    format_spec: OutputSpec | None, tools: list[JsonObject] | None, tool_choice: object, unknown_fields: UnknownFields
) -> OutputSpec | None:
    """Select `format_spec` or a tool's parameters as the output schema. Returns None if there is neither.

    A forced tool call overrides `format_spec`. Without `format_spec`, `tool_choice="auto"` selects the only tool.
    """
    if not is_tool_forced(tool_choice):
        if not tools or tool_choice == "none":
            return format_spec
        if format_spec:
            message = 'must name a tool or be "none" when a format is set; this server does not choose between them'
            raise RequestError(message, param="tool_choice")
    functions = [_unwrap_fields(tool, "function", f"tools.{i}") for i, tool in enumerate(tools or ())]
    if isinstance(tool_choice, dict) and tool_choice.get("type") == "function":
        name = _unwrap_fields(tool_choice, "function", "tool_choice")[0].get("name")
        functions = [(fields, param) for fields, param in functions if fields.get("name") == name]
    elif tool_choice not in (None, "auto", "required"):
        raise RequestError('must be "none", "auto", "required" or a function', param="tool_choice")
    if len(functions) != 1:
        raise RequestError("must name one function in `tools`; its parameters are the questions", param="tool_choice")
    [(fields, param)] = functions
    if fields.get("type", "function") != "function":
        raise RequestError('must be "function"; its parameters are the questions', param=f"{param}.type")
    unknown_fields.check_fields(fields, _FUNCTION_FIELDS, param)
    function = validate_model(_Function, fields, param)
    validate_json([function.name, function.description], param)
    return OutputSpec(function.parameters, f"{param}.parameters", function.description, function.name)


def _unwrap_fields(outer: JsonObject, key: str, param: str) -> tuple[JsonObject, str]:
    """Return the fields and their path. Chat completions nest them under `key`; Responses keeps them inline."""
    inner = outer.get(key)
    return (inner, f"{param}.{key}") if isinstance(inner, dict) else (outer, param)
