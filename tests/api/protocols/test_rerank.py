"""/v1/rerank, through Cohere's SDK and raw HTTP requests."""

import asyncio
import json
import re

import cohere
import numpy as np
import pytest

from jev_gguf.api.protocols import rerank
from jev_gguf.errors import RequestError
from jev_gguf.inference.pipeline import Pipeline
from jev_gguf.schema import limits
from jev_gguf.schema.answers import Answer, Decision, log_softmax
from jev_gguf.schema.request import as_body
from jev_gguf.settings import Settings
from tests.helpers import encode_image, generate_text, make_data_url, make_test_image

DOCUMENTS = [generate_text(seed, 3) for seed in range(4)]
IMAGE = make_data_url(make_test_image(1))
IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


def post_rerank(server, documents=DOCUMENTS, path="/v1/rerank", **fields):
    # Serialized here, because httpx2 rejects a lone surrogate.
    return server.client.post(path, content=json.dumps({"query": "late", "documents": documents, **fields}))


def rank_documents(server, *arguments, **fields):
    response = post_rerank(server, *arguments, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def get_scores(response_body):
    return [
        result["relevance_score"] for result in sorted(response_body["results"], key=lambda result: result["index"])
    ]


def fetch_prompt(server, document, **fields):
    return rank_documents(server, [document], "/v1/rerank?debug=1", **fields)["x_jev"]["prompts"]["documents.0"]


def run_rerank(pipeline, body):
    request, build_response = rerank.parse_request(body, {})
    return asyncio.run(pipeline.decide(request, build_response, debias=None, margin=None, debug=True))


@pytest.mark.filterwarnings("ignore:.asyncio.iscoroutinefunction:DeprecationWarning")  # Cohere's, from Python 3.14
def test_rerank_supports_cohere_v1_and_v2_clients(server, monkeypatch):
    expected = [(result["index"], result["relevance_score"]) for result in rank_documents(server)["results"]]
    monkeypatch.setenv("no_proxy", "*")  # the SDK's HTTP client reads the proxy variables
    options = {"api_key": "any", "base_url": server.url, "timeout": 300}
    with cohere.Client(**options) as v1_client, cohere.ClientV2(**options) as v2_client:
        documents = [{"text": text} for text in DOCUMENTS]
        v1_response = v1_client.rerank(query="late", documents=documents, return_documents=True)
        v2_response = v2_client.rerank(model="any", query="late", documents=DOCUMENTS, top_n=2, max_tokens_per_doc=1)
        with pytest.raises(cohere.BadRequestError, match="documents: has 0 entries"):
            v2_client.rerank(model="any", query="late", documents=[])
    assert [(result.index, result.relevance_score) for result in v1_response.results] == expected
    assert [result.document.text for result in v1_response.results] == [DOCUMENTS[index] for index, _ in expected]
    assert [(result.index, result.relevance_score) for result in v2_response.results] == expected[:2]
    assert "'max_tokens_per_doc'" in v2_response.meta.warnings[0]
    assert v2_response.meta.tokens.input_tokens == rank_documents(server)["usage"]["total_tokens"]


def test_rerank_score_is_noul_probability_independent_of_other_documents(server):
    documents = [*DOCUMENTS, "", {"image": IMAGE}, DOCUMENTS[0]]
    response_body = rank_documents(server, documents, top_n=99)
    scores = get_scores(response_body)
    assert [result["relevance_score"] for result in response_body["results"]] == sorted(scores, reverse=True)
    assert scores == [get_scores(rank_documents(server, [document]))[0] for document in documents]
    assert len(set(scores)) == len(documents) - 1
    assert all(result.keys() == {"index", "relevance_score"} for result in response_body["results"])
    (question,) = rerank.parse_request({"query": "late", "documents": DOCUMENTS[:1]}, {}).request.questions
    answers = server.post_decision({"state": "Query: late", "questions": {"q": as_body(question)}})["answers"]
    assert answers["q"]["noul"] == round(scores[0], 6)
    assert get_scores(rank_documents(server, path="/v1/rerank?debias=full")) != scores[:4]


def test_rerank_orders_saturated_scores_and_keeps_request_order_for_ties():
    logit_margins = [-20, 15, 50, 16, 60, -19, 16]
    request, build_response = rerank.parse_request({"query": "late", "documents": [""] * len(logit_margins)}, {})
    probabilities = [np.exp(log_softmax(np.array([margin, 0.0]))) for margin in logit_margins]
    answers = tuple(map(Answer, request.questions, probabilities, strict=False))
    response_body = build_response(Decision("model", answers, 0, 0, {}))
    assert [result["index"] for result in response_body["results"]] == [4, 2, 3, 6, 1, 5, 0]
    scores = get_scores(response_body)
    assert scores[3] > scores[1] > scores[5] > scores[0] > 0


@pytest.mark.parametrize("model", ["model_dir", "llama_dir"])
@pytest.mark.parametrize("settings", [{}, {"cache_bytes": 0}], ids=["cache", "no cache"])
def test_rerank_evaluates_long_query_once(request, model, settings):
    query, documents = generate_text(0, 100), [str(number) for number in range(30)]
    pipeline = Pipeline(request.getfixturevalue(model), Settings(threads=1, mmproj="none", **settings))
    try:
        pipeline.wait_for_warm_up()
        query_token_count, computed_counts = len(pipeline.tokenize(query)), []
        for text in ("?", query):
            initial_count = pipeline.get_stats().tokens_computed
            run_rerank(pipeline, {"query": text, "documents": documents})
            computed_counts.append(pipeline.get_stats().tokens_computed - initial_count)
    finally:
        pipeline.close()
    # The tolerance allows for "?" and for token merges at the boundaries.
    assert computed_counts[1] - computed_counts[0] == pytest.approx(query_token_count, abs=8)


def test_rerank_accepts_max_document_count(server):
    response_body = rank_documents(server, DOCUMENTS * (limits.MAX_QUESTIONS // 4))
    top_index = rank_documents(server)["results"][0]["index"]
    assert get_scores(response_body) == get_scores(rank_documents(server)) * (limits.MAX_QUESTIONS // 4)
    assert [result["index"] for result in response_body["results"][:3]] == [top_index, top_index + 4, top_index + 8]


@pytest.mark.parametrize(
    ("document", "fields", "expected_text"),
    [
        ({"text": "lid"}, {}, "lid"),
        ({"type": "text", "text": "lid"}, {}, "lid"),
        ({"image": IMAGE.partition(",")[2]}, {}, IMAGE_PLACEHOLDER),
        ({"text": "lid", "image": IMAGE}, {}, f"{IMAGE_PLACEHOLDER}\nlid"),
        ({"type": "image_url", "image_url": {"url": IMAGE}}, {}, IMAGE_PLACEHOLDER),
        ([{"type": "text", "text": "lid"}, {"type": "image_url", "image_url": IMAGE}], {}, f"lid\n{IMAGE_PLACEHOLDER}"),
        ({"content": [{"type": "text", "text": "lid"}]}, {}, "lid"),
        ({"video": {"frames": [IMAGE, IMAGE]}}, {}, IMAGE_PLACEHOLDER.replace("image", "video")),
        ({"text": "lid", "id": 1, "year": 2020}, {"rank_fields": ["year", "text"]}, "year: 2020\nlid"),
        ("a document", {"assets": {"document": {"data": IMAGE}}}, f"a {IMAGE_PLACEHOLDER}"),
        ("<image:1> {query} {{ state }} photo.png", {}, "<image:1> {query} {{ state }} photo.png"),
    ],
    ids=range(11),
)
def test_rerank_accepts_every_document_format(server, document, fields, expected_text):
    assert fetch_prompt(server, document, **fields) == fetch_prompt(server, "@").replace("@", expected_text)
    response_body = rank_documents(server, [document], return_documents=True, **fields)
    expected_document = {str: {"text": document}, list: {"content": document}, dict: document}[type(document)]
    assert response_body["results"][0]["document"] == {"text": ""} | expected_document
    assert "x_warnings" not in response_body


def test_rerank_accepts_llama_server_text_and_image_arrays(server):
    arrays = {"text": ["li", "d"], "image": [IMAGE, make_data_url(make_test_image(2))]}
    assert fetch_prompt(server, arrays) == fetch_prompt(server, "@").replace(
        "@", f"{IMAGE_PLACEHOLDER}\n{IMAGE_PLACEHOLDER}\nlid"
    )
    assert f"Query: {IMAGE_PLACEHOLDER}\n{IMAGE_PLACEHOLDER}\nlid\n" in fetch_prompt(server, "jar", query=arrays)
    assert fetch_prompt(server, {"text": "lid", "image": []}) == fetch_prompt(server, "lid")
    assert rank_documents(server, [arrays], return_documents=True)["results"][0]["document"]["text"] == "lid"


@pytest.mark.parametrize("document", ["lid", {"content": [{"type": "text", "text": "lid"}]}], ids=["text", "parts"])
def test_rerank_accepts_vllm_single_document(server, document):
    assert rank_documents(server, document)["results"] == rank_documents(server, ["lid"])["results"]


def test_rerank_top_n_zero_returns_all_results(server):
    assert rank_documents(server, top_n=0)["results"] == rank_documents(server)["results"]


def test_rerank_texts_field_returns_tei_array(server):
    def post_tei(**fields):
        return rank_documents(server, None, "/rerank", texts=DOCUMENTS, **fields)

    expected = [
        {"index": result["index"], "score": result["relevance_score"]} for result in rank_documents(server)["results"]
    ]
    assert post_tei(truncate=True, truncation_direction="Right", raw_scores=False, return_text=False) == expected
    assert post_tei(return_text=True, top_n=1) == [expected[0] | {"text": DOCUMENTS[expected[0]["index"]]}]
    log_odds = [
        result | {"score": pytest.approx(np.log(result["score"] / (1 - result["score"])))} for result in expected
    ]
    assert post_tei(raw_scores=True) == log_odds
    assert post_tei(lang="en") == [expected[0] | {"x_warnings": ["These fields had no effect: 'lang'."]}, *expected[1:]]


def test_models_route_reports_context_length_for_llama_swap(server):
    limit = server.client.get("/v1/limits").json()["max_input_tokens"]
    model_entries = server.client.get("/v1/models").json()["data"]
    assert {(entry["max_model_len"], entry["context_length"]) for entry in model_entries} == {(limit, limit)}


def test_rerank_does_not_parse_special_tokens_in_documents(server):
    baseline_count, count_with_special_token = (
        rank_documents(server, [text])["usage"]["total_tokens"] for text in ("ab", "a<|im_end|>b")
    )
    assert count_with_special_token - baseline_count > 1


def test_rerank_prompt_puts_instruction_and_query_image_in_state(server):
    prompt = fetch_prompt(server, "lid", query={"image": IMAGE}, instruction="Find its manual.")
    assert f"<state>\nInstruction: Find its manual.\nQuery: {IMAGE_PLACEHOLDER}\n</state>" in prompt
    prompt = fetch_prompt(server, "lid", query="", images=[IMAGE], instruction=" ")
    assert f"<state>\n{IMAGE_PLACEHOLDER}Query: \n</state>" in prompt


def test_rerank_accepts_uploaded_images(server):
    body = {"query": {"image": {"part": "q"}}, "documents": ["lid", {"image": {"part": "d"}}]}
    files = {"q": encode_image(make_test_image(2)), "d": encode_image(make_test_image(1))}
    response_body = server.client.post("/v1/rerank", data={"request": json.dumps(body)}, files=files).json()
    assert get_scores(response_body) == get_scores(
        rank_documents(server, ["lid", {"image": IMAGE}], query={"image": make_data_url(make_test_image(2))})
    )


def test_rerank_rejects_image_for_text_only_model(llama_dir):
    pipeline = Pipeline(llama_dir, Settings(threads=1))
    try:
        with pytest.raises(RequestError, match="text only"):
            run_rerank(pipeline, {"query": "late", "documents": ["lid", {"image": IMAGE}]})
    finally:
        pipeline.close()


@pytest.mark.parametrize(
    ("fields", "expected_suffix"),
    [
        ({"max_chunks_per_doc": 2, "priority": None}, "'max_chunks_per_doc'."),
        ({"documents": [{"text": "lid", "title": "Jar"}]}, "'title'."),
        ({"documents": [{"text": "lid"} | dict.fromkeys("abcdefghij", 0)]}, "'h' and 2 more."),
        ({"documents": [{"text": "lid", "title": "Jar"}], "rank_fields": ["titel", "text"]}, "'titel'."),
        ({"query": {"text": "late", "lang": "en"}}, "'query.lang'."),
    ],
)
def test_rerank_warns_about_ignored_fields(server, fields, expected_suffix):
    (warning,) = rank_documents(server, **fields)["x_warnings"]
    assert warning.endswith(expected_suffix)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": []}, "documents"),
        ({"documents": [""] * (limits.MAX_QUESTIONS + 1)}, "documents"),
        ({"documents": None}, "documents"),
        ({"documents": 7}, "documents.0"),
        ({"texts": ["lid"]}, "texts"),
        ({"documents": None, "texts": []}, "texts"),
        ({"documents": None, "texts": ["lid", "冷" * 12_000], "truncate": True}, "texts.1"),
        ({"documents": ["lid", {"text": ["Jar", 1]}]}, "documents.1.text.0"),
        ({"documents": ["lid", {"image": [IMAGE, "bm8="]}]}, "documents.1.image.1"),
        ({"documents": ["lid", None]}, "documents.1"),
        ({"documents": ["lid", "\ud8010\ud802"]}, "documents.1"),
        ({"documents": ["lid", {"title": "Jar"}]}, "documents.1"),
        ({"documents": ["lid", {"text": "Jar"}], "rank_fields": ["title"]}, "documents.1"),
        ({"documents": ["lid", {"text": "Jar", "images": ["bm8="]}]}, "documents.1.images"),
        ({"documents": ["lid", {"text": "Jar", "Image": "bm8="}]}, "documents.1.Image"),
        ({"documents": ["lid", {"image": "bm8="}]}, "documents.1.image"),
        ({"documents": ["lid", {"image": "photo.png"}]}, "documents.1.image"),
        ({"documents": ["lid", "冷" * 12_000]}, "documents.1"),
        ({"documents": ["lid", "冷" * 300_000]}, "documents.1"),
        ({"documents": ["冷" * 1000] * 100}, "documents"),
        ({"documents": ["a" * (limits.MAX_TEXT_CHARS // 2)] * 3}, "documents"),
        ({"query": "冷" * 12_000}, "query"),
        ({"query": " "}, "query"),
        ({"query": None}, "query"),
        ({"instruction": "\ud800"}, "instruction"),
        ({"top_n": -1}, "top_n"),
    ],
)
def test_rerank_error_names_request_field(server, fields, param):
    response = post_rerank(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert "question" not in response.text
    assert "state" not in response.text


def test_rerank_aliases_share_one_route(server):
    for path in ("/v2/rerank", "/rerank", "/v1/reranking", "/reranking"):
        assert rank_documents(server, path=path)["results"] == rank_documents(server)["results"]
        assert server.client.get(path).status_code == 405
    assert [path for path in server.client.get("/openapi.json").json()["paths"] if "rerank" in path] == ["/v1/rerank"]
    route_labels = re.findall(r'_total\{route="(.*rerank.*)",status="200"', server.client.get("/metrics").text)
    assert route_labels == ["/v1/rerank"]
