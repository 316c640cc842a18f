"""Validates real responses against their schemas in /openapi.json."""

import json

import jsonschema
import pytest

from jev_gguf.api.app import DECISION_ROUTES
from jev_gguf.api.errors import convert_exception_to_response
from jev_gguf.errors import ModelError, OverloadedError, UnavailableError
from tests.helpers import encode_image, make_data_url, make_test_image


@pytest.fixture(scope="module")
def response_validator(server):
    """The published schemas allow additional fields for future releases. This validator rejects them."""
    document = server.client.get("/openapi.json").json()
    strict_schemas = {
        name: {"additionalProperties": False} | schema for name, schema in document["components"]["schemas"].items()
    }

    def validate_response(path, status, body):
        responses = document["paths"][path]["post"]["responses"]
        response_spec = responses.get(str(status)) or responses[f"{status // 100}XX"]
        jsonschema.Draft202012Validator(
            response_spec["content"]["application/json"]["schema"] | {"components": {"schemas": strict_schemas}}
        ).validate(body)

    return validate_response


@pytest.mark.parametrize("route", DECISION_ROUTES, ids=lambda route: route.path)
def test_responses_and_errors_match_schemas(server, response_validator, route):
    pages, video = (
        encode_image(make_test_image(1), image_format, save_all=True, append_images=[make_test_image(2)])
        for image_format in ("TIFF", "GIF")
    )
    media = {"images": [make_data_url(pages)], "videos": [make_data_url(video)]}
    for statuses, request in (
        ({200}, {"json": route.example}),
        ({200}, {"json": route.example | media, "params": {"debug": 1, "debias": 2}}),
        ({400, 422}, {"json": {}}),
        ({400}, {"content": b"junk", "headers": {"Content-Encoding": "gzip"}}),
        ({415}, {"content": b"junk", "headers": {"Content-Encoding": "br"}}),
    ):
        response = server.client.post(route.path, **request)
        assert response.status_code in statuses, response.text
        response_validator(route.path, response.status_code, response.json())
    for error in (OverloadedError("full"), UnavailableError("loading"), ModelError("failed")):
        response = convert_exception_to_response(error, route.path)
        response_validator(route.path, response.status_code, json.loads(response.body))


@pytest.mark.parametrize("question", [{"levels": ["low", "high"]}, {"claim": "It is glass."}])
def test_chat_verdicts_match_schema(server, response_validator, question):
    messages = [{"role": "system", "content": "Ignored."}, {"role": "user", "content": "How so?"}]
    response_body = server.client.post(
        "/v1/chat/completions", json={"state": "A jar.", "messages": messages, **question}
    ).json()
    assert "x_unread_messages" in response_body
    response_validator("/v1/chat/completions", 200, response_body)


def test_tei_response_matches_schema(server, response_validator):
    response_body = server.client.post("/rerank", json={"query": "late", "texts": ["lid"], "return_text": True}).json()
    response_validator("/v1/rerank", 200, response_body)


@pytest.mark.parametrize("as_tool", [False, True])
def test_structured_output_with_logprobs_matches_schema(server, response_validator, as_tool):
    schema = {"type": "object", "properties": {"glass": {"type": "boolean"}}}
    output_format, function = {"type": "json_schema", "schema": schema}, {"name": "sort", "parameters": schema}
    messages = [{"role": "user", "content": "A jar."}]
    if as_tool:
        chat_fields = {"tools": [{"type": "function", "function": function}]}
        responses_fields = {"tools": [{"type": "function", **function}]}
    else:
        chat_fields = {"response_format": output_format}
        responses_fields = {"text": {"format": output_format}}
    for path, body in (
        ("/v1/chat/completions", chat_fields | {"messages": messages}),
        ("/v1/responses", responses_fields | {"input": messages}),
    ):
        response = server.client.post(path, json=body | {"top_logprobs": 2})
        assert '"token":"false"' in response.text
        response_validator(path, 200, response.json())


def test_schemas_reject_response_of_other_route(server, response_validator):
    response_body = server.client.post("/v1/noul", json={"claim": "It is glass."}).json()
    for path in {route.path for route in DECISION_ROUTES} - {"/v1/noul"}:
        with pytest.raises(jsonschema.ValidationError):
            response_validator(path, 200, response_body)
