"""/v1/systemone, with the request formats that existing clients send."""

import base64
import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jev_gguf import RequestError
from jev_gguf.api.app import DECISION_ROUTES
from jev_gguf.schema import systemone
from tests.helpers import NOUL, encode_image, get_probabilities, make_data_url, make_test_image

PNG = encode_image(make_test_image(1))
URL, BASE64 = make_data_url(PNG), base64.b64encode(PNG).decode()
FRAMES = [make_data_url(make_test_image(seed)) for seed in (2, 3)]
IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


def make_choice_questions(criteria):
    return {"q": {"type": "choice", "instructions": "Which?", "criteria": criteria}}


@pytest.mark.parametrize(
    "body",
    [
        {"state": "", "questions": make_choice_questions(["late", "lost"])},
        {"state": None, "questions": {"q": {"type": "noul", "criteria": {"true": "it is late"}}}},
        {
            "state": "📦🙂 \x00\x07",
            "questions": make_choice_questions({"ขอบคุณครับ": None, "नमस्ते": "अभिवादन", "ありがとう": ""}),
        },
        {"state": 41.5, "questions": {"q": {"type": "score", "criteria": [None, {"a": 1}]}}},
        {
            "state": {"type": "image", "content": [{"type": "file"}]},
            "questions": NOUL,
            "keep_alive": "5m",
            "model": "x",
        },
        {
            "state": "",
            "questions": make_choice_questions([str(i) for i in range(255)]),
            "images": [],
            "media": None,
            "assets": {},
        },
    ],
)
def test_systemone_accepts_varied_request_shapes(server, body):
    result = server.post_decision(body)
    assert sum(get_probabilities(result)) == pytest.approx(1, abs=1e-6)
    assert result.keys() == {"model", "answers", "usage"}
    assert None not in result["answers"]["q"].get("legend", {}).values()


def test_option_keys_are_nfc_normalized_in_prompt_but_not_in_response(server):
    composed, decomposed = (
        server.post_decision({"state": text, "questions": make_choice_questions([text, "x"])})
        for text in ("é", "e\u0301")
    )
    assert get_probabilities(composed) == get_probabilities(decomposed)
    assert "e\u0301" in decomposed["answers"]["q"]["probabilities"]


@pytest.mark.parametrize(
    "fields",
    [
        {"state": "<image:1>bay", "media": [{"type": "image", "data": BASE64}]},
        {"state": "<image:1>bay", "media": [{"type": "image", "url": URL}]},
        {"state": "<image:1>bay", "media": [{"type": "image", "image": URL}]},
        {"state": "<image:ab>bay", "assets": {"<image:ab>": {"format": "jpg", "data_base64": BASE64}}},
        {"state": "0bay", "assets": {"0": {"type": "image", "format": "png", "data_base64": BASE64}}},
        {"state": "bay", "files": [URL]},
        {"state": "bay", "images": [base64.encodebytes(PNG).decode()]},
        {"state": "bay", "images": [base64.urlsafe_b64encode(PNG).decode().rstrip("=")]},
        {"state": "bay", "images": [{"url": URL}]},
        {"state": "bay", "images": [{"content_type": "image/png", "base64": BASE64}]},
    ],
)
def test_image_input_formats_give_same_answer(server, fields):
    expected = server.post_decision({"state": "bay", "images": [URL], "questions": NOUL})
    assert server.post_decision(fields | {"questions": NOUL}) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"state": "<video:1>", "media": [{"type": "video", "fps": 2, "frames": [{"data": f} for f in FRAMES]}]},
        {
            "state": "v",
            "assets": {"v": {"type": "video", "fps": 2, "frames": [{"data_base64": f[22:]} for f in FRAMES]}},
        },
    ],
)
def test_video_input_formats_give_same_answer(server, fields):
    expected = server.post_decision({"videos": [{"frames": FRAMES, "fps": 2}], "questions": NOUL})
    assert server.post_decision(fields | {"questions": NOUL}) == expected


def test_chat_parts_keep_order_in_prompt(server):
    gif = make_data_url(
        encode_image(make_test_image(2), "GIF", save_all=True, append_images=[make_test_image(3)]), "video/gif"
    )
    parts = [
        {"type": "text", "text": "before"},
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "text", "text": "between"},
        {"type": "video_url", "video_url": {"url": gif, "num_frames": 2}},
    ]
    body = {"state": {"messages": [{"role": "user", "content": parts}]}, "questions": NOUL}
    prompt = server.post_decision(body, debug=1)["x_jev"]["prompts"]["q"]
    assert (
        prompt.index("before")
        < prompt.index(IMAGE_PLACEHOLDER)
        < prompt.index("between")
        < prompt.index("<|video_pad|>")
    )
    assert "base64" not in prompt


def test_asset_keys_are_replaced_longest_first_in_state_and_questions(server):
    assets = {"pic": {"data_base64": BASE64}, "picture": {"data": FRAMES[0]}}
    questions = {"q": {"type": "score", "instructions": "Like pic?", "criteria": ["no", "as picture"]}}
    result = server.post_decision({"state": ["picture", "pic, pic"], "assets": assets, "questions": questions}, debug=1)
    assert result["x_jev"]["prompts"]["q"].count(IMAGE_PLACEHOLDER) == 5
    assert "ture" not in result["x_jev"]["prompts"]["q"]
    assert result["answers"]["q"]["legend"] == {"0": "no", "1": "as picture"}


