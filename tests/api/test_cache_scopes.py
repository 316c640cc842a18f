"""Cache isolation: no response reveals what a client with a different API key or salt has sent."""

import pytest

from jev_gguf import Decider
from jev_gguf.api.app import DECISION_ROUTES
from tests.helpers import NOUL, generate_text, make_data_url, make_test_image, strip_volatile_fields

CLIENTS = [
    ({}, {}),
    ({"Authorization": "Bearer a"}, {}),
    ({"Authorization": "Bearer b"}, {}),
    ({"Authorization": "Basic a"}, {}),
    ({"Authorization": "Bearer a", "x-api-key": "b"}, {}),
    ({"Authorization": "Bearer a"}, {"cache_salt": "a"}),
    ({}, {"cache_salt": "a"}),
    ({}, {"cache_salt": "b"}),
    ({}, {"prompt_cache_key": "a"}),
]


def post_decision(server, body, headers, path="/v1/systemone"):
    return server.client.post(path, json=body, headers=headers).raise_for_status().json()


@pytest.mark.slow
def test_cache_scopes_share_only_template_prefix(server):
    post_decision(server, {"state": "0", "questions": NOUL}, {})
    new_scope_response = post_decision(server, {"state": "|", "questions": NOUL, "cache_salt": "template prefix"}, {})
    template_prefix_tokens = new_scope_response["timings"]["cache_n"]
    body = {"state": generate_text(2401, 60), "questions": NOUL}
    initial_encoded_count = server.get_metric("jev_images_encoded_total")
    for request_body in (body, body | {"images": [make_data_url(make_test_image(2401))]}):
        first_responses = [
            post_decision(server, request_body | fields, headers) for headers, fields in CLIENTS[1:] + CLIENTS[:1]
        ]
        *isolated_cached_counts, default_cached_count = (response["timings"]["cache_n"] for response in first_responses)
        assert all(template_prefix_tokens / 2 < count <= template_prefix_tokens for count in isolated_cached_counts)
        # In the default scope, another test's request may start with the same words.
        assert default_cached_count < template_prefix_tokens + 24
        assert all(
            post_decision(server, request_body | fields, headers)["timings"]["prompt_n"] == 0
            for headers, fields in CLIENTS
        )
        assert list(map(strip_volatile_fields, first_responses)) == [first_responses[0]] * len(CLIENTS)
    assert server.get_metric("jev_images_encoded_total") == initial_encoded_count + len(CLIENTS)


def test_cache_scope_is_independent_of_api_key_header(server):
    body = {"state": generate_text(2402, 60), "questions": NOUL}
    post_decision(server, body, {"Authorization": "bearer same"})
    assert post_decision(server, body, {"x-api-key": "same"})["timings"]["prompt_n"] == 0


@pytest.mark.parametrize("route", DECISION_ROUTES, ids=lambda route: route.path)
def test_cache_salt_is_accepted_by_every_route(server, route):
    salts = [f"{route.path} {name}" for name in "aba"]
    responses = [post_decision(server, route.example | {"cache_salt": salt}, {}, route.path) for salt in salts]
    assert [response["timings"]["prompt_n"] > 0 for response in responses] == [True, True, False]
    misspelled = server.client.post(route.path, json=route.example | {"cacheSalt": "a"})
    assert '"cache_salt"' in misspelled.json()["error"]["message"]


def test_names_readout_baselines_are_cached_per_scope(llama_dir):
    questions = {"q": {"type": "choice", "instructions": "Which?", "criteria": ["late", "lost"]}}
    with Decider(llama_dir, threads=1, readout="names", cache_bytes=0) as decider:
        first, same_scope, other_scope = (
            decider.decide("bay", questions, debug=True, cache_salt=salt) for salt in "aab"
        )
        assert first["answers"] == other_scope["answers"] == decider.decide("bay", questions)["answers"]
    assert (
        same_scope["x_jev"]["tokens_computed"]
        < first["x_jev"]["tokens_computed"]
        == other_scope["x_jev"]["tokens_computed"]
    )


def test_tokenizer_word_cache_is_per_scope(decider, monkeypatch):
    vocabulary, tokenized = decider.pipeline.runtime.compiler.tokenizer.vocabulary, []
    tokenize = vocabulary.tokenize
    monkeypatch.setattr(vocabulary, "tokenize", lambda text: tokenized.append(text) or tokenize(text))
    for salt in "aab":
        decider.decide("a zyzzyva here", NOUL, cache_salt=salt)
    assert tokenized.count(" zyzzyva") == 2
