"""Tests the TypeSafe and OpenAI SDKs, and Verdict's routes, against a real server."""

import httpx2
import openai
import pytest
import typesafe_sdk as typesafe

from tests.helpers import NOUL, encode_image, generate_text, make_data_url, make_test_image

QUESTIONS = NOUL | {
    "c": {"type": "choice", "instructions": "Which?", "criteria": {"paper": None, "glass": None}},
    "s": {"type": "score", "instructions": "Which?", "criteria": ["low", "high: very"]},
}
QUESTION_MESSAGES = [{"role": "user", "content": "Which?"}]


@pytest.fixture(scope="module")
def expected_answers(server):
    return server.post_decision({"state": "jar", "questions": QUESTIONS})["answers"]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("compression", [False, "zstd"])
@pytest.mark.parametrize("has_image", [False, True])
def test_typesafe_client_sends_json_compressed_and_multipart_bodies(server, compression, has_image):
    text, png, sent_headers = generate_text(0, 250), encode_image(make_test_image(1)), []
    http_client = httpx2.Client(
        event_hooks={"request": [lambda request: sent_headers.append(request.headers)]}, trust_env=False
    )
    with typesafe.TypeSafeClient(
        api_key="any", base_url=server.url, compression=compression, http_client=http_client
    ) as client:
        result = client.system_one([text, typesafe.Image(png)] if has_image else [text], QUESTIONS, timeout=300)
    assert (sent_headers[0].get("content-encoding") or False) == compression
    assert sent_headers[0]["content-type"].startswith("multipart/") == has_image
    body = {"state": [text, "<image:1>"], "media": [{"data": make_data_url(png)}]} if has_image else {"state": [text]}
    answers = server.post_decision(body | {"questions": QUESTIONS})["answers"]
    assert result.answers["q"].noul == answers["q"]["noul"]
    assert result.answers["c"].probabilities == answers["c"]["probabilities"]
    assert result.answers["s"].score == answers["s"]["score"]
    assert result.request_id


def test_typesafe_client_lists_models_and_parses_errors(server):
    with typesafe.TypeSafeClient(api_key="any", base_url=server.url) as client:
        assert "jev-latest" in [model.name for model in client.models.list().models]
        with pytest.raises(typesafe.TypeSafeBadRequestError, match="limit is"):
            client.system_one("7" * 40_000, NOUL)


def test_openai_decisions_match_systemone_answers(client, expected_answers):
    questions = [
        {"type": "predicate", "instructions": "Is it so?"},
        {"type": "choice", "name": "c", "instructions": "Which?", "choices": [{"value": "paper"}, {"value": "glass"}]},
        {
            "type": "score",
            "instructions": "Which?",
            "levels": [{"label": "low"}, {"label": "high", "description": "very"}],
        },
    ]
    client.decisions.create(model="any", input="jar", questions=questions)  # warms this API key's cache scope
    result = client.decisions.create(model="any", input=[{"role": "user", "content": "jar"}], questions=questions)
    assert "x_warnings" not in result.to_dict()
    type(result).model_validate(result.to_dict())  # the client itself does not check required fields
    predicate, choice, score = result.answers
    assert (predicate.name, predicate.probability) == (None, expected_answers["q"]["noul"])
    assert {entry.value: entry.probability for entry in choice.probabilities} == expected_answers["c"]["probabilities"]
    assert (score.score, score.confidence) == (expected_answers["s"]["score"], expected_answers["s"]["confidence"])
    assert result.usage.input_tokens_details.cached_tokens == result.usage.input_tokens


def test_openai_decisions_preserve_booleans_tool_calls_and_images(client):
    image = {"type": "input_image", "image_url": make_data_url(make_test_image(1))}
    items = [
        {"role": "developer", "content": "rule-1"},
        {"role": "user", "content": [{"type": "input_json", "data": {"fact": 2}}, image]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "will-not"}]},
        {"type": "function_call", "call_id": "c1", "name": "look-up", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "found-it"},
    ]
    question = {"type": "choice", "instructions": [image], "choices": [{"value": True}, {"value": "true"}]}
    result = client.decisions.create(model="any", input=items, questions=[question], extra_query={"debug": 1})
    assert [entry.value for entry in result.answers[0].probabilities] == [True, "true"]
    prompt = result.x_jev["prompts"]["0"]
    assert all(text in prompt for text in ("rule-1", "fact", "will-not", "look-up", "found-it", 'A. true\nB. "true"'))
    assert prompt.count("<|image_pad|>") == 2


