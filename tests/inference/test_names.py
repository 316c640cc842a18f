"""The mechanics of the `names` readout, on random-weight models. The fallback model's tests check its accuracy."""

import asyncio
from contextlib import closing

import numpy as np
import pytest

from jev_gguf import Decider, ModelError, RequestError
from jev_gguf.api.protocols import rerank
from jev_gguf.engine.continuations import Continuations
from jev_gguf.engine.prompt import Prompt
from jev_gguf.inference.scoring import names
from jev_gguf.offline.backends.local import LocalBackend
from jev_gguf.schema.request import parse_questions
from tests.helpers import NOUL, generate_text, get_probabilities, make_data_url, make_test_image

OPTIONS = ["card lost", "card payment fee", "refund", "late parcel"]
IMAGE = make_data_url(make_test_image(1))


def make_choice_questions(criteria, instructions="What is it about?"):
    return {"q": {"type": "choice", "instructions": instructions, "criteria": criteria}}


ALL_TYPE_QUESTIONS = make_choice_questions(OPTIONS) | {
    "noul": NOUL["q"],
    "score": {"type": "score", "criteria": ["calm", "very angry"]},
}


@pytest.fixture(scope="module")
def names_decider(model_dir):
    """A hybrid vision model with readout="names"."""
    with Decider(model_dir, threads=1, format="chat", readout="names", context=1024) as decider:
        yield decider


def get_debug_info(decider, state, questions, **options):
    return decider.decide(state, questions, debug=True, **options)["x_jev"]


def compute_log_probs(decider, prompt, continuation):
    """Return the token log-probabilities of one continuation, after a prompt that is tokenized as one string."""
    runtime = decider.pipeline.runtime
    tokenize = runtime.compiler.tokenizer.vocabulary.tokenize
    token_ids = tokenize(prompt)
    continuations = Continuations(
        Prompt(token_ids[:0], token_ids), [tokenize(f" {continuation}")], runtime.engine.limits
    )
    return continuations.get_log_probs(runtime.engine.submit(continuations.prompts).result().outputs)[0]


def compute_token_pmi(decider, prompt, null_prompt, continuation):
    return compute_log_probs(decider, prompt, continuation) - compute_log_probs(decider, null_prompt, continuation)


def get_state_and_null_prompts(decider, questions):
    return [get_debug_info(decider, state, questions)["prompts"]["q"] for state in ("door open", "")]


def test_names_logit_is_pmi_of_name_and_description(names_decider):
    questions = make_choice_questions({"card_lost": "a stolen wallet", "refund": None})
    debug_info = get_debug_info(names_decider, "door open", questions)
    assert debug_info["replies"]["q"] == [["card lost", "a stolen wallet"], ["refund"]]
    assert "refund" not in debug_info["prompts"]["q"]
    prompt, null_prompt = get_state_and_null_prompts(names_decider, questions)
    token_pmi = [
        np.concatenate([compute_token_pmi(names_decider, prompt, null_prompt, text) for text in texts])
        for texts in debug_info["replies"]["q"]
    ]
    temperature = names.compute_temperature(*parse_questions(questions), np.mean([len(pmi) for pmi in token_pmi]))
    assert debug_info["logits"]["q"] == pytest.approx([pmi.sum() / temperature for pmi in token_pmi], abs=1e-3)


def test_catch_all_option_has_fixed_logit_among_single_token_options(names_decider):
    questions = make_choice_questions(["A", "Other", "B"])
    debug_info = get_debug_info(names_decider, "door open", questions)
    assert debug_info["replies"]["q"] == [["A"], [], ["B"]]
    prompt, null_prompt = get_state_and_null_prompts(names_decider, questions)
    first_pmi, second_pmi = (compute_token_pmi(names_decider, prompt, null_prompt, text) for text in "AB")
    assert (len(first_pmi), len(second_pmi)) == (1, 1)
    assert debug_info["logits"]["q"] == pytest.approx([first_pmi[0], names.CATCH_ALL_LOGIT, second_pmi[0]], abs=1e-3)


@pytest.mark.parametrize(
    ("criteria", "expected_continuations"),
    [
        ({"opt_1": "late", "opt_2": "lost", "opt_10": "none of these"}, [["late"], ["lost"], []]),
        ({"A": "late", "B": None}, [["late"], ["B"]]),
        ({"Option a": "late", "Option b": "lost"}, [["late"], ["lost"]]),
        ({"late": "late", "lost": {"also": "stolen"}}, [["late"], ["lost", '{\n  "also": "stolen"\n}']]),
        (["late", "other", "unknown"], [["late"], ["other"], ["unknown"]]),
        (["other"], [["other"]]),
        (["", " "], [[""], [""]]),
    ],
)
def test_names_readout_selects_continuations_per_option(names_decider, criteria, expected_continuations):
    debug_info = get_debug_info(names_decider, "door", make_choice_questions(criteria))
    assert debug_info["replies"]["q"] == expected_continuations


