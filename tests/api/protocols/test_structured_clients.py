"""OpenAI's client, instructor and LangChain get parsed objects from a real server, with only the base URL changed."""

import enum
import json
import math
from typing import Literal

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response
from pydantic import BaseModel, Field

from tests.helpers import generate_text, make_data_url, make_test_image

SYSTEM, TEXT = "Sort our mail.", "I was charged twice."
MESSAGES = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TEXT}]


class Team(enum.StrEnum):
    BILLING = "billing"
    SHIPPING = "shipping"


class Tone(BaseModel):
    is_rude: bool


class Ticket(BaseModel):
    refund: bool = Field(description="Is a refund wanted?")
    team: Team = Field(description="Who acts?")
    urgency: int = Field(ge=1, le=3, description="How urgent is it?")
    channel: Literal["mail", "phone"] | None = Field(description="How to reply?")
    topics: list[Literal["card", "parcel"]] = Field(description="What is it about?")
    tone: Tone


def make_question(question_type, instructions, criteria=None):
    return {"type": question_type, "instructions": f"{SYSTEM}\n{instructions}", "criteria": criteria}


QUESTIONS = {
    "refund": make_question("noul", "Is a refund wanted?"),
    "team": make_question("choice", "Who acts?", ["billing", "shipping"]),
    "urgency": make_question("score", "How urgent is it?", ["1", "2", "3"]),
    "channel": make_question("choice", "How to reply?", ["mail", "phone", "none of these"]),
    "topics.card": make_question("noul", 'What is it about?\nDoes "card" apply?'),
    "topics.parcel": make_question("noul", 'What is it about?\nDoes "parcel" apply?'),
    "tone.is_rude": make_question("noul", "Tone:\nIs rude?"),
}


@pytest.fixture(scope="module")
def answers(server):
    return server.post_decision({"state": TEXT, "questions": QUESTIONS})["answers"]


@pytest.fixture(scope="module")
def expected(answers):
    """The Ticket built from System One's answers to the same questions."""
    urgency, channel = answers["urgency"]["probabilities"], answers["channel"]["choice"]
    return Ticket(
        refund=answers["refund"]["noul"] >= 0.5,
        team=answers["team"]["choice"],
        urgency=int(max(urgency, key=urgency.get)) + 1,
        channel=None if channel == "none of these" else channel,
        topics=[topic for topic in ("card", "parcel") if answers[f"topics.{topic}"]["noul"] >= 0.5],
        tone=Tone(is_rude=answers["tone.is_rude"]["noul"] >= 0.5),
    )


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


def test_chat_parse_matches_systemone_answers_and_probabilities(client, answers, expected):
    response = client.chat.completions.parse(model="any", messages=MESSAGES, response_format=Ticket, temperature=0)
    assert response.choices[0].message.parsed == expected
    assert "x_warnings" not in response.model_extra
    probabilities = response.x_probabilities
    assert list(probabilities) == list(QUESTIONS)
    assert probabilities["refund"]["true"] == answers["refund"]["noul"]
    assert probabilities["team"] == answers["team"]["probabilities"]
    assert probabilities["urgency"] == dict(zip("123", answers["urgency"]["probabilities"].values(), strict=True))
    assert probabilities["channel"]["null"] == answers["channel"]["probabilities"]["none of these"]


