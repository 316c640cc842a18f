"""Chat completions. A request has either a JSON schema, whose fields are the questions, or a single question.

A single question is defined by vLLM's choice fields, or by the `options`, `levels` or `claim` of Verdict, another
decision server. The state is the input that the questions are about.
"""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictBool
from starlette.responses import Response

from jev_gguf.api.protocols.content_parts import flatten_content
from jev_gguf.api.protocols.messages import create_error_mapper, parse_chat_messages, split_instructions_and_state
from jev_gguf.api.protocols.single_question import build_question, build_verdict_fields
from jev_gguf.api.protocols.unsupported_fields import (
    UnsupportedFields,
    UnsupportedSystemPrompt,
    UnsupportedTextConstraint,
)
from jev_gguf.api.routes.decision import DecisionRoute, ResponseRenderer, render_event_stream, render_json
from jev_gguf.api.structured.output_spec import (
    OutputSpec,
    is_tool_forced,
    parse_response_format,
    reject_field,
    select_output_spec,
)
from jev_gguf.api.structured.schema_compiler import CompiledSchema
from jev_gguf.api.structured.templates import RenderedOutput, ScalarTemplate
from jev_gguf.errors import RequestError
from jev_gguf.formats.base import as_text
from jev_gguf.schema import markers, request
from jev_gguf.schema.answers import Decision
from jev_gguf.schema.attachments import Attachments
from jev_gguf.schema.request import SYSTEM_ROLES, Json
from jev_gguf.schema.systemone import ParsedRequest
from jev_gguf.schema.unknown_fields import FieldSpec, UnknownFields
from jev_gguf.schema.validation import validate_json, validate_model

_DeprecatedFunctions = Annotated[Any, reject_field("is not supported; use `tools` and `tool_choice`")]


class StructuredOutputs(BaseModel):
    choice: list[str] | None = None
    json_schema: Any = Field(default=None, alias="json")
    json_object: UnsupportedTextConstraint = None
    regex: UnsupportedTextConstraint = None
    grammar: UnsupportedTextConstraint = None
    structural_tag: UnsupportedTextConstraint = None


class StreamOptions(BaseModel):
    include_usage: StrictBool | None = None


class ChatBody(UnsupportedFields):
    model: str | None = None
    messages: list[dict[str, Any]] = Field(
        min_length=1,
        description="With a schema, system messages are instructions and the other messages are the state. "
        "With Verdict's fields, the last user message is the question.",
    )
    state: Any = Field(None, description="If absent, the state is taken from `messages`.")
    response_format: dict[str, Any] | None = Field(None, description="A JSON schema, whose fields are the questions.")
    tools: list[dict[str, Any]] | None = Field(None, description="The chosen function's parameters are the questions.")
    tool_choice: Any = None
    logprobs: StrictBool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    stream: StrictBool | None = None
    stream_options: StreamOptions | None = None
    # Verdict's fields
    options: list[str] | None = None
    levels: list[str] | None = None
    claim: str | None = None
    # vLLM's fields
    structured_outputs: StructuredOutputs | None = None
    guided_choice: list[str] | None = None
    guided_json: Any = None
    # These would change the response, so they are rejected instead of ignored.
    functions: _DeprecatedFunctions = None
    function_call: _DeprecatedFunctions = None
    json_schema: Annotated[Any, reject_field("is not supported at the top level; put it in `response_format`")] = None
    instructions: UnsupportedSystemPrompt = None


# OpenAI's text generation parameters. Clients send them by default, so they are ignored.
_GENERATION_FIELDS = """
    frequency_penalty max_completion_tokens max_tokens modalities moderation parallel_tool_calls prediction
    presence_penalty prompt_cache_retention reasoning_effort seed service_tier stop store temperature top_p verbosity
"""
_CONTENT_FIELDS = ("messages", "state", "options", "levels", "claim", "response_format", "guided_choice", "tool_choice")
_FIELDS = ChatBody.make_field_spec(*_CONTENT_FIELDS, text_field="state", ignored=_GENERATION_FIELDS.split())
_STRUCTURED_FIELDS = FieldSpec({*StructuredOutputs.model_fields, "json"} - {"json_schema"}, ("choice", "json"))
_QUESTION_FIELDS = FieldSpec(("role", "content", "name"), ("content",), text_field="content")
_VLLM_CHOICE_FIELDS = ("structured_outputs.choice", "guided_choice")