def test_names_logits_ignore_option_order_and_debias(names_decider):
    def compute_logits(criteria, **options):
        return get_debug_info(names_decider, "door shut", make_choice_questions(criteria), **options)["logits"]["q"]

    logits = compute_logits(OPTIONS)
    assert compute_logits(OPTIONS[::-1]) == logits[::-1]
    assert compute_logits(OPTIONS, debias="full") == logits


def test_names_readout_uses_question_as_evidence_without_state(names_decider):
    first_logits, second_logits = (
        get_debug_info(names_decider, "", make_choice_questions(OPTIONS, text))["logits"]["q"]
        for text in ("Is it late?", "Is it lost?")
    )
    assert len({*first_logits, *second_logits}) == 2 * len(OPTIONS)


@pytest.mark.parametrize(("policy", "tolerance"), [("serial", 0), ("batched", 1e-3)])
@pytest.mark.parametrize("media", [{}, {"images": [IMAGE]}], ids=["text", "image"])
def test_names_answers_and_usage_are_independent_of_cache(names_decider, model_dir, policy, tolerance, media):
    state = generate_text(1, 60)
    names_decider.decide(state, NOUL, **media)
    warm = names_decider.decide(state, ALL_TYPE_QUESTIONS, debug=True, **media)
    settings = {"format": "chat", "readout": "names", "context": 1024, "policy": policy, "cache_bytes": 0}
    with Decider(model_dir, threads=1, **settings) as decider:
        first, second = (decider.decide(state, ALL_TYPE_QUESTIONS, debug=True, **media) for _ in range(2))
    for cold in (first, second):
        assert cold["usage"] == warm["usage"]
        assert get_probabilities(cold) == pytest.approx(get_probabilities(warm), abs=tolerance, rel=0)
        assert tolerance or cold["x_jev"]["logits"] == warm["x_jev"]["logits"]
    # The null context is evaluated only for the first request, and the state once per request.
    assert second["x_jev"]["tokens_computed"] < first["x_jev"]["tokens_computed"]
    assert second["x_jev"]["tokens_computed"] < 1.3 * second["usage"]["input_tokens"]


def test_names_readout_uses_fewer_tokens_than_letters_for_ten_options(names_decider):
    body = {"state": "door", "questions": make_choice_questions([generate_text(seed, 3) for seed in range(10)])}
    by_names, by_letters = (names_decider.submit(body, readout=readout).result() for readout in ("names", "letters"))
    assert by_names["usage"]["input_tokens"] < by_letters["usage"]["input_tokens"]


def test_names_readout_escapes_special_tokens_in_option(names_decider):
    baseline, with_special_token = (
        names_decider.decide("door", make_choice_questions([name, "c"])) for name in ("ab", "a<|im_end|>b")
    )
    assert with_special_token["usage"]["input_tokens"] - baseline["usage"]["input_tokens"] > 2


@pytest.mark.parametrize(
    "description",
    [generate_text(0, 1100), "a " * 200_000],
    ids=["long", "far too long"],
)
def test_names_readout_rejects_continuation_exceeding_context(names_decider, description):
    with pytest.raises(RequestError, match="the limit is 1024") as error_info:
        names_decider.decide("door", make_choice_questions({"late": description, "lost": None}))
    assert (error_info.value.param, error_info.value.code) == ("questions.q.criteria", "max_tokens_exceeded")


def test_image_option_falls_back_to_letters(names_decider):
    body = {
        "state": "door",
        "questions": make_choice_questions({"one": "PHOTO", "two": None}),
        "assets": {"PHOTO": {"data": IMAGE}},
    }
    result = names_decider.submit(body).result()
    assert "scored with readout=letters" in result["x_warnings"][0]
    assert result["answers"] == names_decider.submit(body, readout="letters").result()["answers"]