def test_chat_streams_object_with_logprobs(client, expected):
    arguments = {"model": "any", "messages": MESSAGES, "response_format": Ticket, "logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(**arguments, stream_options={"include_usage": True}) as stream:
        response = stream.get_final_completion()
    (choice,) = response.choices
    assert choice.message.parsed == expected
    assert response.usage.prompt_tokens > 0
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    (team,) = [token for token in choice.logprobs.content if token.token == json.dumps(expected.team)]
    probabilities = {json.loads(candidate.token): math.exp(candidate.logprob) for candidate in team.top_logprobs}
    assert probabilities == pytest.approx(response.x_probabilities["team"], abs=1e-6)
    assert (team.top_logprobs[0].logprob, bytes(team.bytes).decode()) == (team.logprob, team.token)


@pytest.mark.parametrize("choice", [openai.omit, "required", {"type": "function", "function": {"name": "Ticket"}}])
def test_chat_returns_tool_call(client, expected, choice):
    tools = [
        openai.pydantic_function_tool(model) for model in ([Tone, Ticket] if isinstance(choice, dict) else [Ticket])
    ]
    arguments = {"model": "any", "messages": MESSAGES, "tools": tools, "tool_choice": choice}
    with client.chat.completions.stream(**arguments) as stream:
        streamed = stream.get_final_completion()
    for response in (client.chat.completions.parse(**arguments), streamed):
        (call,) = response.choices[0].message.tool_calls
        assert (call.function.name, call.function.parsed_arguments) == ("Ticket", expected)
        assert response.choices[0].finish_reason == "tool_calls"
    # The client itself does not check required fields.
    ChatCompletion.model_validate(client.chat.completions.create(**arguments).to_dict())
    for chunk in client.chat.completions.create(**arguments, stream=True):
        ChatCompletionChunk.model_validate(chunk.to_dict())


@pytest.mark.parametrize("input_fields", [{"input": MESSAGES}, {"instructions": SYSTEM, "input": TEXT}])
def test_responses_parse_and_stream_return_object(client, expected, input_fields):
    arguments = {"model": "any", "text_format": Ticket, "include": ["message.output_text.logprobs"], **input_fields}
    with client.responses.stream(**arguments) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    for response in (client.responses.parse(**arguments), streamed):
        assert response.output_parsed == expected
        assert "".join(token.token for token in response.output[0].content[0].logprobs) == "".join(deltas)
        assert "x_warnings" not in response.model_extra


def test_responses_return_tool_call(client, expected):
    arguments = {"model": "any", "input": MESSAGES, "tools": [openai.pydantic_function_tool(Ticket)]}
    with client.responses.stream(**arguments) as stream:
        streamed = stream.get_final_response()
    for response in (client.responses.parse(**arguments), streamed):
        assert response.output[0].parsed_arguments == expected


def test_responses_include_fields_required_by_sdk(client):
    function = {"type": "function", "name": "tone", "parameters": Tone.model_json_schema(), "strict": False}
    text_field = {"format": {"type": "json_schema", "name": "tone", "schema": Tone.model_json_schema()}}
    for arguments, item_type in (({"tools": [function]}, "function_call"), ({"text": text_field}, "message")):
        response = Response.model_validate(client.responses.create(model="any", input=TEXT, **arguments).to_dict())
        assert response.output[0].type == item_type


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor_client_parses_object(client, mode):
    import instructor

    patched = instructor.from_openai(client, mode=instructor.Mode[mode])
    ticket, response = patched.create_with_completion(model="any", messages=list(MESSAGES), response_model=Ticket)
    teams = response.x_probabilities["team"]
    assert isinstance(ticket, Ticket)
    assert ticket.team == max(teams, key=teams.get)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # LangChain dumps OpenAI's own parsed chunk
@pytest.mark.parametrize("use_responses_api", [False, True])
@pytest.mark.parametrize("method", [{}, {"method": "function_calling"}])
def test_langchain_client_parses_object(server, expected, method, use_responses_api):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="any", base_url=f"{server.url}/v1", api_key="any", use_responses_api=use_responses_api)
    model = chat.with_structured_output(Ticket, **method)
    assert model.invoke(MESSAGES) == expected
    assert list(model.stream(MESSAGES))[-1] == expected


def test_multi_field_schema_computes_state_and_image_once(server, client):
    class FiveFields(BaseModel):
        late: bool
        lost: bool
        team: Team
        color: Literal["red", "blue"]
        stars: int = Field(ge=1, le=5)

    text = generate_text(26, 300)
    state_tokens = len(server.client.post("/tokenize", json={"content": text}).json()["tokens"])
    content = [
        {"type": "text", "text": text},
        {"type": "image_url", "image_url": {"url": make_data_url(make_test_image(26))}},
    ]
    counters = ("jev_tokens_computed_total", "jev_images_encoded_total", "jev_questions_total")
    initial_counts = [server.get_metric(name) for name in counters]
    messages = [MESSAGES[0], {"role": "user", "content": content}]
    response = client.chat.completions.parse(model="any", messages=messages, response_format=FiveFields)
    computed_tokens, encoded_count, question_count = (
        server.get_metric(name) - count for name, count in zip(counters, initial_counts, strict=True)
    )
    assert (encoded_count, question_count) == (1, 5)
    assert state_tokens < computed_tokens <= response.usage.prompt_tokens < 2 * state_tokens


def test_free_text_field_is_rejected_with_its_path(client):
    class Summary(Tone):
        reasoning: str

    with pytest.raises(openai.BadRequestError, match=r"free text.*a boolean, an enum") as exc_info:
        client.chat.completions.parse(model="any", messages=MESSAGES, response_format=Summary)
    assert exc_info.value.param == "response_format.json_schema.schema.properties.reasoning"
    with pytest.raises(openai.BadRequestError, match=r"text\.format\.schema\.properties\.reasoning"):
        client.responses.parse(model="any", input=TEXT, text_format=Summary)
