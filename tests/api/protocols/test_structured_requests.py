"""How chat and Responses requests are split into instructions and a state, and which fields are rejected."""

import json
import math

import pytest

from jev_gguf.api.http.forwarder import _compute_routing_keys
from jev_gguf.api.protocols import chat, responses

SCHEMA = {"type": "object", "properties": {"late": {"type": "boolean", "description": "Is it late?"}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "check", "schema": SCHEMA}}
TOOL = {"type": "function", "function": {"name": "check", "parameters": SCHEMA}}
SYSTEM, USER = {"role": "system", "content": "Which bin?"}, {"role": "user", "content": "A jar."}
BINS = ["paper", "glass"]
CHAT_BODY = {"messages": [USER], "response_format": FORMAT}
LONG_TEXT = "word " * 50_000


def parse_instructions_and_state(messages, **fields):
    request = chat.parse_request({"messages": messages, **fields}, {}).request
    (question,) = request.questions
    return question.instructions, request.state


@pytest.mark.parametrize("task", [{"guided_choice": BINS}, {"structured_outputs": {"choice": BINS}}])
def test_vllm_choice_with_system_message_uses_user_message_as_state(server, task):
    assert parse_instructions_and_state([SYSTEM, USER], **task) == ("Which bin?", "A jar.")
    assert parse_instructions_and_state([USER], **task) == ("A jar.", "")
    assert parse_instructions_and_state([SYSTEM, USER], state="Tin.", **task) == ("A jar.", "Tin.")
    body = {"messages": [SYSTEM, USER], "top_logprobs": 5, **task}
    (choice,) = server.client.post("/v1/chat/completions", json=body).json()["choices"]
    choice_body = {"state": "A jar.", "question": "Which bin?", "options": BINS}
    expected = server.client.post("/v1/choice", json=choice_body).json()
    assert choice["message"]["content"] == BINS[expected["choice"]]
    probabilities = {
        candidate["token"]: math.exp(candidate["logprob"])
        for candidate in choice["logprobs"]["content"][0]["top_logprobs"]
    }
    assert probabilities == pytest.approx(dict(zip(BINS, expected["probabilities"], strict=True)), abs=1e-6)


@pytest.mark.parametrize("field", ["options", "levels"])
def test_verdict_question_is_last_user_message(field):
    assert parse_instructions_and_state([SYSTEM, USER], **{field: BINS}) == ("A jar.", [SYSTEM])
    warnings = chat.parse_request({"messages": [USER], field: BINS, "tools": [TOOL]}, {}).request.warnings
    assert warnings == (f"No tool was called, because `{field}` defines the question.",)


@pytest.mark.parametrize(
    "task",
    [
        {"response_format": FORMAT},
        {"response_format": FORMAT, "tools": [TOOL], "tool_choice": "none"},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "text", "json_schema": None}, "tools": [TOOL]},
        {"guided_json": SCHEMA},
        {"structured_outputs": {"json": SCHEMA}},
    ],
)
def test_chat_with_schema_reads_every_message(task):
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "c1"}]}
    developer = {"role": "developer", "content": "Be strict."}
    assert parse_instructions_and_state([USER, USER], **task) == ("Is it late?", "A jar.\nA jar.")
    assert parse_instructions_and_state([SYSTEM, USER, developer, call], **task) == (
        "Which bin?\nBe strict.\nIs it late?",
        [USER, call],
    )
    assert parse_instructions_and_state([SYSTEM, USER], state="Tin.", **task) == (
        "Which bin?\nA jar.\nIs it late?",
        "Tin.",
    )


def test_tool_description_appears_once_in_instructions():
    function = {"name": "check", "description": "A parcel.", "parameters": SCHEMA | {"description": "A parcel."}}
    instructions, _ = parse_instructions_and_state([USER], tools=[{"type": "function", "function": function}])
    assert instructions == "A parcel.\nIs it late?"


