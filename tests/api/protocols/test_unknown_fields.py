"""An unknown field is rejected if it contains a question or model input; otherwise it causes a warning."""

import pytest
from openai.types import DecisionCreateParams
from openai.types.chat import CompletionCreateParams
from openai.types.responses import ResponseCreateParams

from jev_gguf import RequestError
from jev_gguf.api.app import DECISION_ROUTES
from jev_gguf.api.protocols import chat, decisions, responses
from tests.helpers import NOUL, make_data_url, make_test_image

IMAGE_URL = make_data_url(make_test_image(1))
EXAMPLES = {route.path: route.example for route in DECISION_ROUTES}
parametrize_by_route = pytest.mark.parametrize("path", EXAMPLES)


def post_invalid_request(server, path, body):
    response = server.client.post(path, json=body)
    assert response.status_code in (400, 422), response.text
    error = response.json()["error"]
    return error["param"], error["message"]


@pytest.mark.parametrize(
    ("fields", "intended_name"),
    [
        *(({name: "Late?"}, "instructions") for name in ("instruction", "Instructions", "intsructions", "text")),
        ({"frage": "Ist es spät?"}, "instructions"),
        ({"ask": ["遅れていますか"]}, "instructions"),
        ({"instructions": "Late?", "INSTRUCTIONS": "Lost?"}, "instructions"),
        ({"instructions": "Late?", "critera": {"true": "over a day"}}, "criteria"),
        ({"instructions": "Late?", "options": ["yes", "no"]}, "criteria"),
        ({"instructions": "Late?", "images": [IMAGE_URL]}, "images"),
    ],
)
def test_unknown_question_field_with_content_is_rejected(server, decider, fields, intended_name):
    body = {"state": "bay", "questions": {"q": {"type": "noul", **fields}}}
    param, message = post_invalid_request(server, "/v1/systemone", body)
    assert param == f"questions.q.{list(fields)[-1]}"
    assert f'"{intended_name}"' in message
    for call in (decider.decide, decider.decide_many):
        with pytest.raises(RequestError, match=f'"{intended_name}"'):
            call(["bay"], body["questions"])


@pytest.mark.parametrize("criteria", [{"true": "late", "flase": "on time"}, {"true": "late", "yes": "very late"}])
def test_unknown_noul_criteria_key_is_rejected(decider, criteria):
    with pytest.raises(RequestError, match=f"'{list(criteria)[-1]}' would not be read"):
        decider.decide("bay", {"q": {"type": "noul", "criteria": criteria}})


@parametrize_by_route
@pytest.mark.parametrize(
    ("name", "value", "intended_name"),
    [
        ("Images", [IMAGE_URL], "images"),
        ("imgaes", [IMAGE_URL[22:]], "images"),
        ("image_url", "https://example.com/a.png", "images"),
        ("scan", {"url": IMAGE_URL}, "images"),
        ("Videos", ["a.mp4"], "videos"),
        ("asset", {"a": {"part": "a"}}, "assets"),
    ],
)
def test_unknown_field_with_media_is_rejected(server, path, name, value, intended_name):
    param, message = post_invalid_request(server, path, EXAMPLES[path] | {name: value})
    assert param == name
    assert f'"{intended_name}"' in message


@pytest.mark.parametrize("path", [path for path, example in EXAMPLES.items() if "state" in example])
@pytest.mark.parametrize(("name", "value"), [("State", "jar"), ("context", "jar"), ("ticket", {"body": "A jam jar."})])
def test_unknown_field_with_state_is_rejected(server, path, name, value):
    body = {key: example_value for key, example_value in EXAMPLES[path].items() if key != "state"}
    param, message = post_invalid_request(server, path, body | {"images": [IMAGE_URL], name: value})
    assert param == name
    assert '"state"' in message


def make_decision_question(type="choice", **fields):
    return {"questions": [{"type": type, "instructions": "Which?", **fields}]}


@pytest.mark.parametrize(
    ("path", "fields", "param", "hint"),
    [
        (
            "decisions",
            make_decision_question(choices=[{"value": "a", "desc": "b"}]),
            "questions.0.choices.0.desc",
            "description",
        ),
        ("decisions", make_decision_question("predicate", choices=[{"value": "a"}]), "questions.0.choices", '"choice"'),
        ("decisions", {"input": [{"role": "user", "content": "a", "images": ["AA"]}]}, "input.0.images", '"images"'),
        ("decisions", {"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input.0.tool_calls", "function_call"),
        ("chat/completions", {"messages": [{"role": "user", "text": "Which bin?"}]}, "messages.0.text", '"content"'),
        ("rerank", {"instructions": "Prefer refunds."}, "instructions", '"instruction"'),
        ("rerank", {"query": {"text": "late", "images": [IMAGE_URL]}}, "query.images", '"image"'),
        ("rerank", {"documents": [{"text": "lid", "Image": IMAGE_URL}]}, "documents.0.Image", '"image"'),
        ("systemone", {"videos": [{"frames": [IMAGE_URL, IMAGE_URL], "FPS": 2}]}, "videos.0.FPS", '"fps"'),
        ("systemone", {"videos": [{"data": IMAGE_URL, "start_time": 2}]}, "videos.0.start_time", '"start"'),
        ("systemone", {f"field{i}": 1 for i in range(257)}, "field256", "over 256 unknown"),
    ],
)
def test_unknown_nested_field_with_content_is_rejected(server, path, fields, param, hint):
    actual_param, message = post_invalid_request(server, f"/v1/{path}", EXAMPLES[f"/v1/{path}"] | fields)
    assert actual_param == param
    assert hint in message


@parametrize_by_route
def test_unknown_fields_warn_except_those_of_compatible_servers(server, path):
    compatible_fields = {"model": "any", "keep_alive": "5m", "priority": 1, "Images": []}
    assert "x_warnings" not in server.client.post(path, json=EXAMPLES[path] | compatible_fields).json()
    response_body = server.client.post(path, json=EXAMPLES[path] | {"stage": "first try", "image_id": 7}).json()
    assert response_body["x_warnings"] == ["These fields had no effect: 'stage', 'image_id'."]


@pytest.mark.parametrize(
    ("protocol", "parameters"),
    [
        (chat, CompletionCreateParams.__args__[0]),
        (decisions, DecisionCreateParams),
        (responses, ResponseCreateParams.__args__[0]),
    ],
)
def test_openai_sdk_fields_cause_no_warning(protocol, parameters):
    undeclared_fields = parameters.__annotations__.keys() - protocol.ROUTE.body_model.model_fields.keys()
    assert "safety_identifier" in undeclared_fields
    assert not protocol.parse_request(protocol.EXAMPLE | dict.fromkeys(undeclared_fields, "a b"), {}).request.warnings


def test_decider_warns_about_unknown_fields_and_rejects_unreferenced_images(decider):
    questions = {"q": NOUL["q"] | {"weight": 2}}
    for result in (decider.decide("bay", questions), *decider.decide_many(["bay"], questions)):
        assert result["x_warnings"] == ["These fields had no effect: 'questions.q.weight'."]
        assert result["answers"] == decider.decide("bay", NOUL)["answers"]
    with pytest.raises(RequestError, match=r'^scan: .*"images"'):
        decider.submit({"state": "bay", "questions": NOUL, "scan": make_test_image(1)}).result()
