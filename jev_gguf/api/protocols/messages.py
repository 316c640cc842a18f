"""Converts an OpenAI conversation to the questions' instructions and a state, the input that they are about."""

from functools import partial
from typing import Any

from jev_gguf.api.protocols.content_parts import flatten_content
from jev_gguf.api.routes.decision import ErrorMapper
from jev_gguf.errors import RequestError
from jev_gguf.schema.attachments import Attachments
from jev_gguf.schema.request import SYSTEM_ROLES, Json
from jev_gguf.schema.unknown_fields import FieldSpec

type Message = dict[str, Any]  # has `role`, and a string `content` unless it is a `tool_call` item of `input`

_CALL_TYPES = ("function_call", "custom_tool_call")
_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
_ROLES = ("user", "system", "developer", "assistant")
_ITEM_FIELDS = ("type", "role", "id", "status", "phase", "call_id", "name", "namespace")
_MESSAGE_FIELDS = FieldSpec((*_ITEM_FIELDS, "content"), ("content",), text_field="content")
_CALL_FIELDS = FieldSpec((*_ITEM_FIELDS, "arguments", "input"), ("name", "arguments", "input"))
_OUTPUT_FIELDS = FieldSpec((*_ITEM_FIELDS, "output"), ("output",), text_field="output")
_CHAT_ROLES = (*_ROLES, "tool", "function")
_OPTIONAL_CHAT_KEYS = ("name", "refusal", "tool_calls", "tool_call_id", "function_call")
_CHAT_FIELDS = FieldSpec(("role", "content", *_OPTIONAL_CHAT_KEYS), ("content",), text_field="content")


def parse_input_messages(items: object, attachments: Attachments) -> list[Message]:
    """Parse the `input` of a Decisions or Responses request."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise RequestError("must be text or an array of messages", param="input")
    return [_parse_input_message(item, f"input.{i}", attachments) for i, item in enumerate(items)]


def parse_chat_messages(raw_messages: list[dict[str, Any]], attachments: Attachments) -> list[Message]:
    """Parse the `messages` of a chat completion request."""
    messages = []
    for i, message in enumerate(raw_messages):
        param = f"messages.{i}"
        if message.get("role") not in _CHAT_ROLES:
            raise RequestError(f"must be one of {', '.join(_CHAT_ROLES)}", param=f"{param}.role")
        attachments.unknown_fields.check_fields(message, _CHAT_FIELDS, param)
        content = "" if message.get("content") is None else message["content"]
        extra_fields = {key: message[key] for key in _OPTIONAL_CHAT_KEYS if message.get(key)}
        text = flatten_content(content, f"{param}.content", attachments)
        messages.append({"role": message["role"], "content": text, **extra_fields})
    return messages


def build_state(messages: list[Message]) -> Json:
    """Join the contents if all messages are user messages without `name`; otherwise return `messages` unchanged.

    The default prompt formats serialize a list as JSON text, not as chat turns.
    """
    if all(message["role"] == "user" and "name" not in message for message in messages):
        return "\n".join(message["content"] for message in messages)
    return messages


def split_instructions_and_state(messages: list[Message]) -> tuple[list[str], Json]:
    """System messages become the instructions, and the other messages the state."""
    instructions = [message["content"] for message in messages if message["role"] in SYSTEM_ROLES]
    return instructions, build_state([message for message in messages if message["role"] not in SYSTEM_ROLES])


def create_error_mapper(messages_field: str, raw_body: dict[str, Any]) -> ErrorMapper:
    """Return a function that rewrites errors about the internal `state` and `questions`, unless `raw_body` has them.

    `messages_field` is the name of the request's message list: "messages" or "input".
    """
    absent_fields = {name for name in ("state", "questions") if raw_body.get(name) is None}
    return partial(_map_error_param, messages_field, absent_fields)


def _map_error_param(messages_field: str, absent_fields: set[str], error: RequestError) -> RequestError:
    """Map `param` `state` to `messages_field`. For `questions.ID`, drop `param` and put ID in the message.

    A question is built from several request fields, so no single `param` identifies it.
    """
    root, _, question_id = (error.param or "").partition(".")
    if root not in absent_fields:
        return error
    if root == "state":
        return RequestError(error.reason, param=messages_field, code=error.code)
    subject = f"the question for {question_id!r}:" if question_id else "the questions"
    return RequestError(f"{subject} {error.reason}", code=error.code)


def _parse_input_message(item: object, param: str, attachments: Attachments) -> Message:
    if not isinstance(item, dict):
        raise RequestError("must be a message, a tool call or a tool's output", param=param)
    item_type = item.get("type") or "message"
    if item_type in _CALL_TYPES:
        attachments.unknown_fields.check_fields(item, _CALL_FIELDS, param)
        call = {key: item[key] for key in ("call_id", "namespace", "name", "arguments", "input") if key in item}
        return {"role": "assistant", "tool_call": call}
    if item_type in _OUTPUT_TYPES:
        attachments.unknown_fields.check_fields(item, _OUTPUT_FIELDS, param)
        output = flatten_content(item.get("output"), f"{param}.output", attachments)
        return {"role": "tool", "call_id": item.get("call_id"), "content": output}
    if item_type != "message" or item.get("role") not in _ROLES:
        raise RequestError(
            f"must be a tool call, its output, or a message whose role is {', '.join(_ROLES)}", param=param
        )
    if item.get("tool_calls"):
        message = "is not supported here; send each call as an item of type function_call"
        raise RequestError(message, param=f"{param}.tool_calls")
    attachments.unknown_fields.check_fields(item, _MESSAGE_FIELDS, param)
    return {"role": item["role"], "content": flatten_content(item.get("content"), f"{param}.content", attachments)}
