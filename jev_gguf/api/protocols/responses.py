"""OpenAI's Responses API, for a JSON schema in `text.format` or for a function call. Responses are not stored."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictBool
from starlette.responses import Response

from jev_gguf.api.protocols.decisions import build_usage
from jev_gguf.api.protocols.messages import create_error_mapper, parse_input_messages, split_instructions_and_state
from jev_gguf.api.protocols.unsupported_fields import UnsupportedFields
from jev_gguf.api.routes.decision import DecisionRoute, ResponseRenderer, render_event_stream, render_json
from jev_gguf.api.structured.output_spec import parse_response_format, reject_field, select_output_spec
from jev_gguf.api.structured.schema_compiler import CompiledSchema
from jev_gguf.api.structured.templates import RenderedOutput
from jev_gguf.errors import RequestError
from jev_gguf.schema.answers import Decision
from jev_gguf.schema.attachments import Attachments
from jev_gguf.schema.systemone import ParsedRequest
from jev_gguf.schema.unknown_fields import FieldSpec
from jev_gguf.schema.validation import validate_json, validate_model

type JsonObject = dict[str, Any]
_StatefulField = Annotated[
    Any, reject_field("is not supported, because this server is stateless; send the content in `input`")
]
_ChatInput = Annotated[Any, reject_field("is supported only by chat completions; put it in `input`")]
_ChatFormat = Annotated[Any, reject_field("is supported only by chat completions; send a schema in `text.format`")]


class Text(BaseModel):
    format: dict[str, Any] | None = Field(None, description="A JSON schema, whose fields are the questions.")


class ResponsesBody(UnsupportedFields):
    model: str | None = None
    input: Any = Field(
        description="Text, or an array of messages. System messages are instructions, and the rest is the state."
    )
    instructions: str | None = None
    text: Text | None = None
    tools: list[dict[str, Any]] | None = Field(None, description="The chosen function's parameters are the questions.")
    tool_choice: Any = None
    include: list[str] | None = Field(None, description="`message.output_text.logprobs` adds logprobs.")
    top_logprobs: int | None = Field(None, ge=0)
    stream: StrictBool | None = None
    previous_response_id: _StatefulField = None
    conversation: _StatefulField = None
    prompt: _StatefulField = None
    background: Annotated[Any, reject_field("is not supported, because this server is stateless; omit it")] = None
    messages: _ChatInput = None
    state: _ChatInput = None
    response_format: _ChatFormat = None
    structured_outputs: _ChatFormat = None
    guided_choice: _ChatFormat = None
    guided_json: _ChatFormat = None


# OpenAI's text generation and storage parameters. Clients send them by default, so they are ignored.
_GENERATION_FIELDS = """
    access_programs background_options context_management max_output_tokens max_tool_calls moderation
    parallel_tool_calls prompt_cache_retention reasoning service_tier storage_routing store stream_options temperature
    top_p truncation