def make_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("fields", "param", "hint"),
    [
        ({"questions": {}}, "questions", "between 1 and"),
        ({"questions": []}, "questions", "an object"),
        ({"questions": {"q": {"type": "bool"}}}, "questions.q.type", "'noul', 'choice' or 'score'"),
        ({"questions": {"q": {"type": "box"}}}, "questions.q.type", '"box" question'),
        ({"questions": {"q": {"type": "noul", "instructions": 3}}}, "questions.q.instructions", "in quotes"),
        (
            {"questions": make_choice_questions([str(i) for i in range(256)])},
            "questions.q.criteria",
            "between 1 and 255",
        ),
        ({"questions": make_choice_questions(["a", "a"])}, "questions.q.criteria", "distinct"),
        ({"questions": {"q": {"type": "score", "criteria": ["x"] * 11}}}, "questions.q.criteria", "between 1 and 10"),
        ({"questions": {"q": {"type": "noul", "criteria": {"ture": "x"}}}}, "questions.q.criteria", '"true"'),
        ({"questions": {"\ud83d": NOUL["q"]}}, "questions", "send valid Unicode"),
        ({"state": "half \ud83d"}, "state", "send valid Unicode"),
        ({"state": [float("inf")]}, "state", "not finite"),
        ({"state": make_nested_list(70)}, "state", "flatten"),
        ({"images": ["not base64!"]}, "images.0", "base64"),
        ({"images": [{"kind": 1}]}, "images.0", "needs its content"),
        ({"image": URL}, "image", '"images"'),
        ({"audio": [URL]}, "audio", "transcript"),
        ({"state": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "state.0.content.0", "cannot be read"),
        ({"media": [{"type": "image", "data": URL}]}, "state", "<image:1>"),
        ({"state": "<image:1><image:1>", "media": [{"data": URL}]}, "state", "once"),
        (
            {"state": "<image:1>", "media": [{"data": URL}], "questions": make_choice_questions(["<image:1>"])},
            "questions",
            "media placeholder",
        ),
        ({"media": [{"type": "audio", "data": URL}]}, "media.0.type", "image"),
        ({"assets": {"unused": {"data": URL}}}, "assets.unused", "write its key"),
        ({"state": "a", "assets": {"a": {"part": "asset-0"}}}, "assets.a.part", "multipart"),
    ],
)
def test_validation_error_has_param_and_hint(server, fields, param, hint):
    response = server.client.post("/v1/systemone", content=json.dumps({"state": "", "questions": NOUL} | fields))
    body = response.json()
    assert (response.status_code, body["error"]["param"]) == (422, param)
    assert hint in body["error"]["message"]
    assert body["detail"][0]["loc"] == ["body", *param.split(".")]


def test_state_is_required_without_media(server):
    response = server.client.post("/v1/systemone", json={"questions": NOUL})
    assert (response.status_code, response.json()["detail"][0]["type"]) == (422, "missing")


def test_too_long_state_returns_400_max_tokens_exceeded(server):
    response = server.client.post("/v1/systemone", json={"state": "7" * 40_000, "questions": NOUL})
    assert (response.status_code, response.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")


@pytest.mark.parametrize("query", ["debias=0", "debias=x", "debug=2", "debias_margin=nan"])
def test_invalid_query_parameter_is_named_in_error(server, query):
    response = server.client.post(f"/v1/systemone?{query}", json={"state": "", "questions": NOUL})
    assert (response.status_code, response.json()["error"]["param"]) == (422, query.split("=")[0])


FIELD_NAMES = "type role content text state data url frames fps part value label true image_url criteria choices levels"
JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(
    ["", "noul", "choice", "score", "predicate", "image", "video", "image_url", "user", "<image:1>", "\ud800", "é", URL]
)  # fmt: skip
JSON_VALUES = st.recursive(
    JSON_SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELD_NAMES.split()), inner, max_size=3)
    ),
    max_leaves=8,
)


def mutate_value(value, data):
    """Return `value` with one element, at any depth, replaced by a random value."""
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 3)):
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value = value.copy()
        value[key] = mutate_value(value[key], data)
        return value
    return data.draw(JSON_VALUES)


@pytest.mark.parametrize("route", DECISION_ROUTES, ids=lambda route: route.path)
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(data=st.data())
@pytest.mark.slow
def test_parse_request_returns_questions_or_raises_request_error(route, data):
    media = data.draw(
        st.dictionaries(st.sampled_from(list(systemone.MediaFields.model_fields)), JSON_VALUES, max_size=1)
    )
    body = route.example | media
    if data.draw(st.booleans()):
        body = mutate_value(body, data)
    with contextlib.suppress(RequestError):
        request = route.parse_request(body, {}).request
        assert request.questions and all(question.options for question in request.questions)


def test_openrouter_path_matches_systemone(server):
    body = {"model": "typesafe/jev", "state": "bay", "questions": NOUL}
    response = server.client.post("/api/alpha/decisions", json=body)
    assert response.json()["answers"] == server.post_decision(body)["answers"]
    assert server.client.post("/api/alpha/decisions", json={}).status_code == 422
