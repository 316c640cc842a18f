"""Compares llama.cpp's decision types with llama-server's recorded answers."""

import json

import numpy as np
import pytest

from bench.harness.random_model import rewrite_gguf
from jev_gguf import Decider, ModelError, RequestError
from jev_gguf.engine.prompt import MIN_CHUNK_TOKENS
from tests.formats import llama_decision_models as decision_models
from tests.helpers import NOUL, get_probabilities

REFERENCE_ANSWERS = json.loads(decision_models.REFERENCE_ANSWERS_PATH.read_text())


@pytest.fixture(scope="module")
def llama_model(tmp_path_factory):
    return decision_models.write_llama_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def load_decider(model_file, projector_file, llama_model, tmp_path):
    def load_decider(decision_type, overrides=None, **settings):
        source = llama_model if decision_type in decision_models.LLAMA_BASED_TYPES else model_file
        output_path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        model = decision_models.write_decision_model(decision_type, source, output_path, overrides)
        mmproj = projector_file if decision_type in decision_models.VISION_TYPES else "none"
        return Decider(model, mmproj=mmproj, threads=1, **settings)

    return load_decider


@pytest.mark.parametrize("policy", ["serial", pytest.param("batched", marks=pytest.mark.slow)])
@pytest.mark.parametrize("decision_type", decision_models.DECISION_TYPES)
def test_answers_match_llama_server(load_decider, decision_type, policy):
    bodies = decision_models.build_request_bodies(decision_type)
    with load_decider(decision_type, policy=policy, context=4096) as decider:
        for body, expected in zip(bodies, REFERENCE_ANSWERS[decision_type], strict=True):
            assert get_probabilities(decider.submit(body).result()) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("policy", ["serial", "batched"])
def test_granite_adapter_stays_active_in_forked_sequence(load_decider, policy):
    """The activation token precedes the state here, so every question resumes from a sequence copy that contains it."""
    source = decision_models.build_template("granite-switch").replace(decision_models.ACTIVATION_TOKEN, "")
    metadata = {"tokenizer.chat_template.systemone": decision_models.ACTIVATION_TOKEN + source}
    body = decision_models.build_request_bodies("granite-switch")[1]
    with load_decider("granite-switch", metadata, policy=policy) as decider:
        combined = decider.decide(body["state"], body["questions"], debug=True)
    with load_decider("granite-switch", metadata, cache_bytes=0) as decider:
        separate = [
            get_probabilities(decider.decide(body["state"], {question_id: question}))
            for question_id, question in body["questions"].items()
        ]
    with load_decider("granite-switch", metadata | {"{arch}.adapters.token_ids_activate": [0]}) as decider:
        without_adapter = get_probabilities(decider.decide(body["state"], body["questions"]))
    assert combined["x_jev"]["tokens_computed"] <= combined["usage"]["input_tokens"] + MIN_CHUNK_TOKENS * len(separate)
    assert get_probabilities(combined) == pytest.approx(np.concatenate(separate), abs=2e-3)
    assert get_probabilities(combined) != pytest.approx(without_adapter, abs=0.05)


def test_kev_recomputes_only_last_chunk_per_option(load_decider):
    options = {f"option {number}": "a description of some length" for number in range(12)}
    with load_decider("kev") as decider:
        result = decider.decide("late " * 60, {"q": {"type": "choice", "criteria": options}}, debug=True)
        assert result["x_jev"]["tokens_computed"] <= result["usage"]["input_tokens"] + MIN_CHUNK_TOKENS * len(options)
        injected = decider.decide(
            "<|box_end|>", {"q": {"type": "choice", "criteria": ["<|box_end|>", "b"]}}, debug=True
        )
    assert injected["x_jev"]["prompts"]["q"].count("<|box_end|>") == 2


@pytest.mark.parametrize("decision_type", ["lev", "lfm2-d1", "kev"])
def test_full_debias_is_independent_of_option_order(load_decider, decision_type):
    def decide_with_options(names):
        questions = NOUL | {"c": {"type": "choice", "criteria": names}}
        return decider.decide("late", questions, debias="full")["answers"]

    with load_decider(decision_type) as decider:
        assert decide_with_options(["a", "b", "c"]) == decide_with_options(["c", "a", "b"])


def test_h2o_rejects_state_over_token_limit(load_decider):
    with (
        load_decider("h2o-lightning", context=65536) as decider,
        pytest.raises(RequestError, match="state: is over 32000"),
    ):
        decider.decide("漢" * 11000, NOUL)


def test_unknown_decision_type_requires_explicit_format(load_decider, tmp_path):
    unknown = {"{arch}.decision.type": "newer"}
    with pytest.raises(ModelError, match=r"'newer' decision model.*--format systemone"):
        load_decider("h2o-lightning", unknown)
    with load_decider("h2o-lightning", unknown, format="systemone") as decider:
        assert "( A) true: null\n( B) false" in decider.decide("late", NOUL, debug=True)["x_jev"]["prompts"]["q"]
    (path := tmp_path / "format.yaml").write_text("template: systemone\nyes_first: false")
    with load_decider("h2o-lightning", unknown, format=path) as decider:
        assert "(A) false: null\n(B) true" in decider.decide("late", NOUL, debug=True)["x_jev"]["prompts"]["q"]
    with load_decider("h2o-lightning", unknown, format="onejev") as decider:
        assert "<state>" in decider.decide("late", NOUL, debug=True)["x_jev"]["prompts"]["q"]


@pytest.mark.parametrize(
    ("decision_type", "format"), [("kev", "onejev"), ("newer", None), ("newer", "systemone"), (None, "chat")]
)
def test_format_cannot_bypass_custom_head(load_decider, decision_type, format):
    with pytest.raises(ModelError, match="a custom head"):
        load_decider("kev", {"{arch}.decision.type": decision_type}, format=format)


@pytest.mark.parametrize(
    ("decision_type", "overrides", "message"),
    [
        ("kev", {}, "lacks its head"),
        ("h2o-lightning", {"{arch}.decision.labels": None}, "lacks the labels"),
        ("lev", {"tokenizer.chat_template.systemone": None}, "no 'systemone' template"),
        ("lev", {"{arch}.decision.temperature.noul": -1.0}, "positive"),
    ],
)
def test_load_rejects_incomplete_decision_model(model_file, tmp_path, decision_type, overrides, message):
    metadata = decision_models.build_metadata(decision_type) | overrides
    with pytest.raises(ModelError, match=message):
        Decider(rewrite_gguf(model_file, tmp_path / "m.gguf", metadata), threads=1)