"""
_FIELDS = ResponsesBody.make_field_spec("input", "instructions", "tool_choice", ignored=_GENERATION_FIELDS.split())
_TEXT_FIELDS = FieldSpec(("format", "verbosity"), ("format",))


def parse_request(raw_body: Any, uploads: Mapping[str, bytes]) -> ParsedRequest:
    attachments = Attachments(uploads)
    unknown_fields = attachments.unknown_fields
    unknown_fields.check_fields(raw_body, _FIELDS)
    body = validate_model(ResponsesBody, raw_body)
    unknown_fields.check_fields(raw_body.get("text"), _TEXT_FIELDS, "text")
    echoed_fields = {
        "text": raw_body.get("text") or {},
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
    }
    for field, value in {"input": body.input, "instructions": body.instructions, **echoed_fields}.items():
        validate_json(value, field)
    format_spec = parse_response_format(body.text.format if body.text else None, "text.format", unknown_fields)
    output_spec = select_output_spec(format_spec, body.tools, body.tool_choice, unknown_fields)
    if output_spec is None:
        message = "must be a JSON schema unless the request has a tool, because this server does not generate text"
        raise RequestError(message, param="text.format")
    instructions, state = split_instructions_and_state(parse_input_messages(body.input, attachments))
    compiled_schema = output_spec.compile([body.instructions or "", *instructions], unknown_fields)
    top_logprobs = body.top_logprobs or (0 if "message.output_text.logprobs" in (body.include or ()) else None)
    build_response = partial(_build_response, compiled_schema, output_spec.tool_name, top_logprobs, echoed_fields)
    return ParsedRequest(body.build_request(state, compiled_schema.questions, attachments), build_response)


def _build_response(
    compiled_schema: CompiledSchema,
    tool_name: str | None,
    top_logprobs: int | None,
    echoed_fields: JsonObject,
    decision: Decision,
) -> JsonObject:
    response_id, output = os.urandom(12).hex(), RenderedOutput(compiled_schema.template, decision)
    logprobs = [] if top_logprobs is None else output.build_logprobs(top_logprobs)
    item: JsonObject
    if tool_name is None:
        part = {"type": "output_text", "text": output.text, "annotations": [], "logprobs": logprobs}
        item = {"type": "message", "id": f"msg_{response_id}", "role": "assistant", "content": [part]}
    else:
        item = {"type": "function_call", "id": f"fc_{response_id}", "call_id": f"call_{response_id}", "name": tool_name}
        item |= {"arguments": output.text} | ({"logprobs": logprobs} if logprobs else {})
    return {
        "id": f"resp_{response_id}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "completed",
        "error": None,
        "incomplete_details": None,
        "model": decision.model,
        "output": [item | {"status": "completed"}],
        **echoed_fields,
        "parallel_tool_calls": False,
        "store": False,
        "usage": build_usage(decision),
        "x_probabilities": compiled_schema.collect_probabilities(decision),
        **decision.extension_fields,
    }


def _select_renderer(raw_body: JsonObject) -> ResponseRenderer:
    return _render_stream if raw_body.get("stream") else render_json


def _render_stream(response_body: JsonObject) -> Response:
    events = [
        {"type": f"response.{name}", "sequence_number": sequence_number, **fields}
        for sequence_number, (name, fields) in enumerate(_generate_events(response_body))
    ]
    return render_event_stream(f"event: {event['type']}\ndata: {json.dumps(event)}" for event in events)


def _generate_events(response_body: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """Yield each stream event's name and fields. Clients accumulate deltas, so each part is first added empty."""
    (item,) = response_body["output"]
    is_message = item["type"] == "message"
    initial_response: JsonObject = response_body | {"status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": initial_response}
    yield "in_progress", {"response": initial_response}
    empty_content: JsonObject = {"content": []} if is_message else {"arguments": ""}
    yield "output_item.added", {"output_index": 0, "item": item | empty_content | {"status": "in_progress"}}
    item_location = {"item_id": item["id"], "output_index": 0}
    if is_message:
        (part,) = item["content"]
        item_location["content_index"] = 0
        yield "content_part.added", item_location | {"part": part | {"text": "", "logprobs": []}}
        yield "output_text.delta", item_location | {"delta": part["text"], "logprobs": part["logprobs"]}
        yield "output_text.done", item_location | {"text": part["text"], "logprobs": part["logprobs"]}
        yield "content_part.done", item_location | {"part": part}
    else:
        yield "function_call_arguments.delta", item_location | {"delta": item["arguments"]}
        yield "function_call_arguments.done", item_location | {"name": item["name"], "arguments": item["arguments"]}
    yield "output_item.done", {"output_index": 0, "item": item}
    yield "completed", {"response": response_body}


_EXAMPLE_PROPERTY = {"description": "Which bin?", "enum": ["paper", "glass"]}
EXAMPLE = {
    "input": "An empty jam jar.",
    "text": {"format": {"type": "json_schema", "name": "waste", "schema": {"properties": {"bin": _EXAMPLE_PROPERTY}}}},
}
ROUTE = DecisionRoute(
    "/v1/responses",
    "A schema's fields, as a response",
    ResponsesBody,
    EXAMPLE,
    parse_request,
    _select_renderer,
    select_error_mapper=partial(create_error_mapper, "input"),
)