@pytest.mark.parametrize(
    ("questions", "expected_message"),
    [
        ([{"id": "a", "type": "yes_no", "question": "Late?"}], "/v1/systemone"),
        ([{"type": "choice", "instructions": "", "choices": [{"value": 1}]}], "questions.0.choices.0.value"),
        ([{"type": "score", "instructions": ""}], "questions.0.levels"),
    ],
)
def test_openai_client_parses_errors(client, questions, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message) as exc_info:
        client.decisions.create(model="any", input="", questions=questions)
    assert exc_info.value.request_id


@pytest.mark.parametrize(
    "task", [{"options": ["paper", "glass"]}, {"structured_outputs": {"choice": ["paper", "glass"]}}]
)
def test_openai_chat_matches_systemone_answers(client, expected_answers, task):
    completion = client.chat.completions.create(
        model="any", messages=QUESTION_MESSAGES, extra_body={"state": "jar", **task}
    )
    assert completion.choices[0].message.content == expected_answers["c"]["choice"]
    assert completion.verdict["probabilities"] == list(expected_answers["c"]["probabilities"].values())


def test_openai_chat_streams_verdict_and_usage(client, expected_answers):
    body = {"state": "jar", "claim": "Is it so?"}
    first, last = client.chat.completions.create(
        model="any", messages=QUESTION_MESSAGES, extra_body=body, stream=True, stream_options={"include_usage": True}
    )
    assert first.choices[0].delta.content == str(expected_answers["q"]["noul"] >= 0.5).lower()
    assert first.verdict == {"probability": expected_answers["q"]["noul"]}
    assert (last.choices, last.usage.completion_tokens) == ([], 0)


def test_openai_chat_reads_or_reports_every_message(client):
    def create_completion(**body):
        messages = [{"role": "user", "content": "evidence"}, *QUESTION_MESSAGES]
        return client.chat.completions.create(model="any", messages=messages, extra_body=body, extra_query={"debug": 1})

    assert "evidence" in create_completion(levels=["a", "b"]).x_jev["prompts"]["score"]
    assert create_completion(levels=["a", "b"], state="jar").x_unread_messages == 1
    for tasks in ({}, {"claim": "x", "levels": ["a", "b"]}):
        with pytest.raises(openai.BadRequestError, match="exactly one"):
            create_completion(**tasks)


def test_openai_client_lists_and_retrieves_models(client):
    model_id, *aliases = (model.id for model in client.models.list())
    assert aliases == ["jev-latest", "jev-preview"]
    assert client.models.retrieve(model_id).id == model_id
    with pytest.raises(openai.NotFoundError, match="not served"):
        client.models.retrieve("another/model")


def test_single_question_routes_match_systemone_answers(server, expected_answers):
    def post_question(route, **body):
        return server.client.post(f"/v1/{route}", json={"state": "jar", **body})

    choice = post_question("choice", question="Which?", options=["paper", "glass"]).json()
    assert ["paper", "glass"][choice["choice"]] == expected_answers["c"]["choice"]
    assert isinstance(choice["latency_ms"], int)
    score = post_question("score", question="Which?", levels=["low", "high: very"]).json()
    assert score["score"] == expected_answers["s"]["score"]
    assert post_question("noul", claim="Is it so?").json()["probability"] == expected_answers["q"]["noul"]
    noul_with_image = post_question("noul", claim="Is it so?", images=[make_data_url(make_test_image(1))]).json()
    assert noul_with_image["probability"] != expected_answers["q"]["noul"]
    assert post_question("choice", question="Which?", options=["paper", " "]).status_code == 400
