"""Server-side questions, from `serve --questions` and from `jev-gguf learn`, referenced by id."""

import json
from dataclasses import replace

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from jev_gguf import JevError
from jev_gguf.api.served_questions import ServedQuestions
from jev_gguf.cli import main
from jev_gguf.schema.learned import LinearProbe, LinearProbes
from jev_gguf.schema.request import as_body, parse_questions
from tests.helpers import NOUL, run_cli, run_server

API_KEY = "a-key"
TEAM = {"type": "choice", "instructions": "Who acts?", "criteria": ["billing", "shipping"]}
LATE = {"type": "noul", "instructions": "Is it late?"}
FILE_QUESTIONS = {
    "team": TEAM,
    "mood": {"type": "score", "instructions": "How angry?", "criteria": ["calm", "furious"]},
}


def make_linear_probes(*question_sets, model_id=""):
    """Each of `question_sets` is a `questions` object. Every probe gives the first option a probability of 0.75."""
    questions = [question for question_set in question_sets for question in parse_questions(question_set)]
    probes = [LinearProbe(question, "test", "logits", np.zeros((2, 2)), np.log([3, 1])) for question in questions]
    return LinearProbes("tiny", model_id, tuple(probes))


@pytest.fixture(scope="module")
def question_server(model_dir, server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("questions")
    model_id = server.client.get("/v1/limits").json()["model_id"]
    (directory / "learned.json").write_text(make_linear_probes({"late": LATE, "team": TEAM}, model_id=model_id).dumps())
    (directory / "questions.yaml").write_text(yaml.safe_dump(FILE_QUESTIONS, sort_keys=False))
    flags = ("--threads", 1, "--calibration", directory / "learned.json", "--api-key", API_KEY)
    with run_server(model_dir, *flags, env={"JEV_QUESTIONS": directory / "questions.yaml"}) as question_server:
        question_server.client.headers["x-api-key"] = API_KEY
        yield question_server


def test_questions_route_lists_reusable_bodies_and_requires_api_key(question_server, server):
    listing = question_server.client.get("/v1/questions").json()
    late = as_body(parse_questions({"late": LATE})[0])
    assert listing == {"questions": FILE_QUESTIONS | {"late": late}, "learned": ["team", "late"]}
    assert question_server.post_decision({"state": "jar"}) == question_server.post_decision(
        {"state": "jar", "questions": listing["questions"]}
    )
    assert question_server.client.get("/v1/questions", headers={"x-api-key": "wrong"}).status_code == 401
    assert server.client.get("/v1/questions").json() == {"questions": {}, "learned": []}


def test_question_ids_select_served_questions_and_mix_with_inline_ones(question_server):
    all_answers = question_server.post_decision({"state": "jar"})["answers"]
    selected = question_server.post_decision({"state": "jar", "questions": ["late", "mood"]})
    assert selected["answers"] == {question_id: all_answers[question_id] for question_id in ("late", "mood")}
    assert selected["x_learned"] == ["late"]
    assert selected["answers"]["late"]["noul"] == 0.75
    mixed = question_server.post_decision({"state": "jar", "questions": {"who": "team", **NOUL}})["answers"]
    assert (list(mixed), mixed["who"]) == (["who", "q"], all_answers["team"])


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"questions": ["tema"]}, "available ids: 'team', 'mood', 'late'"),
        ({"questions": {"q": "Is it late?"}}, "neither a question object nor a question id"),
        ({"questions": ["team", "team"]}, "twice"),
        ({"questions": []}, "must be an object"),
        ({"Questions": NOUL}, 'name it "questions"'),
        ({"question": "Is it lost?"}, 'name it "questions"'),
    ],
)
def test_invalid_question_id_or_misspelled_questions_field_is_rejected(question_server, fields, expected_message):
    response = question_server.client.post("/v1/systemone", json={"state": "jar", **fields})
    assert response.status_code == 422
    assert expected_message in response.json()["error"]["message"]


def test_schema_field_uses_matching_linear_probe(question_server):
    schema = {"properties": {"overdue": {"type": "boolean", "description": "Is it late?"}}}
    body = {"input": "jar", "text": {"format": {"type": "json_schema", "schema": schema}}}
    response_body = question_server.client.post("/v1/responses", json=body).json()
    assert response_body["x_learned"] == ["overdue"]
    assert response_body["x_probabilities"] == {"overdue": {"true": 0.75, "false": 0.25}}


def test_ask_command_defaults_to_served_questions(question_server):
    def invoke_ask(*flags):
        return CliRunner().invoke(main, ["ask", "--url", question_server.url, "-s", "jar", *flags])

    assert list(json.loads(invoke_ask("--api-key", API_KEY, "--json").stdout)["answers"]) == ["team", "mood", "late"]
    heading, yes_line, _ = invoke_ask("--api-key", API_KEY, "--id", "late").stdout.splitlines()
    assert (heading, yes_line.split()[-1]) == ("late", "75.0%")
    assert "is missing or invalid; set --api-key" in invoke_ask().stderr


def test_served_questions_reject_conflict_with_learned_question(decider):
    edited_question = LATE | {"instructions": "Is it overdue?"}
    readout_config = replace(decider.pipeline.readout_config, linear_probes=make_linear_probes({"late": LATE}))
    with pytest.raises(JevError, match=r"'late'.*learn"):
        ServedQuestions({"late": edited_question}, readout_config)
    readout_config = replace(
        readout_config, linear_probes=make_linear_probes({"late": LATE}, {"late": edited_question})
    )
    assert ServedQuestions({}, readout_config).bodies["late"]["instructions"] == "Is it overdue?"


def test_invalid_questions_file_fails_before_model_lookup(tmp_path):
    (path := tmp_path / "questions.yaml").write_text("late: {type: noul, instruction: Is it late}")
    result = run_cli("serve", tmp_path / "absent.gguf", "--questions", path, "--port", 0)
    assert result.returncode == 1
    assert "question 'late' has an unknown field 'instruction'" in result.stderr