def parse_request(raw_body: Any, uploads: Mapping[str, bytes]) -> ParsedRequest:
    attachments = Attachments(uploads)
    attachments.unknown_fields.check_fields(raw_body, _FIELDS)
    body = validate_model(ChatBody, raw_body)
    attachments.unknown_fields.check_fields(
        raw_body.get("structured_outputs"), _STRUCTURED_FIELDS, "structured_outputs"
    )
    for field in ("messages", "state", "claim"):
        validate_json(getattr(body, field), field)
    field, task = _select_task(body, attachments.unknown_fields)
    if isinstance(task, OutputSpec):
        return _parse_schema_task(body, task, attachments)
    parsed = _parse_question_task(body, field, task, attachments)
    if body.tools and body.tool_choice != "none":
        warnings = (*parsed.request.warnings, f"No tool was called, because `{field}` defines the question.")
        return parsed._replace(request=replace(parsed.request, warnings=warnings))
    return parsed


def _select_task(body: ChatBody, unknown_fields: UnknownFields) -> tuple[str, Any]:
    """Return the one field that defines the task, as its name and its value: an `OutputSpec`, options or a claim."""
    structured = body.structured_outputs or StructuredOutputs()
    tasks: dict[str, Any] = {
        "options": body.options,
        "levels": body.levels,
        "claim": body.claim,
        "structured_outputs.choice": structured.choice,
        "guided_choice": body.guided_choice,
    }
    for field, schema in (("structured_outputs.json", structured.json_schema), ("guided_json", body.guided_json)):
        tasks[field] = None if schema is None else OutputSpec(schema, field)
    provided_tasks = {field: task for field, task in tasks.items() if task is not None}
    output = parse_response_format(body.response_format, "response_format", unknown_fields)
    if not provided_tasks or is_tool_forced(body.tool_choice):
        output = select_output_spec(output, body.tools, body.tool_choice, unknown_fields)
    if output:
        provided_tasks["tools" if output.tool_name else "response_format"] = output
    if len(provided_tasks) != 1:
        provided_fields = " and ".join(provided_tasks) or "none"
        raise RequestError(
            "this server does not generate text; set exactly one of response_format with a JSON schema, a tool, "
            f"guided_choice, structured_outputs, options, levels and claim; got {provided_fields}"
        )
    return provided_tasks.popitem()


def _parse_schema_task(body: ChatBody, output_spec: OutputSpec, attachments: Attachments) -> ParsedRequest:
    instructions, state = split_instructions_and_state(parse_chat_messages(body.messages, attachments))
    if body.state is not None:  # `state` is then the only input, and every message is an instruction
        instructions, state = [*instructions, as_text(state)], body.state
    compiled_schema = output_spec.compile(instructions, attachments.unknown_fields)
    build_response = partial(
        _build_schema_response, compiled_schema, output_spec.tool_name, _resolve_top_logprobs(body)
    )
    return ParsedRequest(body.build_request(state, compiled_schema.questions, attachments), build_response)


def _parse_question_task(body: ChatBody, field: str, option_texts: Any, attachments: Attachments) -> ParsedRequest:
    """Parse a single-question request. `option_texts` is the value of `field`, and is ignored if that is `claim`."""
    has_system_message = any(message.get("role") in SYSTEM_ROLES for message in body.messages)
    if field in _VLLM_CHOICE_FIELDS and has_system_message and body.state is None:
        instructions, state = split_instructions_and_state(parse_chat_messages(body.messages, attachments))
        question_text, ignored_count = "\n".join(instructions), 0
    else:
        question_text, other_messages = _extract_verdict_question(body, attachments)
        state, ignored_count = _resolve_verdict_state(body.state, other_messages)
    if field == "claim":
        question, option_texts = request.make_noul_question("noul", question_text), ["true", "false"]
    else:
        question = build_question("score" if field == "levels" else "choice", question_text, option_texts, field)
    template = ScalarTemplate(question.id, option_texts)
    build_response = partial(_build_question_response, template, ignored_count, _resolve_top_logprobs(body))
    return ParsedRequest(body.build_request(state, (question,), attachments), build_response)