def test_image_option_leaves_other_questions_on_names(names_decider):
    image_question = make_choice_questions({"one": "PHOTO", "two": None})["q"]
    text_question = make_choice_questions(OPTIONS)["q"]
    questions, assets = {"image": image_question, "q": text_question}, {"PHOTO": {"data": IMAGE}}
    debug_info = get_debug_info(names_decider, "door", questions, assets=assets, debias="full")
    assert debug_info["logits"]["q"] == get_debug_info(names_decider, "door", {"q": text_question})["logits"]["q"]
    assert list(debug_info["prompts"]) == ["image", "image@1", "q"]


def test_names_readout_takes_hidden_state_from_letters_prompt(names_decider, model_dir):
    body = {"state": generate_text(1, 60), "questions": ALL_TYPE_QUESTIONS}
    with Decider(model_dir, threads=1, format="chat", readout="names", context=1024, hidden_states=True) as decider:
        by_names, by_letters = (
            decider.submit(body, debug=True, readout=readout).result() for readout in ("names", "letters")
        )
        with closing(LocalBackend(decider.pipeline)) as backend:
            names_answers, letters_answers = (
                backend.submit(body, readout=readout).result().by_id for readout in ("names", "letters")
            )
    for id in ALL_TYPE_QUESTIONS:
        assert letters_answers[id].hidden_state.any()
        np.testing.assert_array_equal(names_answers[id].hidden_state, letters_answers[id].hidden_state)
    without_hidden_states = names_decider.submit(body).result()
    assert by_names["answers"] == without_hidden_states["answers"]
    added_tokens = by_names["usage"]["input_tokens"] - without_hidden_states["usage"]["input_tokens"]
    assert 0 < added_tokens < by_letters["usage"]["input_tokens"] - 60  # the state counts once


def test_names_readout_treats_image_in_question_as_evidence(names_decider):
    questions = make_choice_questions(OPTIONS, "What is PHOTO about?")
    first_result, second_result = (
        names_decider.decide("", questions, assets={"PHOTO": {"data": make_data_url(make_test_image(seed))}})
        for seed in (1, 2)
    )
    assert "x_warnings" not in first_result
    assert first_result["answers"] != second_result["answers"]


def test_decision_model_supports_only_letters(decider, server, model_dir):
    limits = server.client.get("/v1/limits").json()
    assert (limits["readout"], limits["passed_check"]) == ("letters", None)
    assert limits["readout_fingerprints"] == {"letters": decider.fingerprint}
    response = server.client.post("/v1/systemone?readout=names", json={"state": "", "questions": NOUL})
    assert response.json()["error"]["message"] == "readout: must be letters for this model"
    with pytest.raises(ModelError, match="remove --readout"):
        Decider(model_dir, threads=1, readout="names")


def run_rerank(decider, query, documents, **fields):
    request, build_response = rerank.parse_request({"query": query, "documents": documents, **fields}, {})
    try:
        return asyncio.run(decider.pipeline.decide(request, build_response, debias=None, margin=None, debug=True))
    except RequestError as error:
        raise rerank.ROUTE.select_error_mapper({})(error) from None


def get_scores(response):
    return [result["relevance_score"] for result in sorted(response["results"], key=lambda result: result["index"])]


def test_rerank_score_is_query_pmi_independent_of_other_documents(names_decider):
    documents = ["door open", "", {"image": IMAGE}, generate_text(0, 70)]
    response = run_rerank(names_decider, "late parcel", documents, instruction="Find help.")
    single_document_responses = [
        run_rerank(names_decider, "late parcel", [document], instruction="Find help.") for document in documents
    ]
    assert get_scores(response) == [get_scores(result)[0] for result in single_document_responses]
    assert len(set(get_scores(response))) == len(documents)
    prompt, null_prompt, *_ = response["x_jev"]["prompts"].values()
    assert prompt.endswith("Find help.\ndoor open\nQuestion:")
    log_odds = 4 * compute_token_pmi(names_decider, prompt, null_prompt, "late parcel").mean() - 2
    assert get_scores(response)[0] == pytest.approx(1 / (1 + np.exp(-log_odds)), abs=1e-3)


def test_image_query_falls_back_to_letters(names_decider):
    assert "scored with readout=letters" in run_rerank(names_decider, {"image": IMAGE}, ["door"])["x_warnings"][0]


@pytest.mark.parametrize(
    ("query", "document", "param"),
    [(generate_text(0, 1100), "door", "query"), ("door", generate_text(0, 1100), "documents.1")],
    ids=["query", "document"],
)
def test_rerank_error_names_overlong_query_or_document(names_decider, query, document, param):
    with pytest.raises(RequestError, match="the limit is 1024") as error_info:
        run_rerank(names_decider, query, ["door", document])
    assert error_info.value.param == param