@pytest.mark.parametrize(
    ("fields", "param", "hint"),
    [
        ({"n": 2}, "n", "must be 1"),
        ({"logit_bias": {"7": 100}}, "logit_bias", "omit it"),
        ({"bad_words": ["true"]}, "bad_words", "omit it"),
        ({"allowed_token_ids": [7]}, "allowed_token_ids", "omit it"),
        ({"documents": [{"text": "It came a day late."}]}, "documents", "in a message"),
        ({"system": "Be strict."}, "system", "role is system"),
        ({"instructions": "Be strict."}, "instructions", "role is system"),
        ({"json_schema": SCHEMA}, "json_schema", "`response_format`"),
        ({"questions": {"late": {"type": "noul"}}}, "questions", "/v1/systemone"),
        ({"guided_regex": "a+"}, "guided_regex", "send a schema"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar", "send a schema"),
        ({"functions": [TOOL["function"]]}, "functions", "`tools`"),
        ({"options": BINS}, None, "got options and response_format"),
        ({"tools": [TOOL]}, "tool_choice", '"none"'),
        ({"tools": [TOOL, TOOL], "tool_choice": "required"}, "tool_choice", "one function"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice", "one func"),
        ({"tools": [{"type": "custom"}], "tool_choice": "required"}, "tools.0.type", '"function"'),
        ({"response_format": {"type": "json_object"}}, "response_format.type", '"json_schema"'),
        (
            {"response_format": {"type": "json_schema", "json_schema": {}}},
            "response_format.json_schema.schema",
            "required",
        ),
        ({"messages": [USER | {"images": ["AAAA"]}]}, "messages.0.images", '"images"'),
        ({"messages": [{"role": "System", "content": "Which?"}]}, "messages.0.role", "system"),
    ],
)
def test_chat_rejects_unsupported_fields(server, fields, param, hint):
    body = {"messages": [USER], "response_format": FORMAT, "stream": True} | fields
    response = server.client.post("/v1/chat/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert hint in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"background": True}, "background"),
        ({"system": "Be strict."}, "system"),
        ({"state": "Tin."}, "state"),
        ({"messages": [USER]}, "messages"),
        ({"response_format": FORMAT}, "response_format"),
        ({"guided_choice": BINS}, "guided_choice"),
        ({"n": 2}, "n"),
        ({"logit_bias": {"7": 100}}, "logit_bias"),
        ({"text": None}, "text.format"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format.type"),
        ({"instructions": "half \ud800"}, "instructions"),
    ],
)
def test_responses_reject_unsupported_fields(server, fields, param):
    response = server.client.post("/v1/responses", content=json.dumps(responses.EXAMPLE | fields))
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("path", "body", "expected_prefix"),
    [
        ("chat/completions", CHAT_BODY | {"messages": [USER | {"content": LONG_TEXT}]}, "messages: "),
        ("chat/completions", CHAT_BODY | {"state": LONG_TEXT}, "state: "),
        (
            "chat/completions",
            CHAT_BODY | {"messages": [SYSTEM | {"content": LONG_TEXT}, USER]},
            "the question for 'late': ",
        ),
        ("responses", responses.EXAMPLE | {"input": LONG_TEXT}, "input: "),
        ("rerank", {"query": "late", "texts": [LONG_TEXT[:1000]] * 300}, "texts: "),
    ],
    ids=["messages", "state", "system", "input", "texts"],
)
def test_too_long_error_names_protocol_field(server, path, body, expected_prefix):
    error = server.client.post(f"/v1/{path}", json=body).json()["error"]
    assert error["code"] == "max_tokens_exceeded"
    assert error["message"].startswith(expected_prefix)


def test_routing_keys_ignore_instruction_only_system_message():
    def compute_keys(system, user, **task):
        return set(_compute_routing_keys(b"", {"messages": [SYSTEM | {"content": system}, user], **task}, {}))

    rules, other_message = "Be strict. " * 500, USER | {"content": "A box."}
    assert compute_keys(rules, USER, response_format=FORMAT) == compute_keys("Be kind.", USER, response_format=FORMAT)
    assert compute_keys(rules, USER, response_format=FORMAT).isdisjoint(
        compute_keys(rules, other_message, response_format=FORMAT)
    )
    assert not compute_keys(rules, USER, options=BINS).isdisjoint(compute_keys(rules, other_message, options=BINS))