def _extract_verdict_question(body: ChatBody, attachments: Attachments) -> tuple[str, list[dict[str, Any]]]:
    """Return the question (`claim`, or else the last user message) and the remaining messages."""
    messages = [
        {**message, "content": flatten_content(message.get("content") or "", f"messages.{i}.content", attachments)}
        for i, message in enumerate(body.messages)
    ]
    if body.claim and body.claim.strip():
        return body.claim, messages
    last_user_index = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=None)
    if last_user_index is None:
        raise RequestError("must include a user message, which is used as the question", param="messages")
    attachments.unknown_fields.check_fields(
        body.messages[last_user_index], _QUESTION_FIELDS, f"messages.{last_user_index}"
    )
    return messages.pop(last_user_index)["content"], messages


def _resolve_verdict_state(state: Json, other_messages: list[dict[str, Any]]) -> tuple[Json, int]:
    """Return the state and the number of ignored messages. As in Verdict, a `state` replaces `other_messages`."""
    if state is None:
        return other_messages or "", 0
    if any(markers.MEDIA.search(message["content"]) for message in other_messages):
        raise RequestError(
            "contain media that would be ignored because `state` is set; move the media to `images`, or omit `state`",
            param="messages",
        )
    return state, len(other_messages)


def _resolve_top_logprobs(body: ChatBody) -> int | None:
    """Return the number of alternatives to list for each token, or None if logprobs were not requested."""
    return body.top_logprobs or (0 if body.logprobs else None)


def _build_schema_response(
    compiled_schema: CompiledSchema, tool_name: str | None, top_logprobs: int | None, decision: Decision
) -> dict[str, Any]:
    output = RenderedOutput(compiled_schema.template, decision)
    completion = _build_completion(output, tool_name, top_logprobs, decision)
    return completion | {"x_probabilities": compiled_schema.collect_probabilities(decision)}


def _build_question_response(
    template: ScalarTemplate, ignored_count: int, top_logprobs: int | None, decision: Decision
) -> dict[str, Any]:
    completion = _build_completion(RenderedOutput(template, decision), None, top_logprobs, decision)
    completion["verdict"] = build_verdict_fields(decision.answers[0])
    if ignored_count:
        completion["x_unread_messages"] = ignored_count
    return completion


def _build_completion(
    output: RenderedOutput, tool_name: str | None, top_logprobs: int | None, decision: Decision
) -> dict[str, Any]:
    completion_id = os.urandom(12).hex()
    message: dict[str, Any] = {"role": "assistant", "content": output.text}
    choice: dict[str, Any] = {"index": 0, "message": message, "finish_reason": "stop"}
    if tool_name is not None:
        call = {
            "id": f"call_{completion_id}",
            "type": "function",
            "function": {"name": tool_name, "arguments": output.text},
        }
        message.update(content=None, tool_calls=[call])
        choice["finish_reason"] = "tool_calls"
    if top_logprobs is not None:
        choice["logprobs"] = {"content": output.build_logprobs(top_logprobs), "refusal": None}
    return {
        "id": f"chatcmpl-{completion_id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": decision.model,
        "choices": [choice],
        "usage": {
            "prompt_tokens": decision.input_tokens,
            "completion_tokens": 0,
            "total_tokens": decision.input_tokens,
        },
        **decision.extension_fields,
    }


def _select_renderer(raw_body: dict[str, Any]) -> ResponseRenderer:
    include_usage = bool((raw_body.get("stream_options") or {}).get("include_usage"))
    return partial(_render_stream, include_usage=include_usage) if raw_body.get("stream") else render_json


def _render_stream(response_body: dict[str, Any], *, include_usage: bool) -> Response:
    usage, (choice,) = response_body.pop("usage"), response_body["choices"]
    choice["delta"] = choice.pop("message")
    for call in choice["delta"].get("tool_calls", ()):
        call["index"] = 0
    chunks = [response_body | {"object": "chat.completion.chunk"}]
    if include_usage:
        chunks.append(
            {key: chunks[0][key] for key in ("id", "object", "created", "model")} | {"choices": [], "usage": usage}
        )
    return render_event_stream(f"data: {event}" for event in [*map(json.dumps, chunks), "[DONE]"])


EXAMPLE = {
    "messages": [{"role": "user", "content": "Which bin?"}],
    "state": "An empty jam jar.",
    "options": ["paper", "glass"],
}
ROUTE = DecisionRoute(
    "/v1/chat/completions",
    "A schema's fields, or one decision, as a chat completion",
    ChatBody,
    EXAMPLE,
    parse_request,
    _select_renderer,
    select_error_mapper=partial(create_error_mapper, "messages"),
)
