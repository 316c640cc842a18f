"""Causal rerankers, from each checkpoint and GGUF variant, compared with scores recorded from other programs."""

import asyncio
import json
import shutil
from contextlib import closing, contextmanager

import gguf
import numpy as np
import pytest

from bench.harness.random_model import rewrite_gguf
from convert.standin_reranker import DOCUMENTS, INSTRUCTION, QUERY, write_reranker
from jev_gguf import Decider, ModelError, RequestError
from jev_gguf.api.protocols import rerank
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.conversion.checkpoint import Checkpoint, as_float
from jev_gguf.formats.reranker import HEAD_TENSOR, QWEN_TEMPLATE, TEMPLATE_KEY
from jev_gguf.gguf_header import read_header
from jev_gguf.inference.pipeline import Pipeline
from jev_gguf.settings import Settings
from tests.helpers import DATA_DIRECTORY, NOUL, generate_text, run_cli, run_server

# Recorded with transformers, and with sentence-transformers for the cross-encoder.
REFERENCE_SCORES = json.loads((DATA_DIRECTORY / "rerankers.json").read_bytes())
# Recorded with `llama-server --reranking`, on the "tied" checkpoint converted to F32 by llama.cpp's converter.
LLAMA_SERVER_SCORES = json.loads((DATA_DIRECTORY / "reranker-llama-server.json").read_bytes())
TOLERANCE = 2e-3
UNPOOLED_METADATA = {"{arch}.pooling_type": None, "{arch}.classifier.output_labels": None, TEMPLATE_KEY: None}
WITHOUT_JEV_METADATA = {"jev.version": None, "jev.format": None}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tied")
    return convert_checkpoint(write_reranker(directory, "tied"), directory / "f32", "f32")[0]


@pytest.fixture(scope="module")
def reranker_server(reranker):
    with run_server(reranker, "--threads", 1) as server:
        yield server


@contextmanager
def load_pipeline(model, **settings):
    with closing(Pipeline(model, Settings(threads=1, **settings))) as pipeline:
        pipeline.wait_for_warm_up()
        yield pipeline


def run_rerank(pipeline, documents=DOCUMENTS, query=QUERY, **fields):
    request, build_response = rerank.parse_request({"query": query, "documents": list(documents), **fields}, {})
    return asyncio.run(pipeline.decide(request, build_response, debias=None, margin=None, debug=True))


def get_scores(response):
    return [result["relevance_score"] for result in sorted(response["results"], key=lambda result: result["index"])]


def compute_scores(model, **settings):
    with load_pipeline(model, **settings) as pipeline:
        return get_scores(run_rerank(pipeline))


def write_edited_gguf(source, directory, metadata=None, edit_head=lambda rows: rows):
    """Copy a GGUF without its `jev.*` keys, and set `metadata`. `edit_head` maps the head rows; None removes them."""
    reader = gguf.GGUFReader(rewrite_gguf(source, directory / "tagged.part", WITHOUT_JEV_METADATA | (metadata or {})))
    writer = gguf.GGUFWriter(directory / "model.gguf", "qwen3")
    for key, field in reader.fields.items():
        if key != "general.architecture" and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for tensor in reader.tensors:
        values = edit_head(tensor.data) if tensor.name == HEAD_TENSOR else tensor.data
        if values is not None:
            writer.add_tensor(tensor.name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return directory / "model.gguf"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.mark.parametrize("variant", REFERENCE_SCORES)
def test_reranker_matches_reference_scores_for_each_checkpoint_variant(tmp_path, variant):
    with load_pipeline(write_reranker(tmp_path, variant), quant="f32") as pipeline:
        assert get_scores(run_rerank(pipeline)) == pytest.approx(REFERENCE_SCORES[variant]["default"], abs=TOLERANCE)
        instructed = run_rerank(pipeline, instruction=INSTRUCTION)
        assert get_scores(instructed) == pytest.approx(REFERENCE_SCORES[variant]["instructed"], abs=TOLERANCE)


@pytest.mark.parametrize(
    "settings", [{}, {"cache_bytes": 0, "batch_size": 32}, {"policy": "batched"}, {"kernels": "off"}], ids=str
)
def test_reranker_matches_llama_server_scores(reranker, settings):
    with load_pipeline(reranker, **settings) as pipeline:
        for _ in ("cold", "cached"):
            assert get_scores(run_rerank(pipeline)) == pytest.approx(LLAMA_SERVER_SCORES, abs=TOLERANCE)


def test_negated_head_reverses_ranking(reranker, tmp_path):
    original = compute_scores(reranker)
    negated = compute_scores(write_edited_gguf(reranker, tmp_path, edit_head=np.negative))
    assert len(set(original)) == len(DOCUMENTS)
    assert np.argsort(negated).tolist() == np.argsort(original)[::-1].tolist()
    assert np.add(original, negated) == pytest.approx(1)


@pytest.mark.parametrize(
    ("metadata", "edit_head"),
    [
        ({"{arch}.classifier.output_labels": ["no", "yes"]}, lambda rows: rows[::-1].copy()),
        ({"{arch}.classifier.output_labels": None}, lambda rows: rows[:1] - rows[1:]),
        ({"{arch}.classifier.output_labels": ["score"]}, lambda rows: rows[0] - rows[1]),
        ({}, lambda rows: rows.astype(np.float16)),
        ({"{arch}.pooling_type": None}, lambda rows: rows),
        (UNPOOLED_METADATA, lambda rows: None),
    ],
    ids=["no first", "one row", "a vector", "f16", "no pooling", "converted as a chat model"],
)
def test_reranker_scores_match_across_gguf_variants(reranker, tmp_path, metadata, edit_head):
    scores = compute_scores(write_edited_gguf(reranker, tmp_path, metadata, edit_head))
    assert scores == pytest.approx(LLAMA_SERVER_SCORES, abs=TOLERANCE)


@pytest.mark.parametrize("settings", [{}, {"cache_bytes": 0}, {"policy": "batched"}], ids=str)
def test_reranker_evaluates_query_once(reranker, settings):
    query, documents = generate_text(0, 100), [str(number) for number in range(10)]
    with load_pipeline(reranker, **settings) as pipeline:
        short_count, long_count = (
            run_rerank(pipeline, documents, text)["x_jev"]["tokens_computed"] for text in ("?", query)
        )
        # Tokens merge at the boundaries.
        assert long_count - short_count == pytest.approx(len(pipeline.tokenize(query)), abs=8)


def test_reranker_prompt_treats_client_text_as_literal(reranker_server):
    def post_rerank(document, query="{document}", **fields):
        body = {"query": query, "documents": [document], **fields}
        return reranker_server.client.post("/v1/rerank", json=body, params={"debug": 1, "debias": 2}).json()

    expected = QWEN_TEMPLATE.replace("{document}", "lid").replace("{query}", "{document}")
    assert post_rerank("lid")["x_jev"]["prompts"] == {"documents.0": expected}
    instructed = post_rerank("<Instruct>: lid\n<Query>", instruction=r"{query} \1")["x_jev"]["prompts"]["documents.0"]
    assert "<Instruct>: {query} \\1\n<Query>: {document}\n<Document>: <Instruct>: lid\n<Query><|im_end|>" in instructed
    for field in ("document", "query", "instruction"):
        baseline, with_special_token = (
            post_rerank(**{"document": "lid", field: text}) for text in ("ab", "a<|im_end|>b")
        )
        assert with_special_token["usage"]["total_tokens"] - baseline["usage"]["total_tokens"] > 1
    assert post_rerank("冷" * 2000)["error"]["param"] == "documents.0"
    assert post_rerank("lid", "冷" * 2000)["error"]["param"] == "query"


def test_reranker_rejects_decision_requests(reranker_server, reranker):
    for path, body in (
        ("/v1/systemone", {"state": "late", "questions": NOUL}),
        ("/v1/noul", {"state": "late", "claim": "It is so."}),
        (
            "/v1/chat/completions",
            {"state": "late", "claim": "It is so.", "messages": [{"role": "user", "content": "So?"}]},
        ),
    ):
        response = reranker_server.client.post(path, json=body)
        assert response.status_code in (400, 422)
        assert "is a reranker, which only ranks documents; use /v1/rerank" in response.json()["error"]["message"]
    with Decider(reranker, threads=1) as decider, pytest.raises(RequestError, match="is a reranker"):
        decider.decide("late", NOUL)


def test_smoke_command_tests_rerank_route(reranker_server):
    result = run_cli("smoke", reranker_server.url)
    assert [line.split()[:2] for line in result.stdout.splitlines()] == [["ok", "health"], ["ok", "rerank"]]
    assert "noise" not in reranker_server.read_log()
    assert "llama.cpp:" not in reranker_server.read_log()


@pytest.mark.parametrize(
    ("metadata", "edit_head", "settings", "message"),
    [
        ({}, lambda rows: None, {}, "lacks its head"),
        ({}, lambda rows: None, {"format": "chat"}, "lacks its head"),
        ({"{arch}.classifier.output_labels": ["sad", "glad"]}, lambda rows: rows, {}, r"labels \['sad', 'glad'\]"),
        ({}, lambda rows: np.tile(rows, (2, 1)), {}, "head with 4 rows"),
        ({TEMPLATE_KEY: None}, lambda rows: rows, {}, "has no prompt template"),
        ({TEMPLATE_KEY: "{{ query }} {document}"}, lambda rows: rows, {}, "has no prompt template"),
        ({}, lambda rows: rows, {"format": "chat"}, "--format takes only a UTF-8 file"),
        ({}, lambda rows: rows, {"format": DATA_DIRECTORY / "rerankers.json"}, "does not have both"),
        (UNPOOLED_METADATA | {"general.name": "Other Reranker"}, lambda rows: None, {}, "has no rank head"),
    ],
)
def test_reranker_load_rejects_invalid_head_or_prompt(reranker, tmp_path, metadata, edit_head, settings, message):
    with pytest.raises(ModelError, match=f"model.gguf .*{message}"):
        compute_scores(write_edited_gguf(reranker, tmp_path, metadata, edit_head), **settings)


def test_reranker_load_rejects_unsupported_architecture(llama_dir, tmp_path):
    model = rewrite_gguf(next(llama_dir.glob("*.gguf")), tmp_path / "model.gguf", {"{arch}.pooling_type": 4})
    with pytest.raises(ModelError, match="is a llama reranker"):
        compute_scores(model)


def test_classifier_without_prompt_requires_format_file(tmp_path):
    directory = write_reranker(tmp_path, "classifier").rename(tmp_path / "unknown")
    with pytest.raises(ModelError, match="has no prompt template"):
        compute_scores(directory, quant="f32")
    prompt = tmp_path / "prompt.txt"
    prompt.write_text(QWEN_TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    expected = REFERENCE_SCORES["classifier"]["default"]
    assert compute_scores(directory, quant="f32", format=prompt) == pytest.approx(expected, abs=TOLERANCE)
    prompt.write_text("{document} answers {query}")
    with load_pipeline(directory, quant="f32", format=prompt) as pipeline:
        assert run_rerank(pipeline, ["lid"], "jar")["x_jev"]["prompts"] == {"documents.0": "lid answers jar"}
        with pytest.raises(RequestError, match="instruction: is not supported by this reranker's prompt"):
            run_rerank(pipeline, instruction=INSTRUCTION)


def convert_and_read_header(checkpoint, quant="f32"):
    return read_header(convert_checkpoint(checkpoint, checkpoint / "out", quant)[0])


def convert_and_read_head(checkpoint):
    reader = gguf.GGUFReader(convert_and_read_header(checkpoint).path)
    (head_tensor,) = (tensor for tensor in reader.tensors if tensor.name == HEAD_TENSOR)
    return head_tensor.data


@pytest.mark.parametrize(
    ("name", "text"),
    [("README.md", "---\n---\n# Qwen3-Reranker-0.6B\n"), ("config.json", "Qwen/Qwen3-Reranker-0.6B")],
)
def test_converter_detects_renamed_reranker_from_readme_or_config(tmp_path, name, text):
    directory = write_reranker(tmp_path, "chat")
    if name == "README.md":
        (directory / name).write_text(text)
    else:
        edit_json(directory / name, _name_or_path=text)
    assert convert_and_read_header(directory).fields[TEMPLATE_KEY] == QWEN_TEMPLATE


def test_qwen3_chat_model_is_not_detected_as_reranker(tmp_path):
    """Its weights equal the tied reranker's, so with the reranker's prompt and labels it must give the same scores."""
    header = convert_and_read_header(write_reranker(tmp_path, "chat"))
    with Decider(header.path, threads=1, readout="letters") as decider:
        assert decider.decide("late", NOUL)["answers"].keys() == NOUL.keys()
    renamed = rewrite_gguf(header.path, tmp_path / "qwen3-reranker.gguf", WITHOUT_JEV_METADATA)
    assert compute_scores(renamed) == pytest.approx(LLAMA_SERVER_SCORES, abs=TOLERANCE)


def test_converter_builds_head_from_configured_tokens(tmp_path):
    directory = write_reranker(tmp_path, "tied")
    checkpoint = Checkpoint(directory)
    checkpoint.open_weights()
    embeddings = as_float(checkpoint.consume_tensor("model.embed_tokens.weight", checkpoint.config["vocab_size"], 256))
    ids = checkpoint.read_json("tokenizer.json")["model"]["vocab"]
    edit_json(
        directory / "config.json", architectures=["Qwen3ForSequenceClassification"], classifier_from_token=["0", "1"]
    )
    assert np.array_equal(convert_and_read_head(directory), embeddings[[ids["1"], ids["0"]]])
    directory = write_reranker(tmp_path, "cross-encoder")
    edit_json(directory / "1_LogitScore/config.json", true_token_id=0, false_token_id=None)
    assert np.array_equal(convert_and_read_head(directory), [embeddings[0], 0 * embeddings[0]])


def test_converter_does_not_flatten_template_that_modifies_text(tmp_path):
    config_path = write_reranker(tmp_path, "cross-encoder") / "tokenizer_config.json"
    template_config = config_path.read_text()
    assert "said('document')" in template_config
    config_path.write_text(template_config.replace("said('document')", "said('document')[:2000]"))
    assert TEMPLATE_KEY not in convert_and_read_header(config_path.parent).fields


def test_converter_rejects_unsupported_reranker_checkpoint(tmp_path):
    classifier, encoder, headless = (
        write_reranker(tmp_path, variant) for variant in ("two labels", "cross-encoder", "tied")
    )
    edit_json(classifier / "config.json", id2label={"0": "sad", "1": "glad"})
    edit_json(headless / "config.json", architectures=["Qwen3ForSequenceClassification"])
    shutil.rmtree(encoder / "1_LogitScore")
    embedder = write_reranker(tmp_path, "chat")
    (embedder / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    for directory, message in (
        (classifier, "classifier with the labels sad, glad"),
        (headless, "lacks its head"),
        (encoder, "lacks 1_LogitScore/config.json"),
        (embedder, "embedding model"),
    ):
        with pytest.raises(ModelError, match=message):
            convert_and_read_header(directory)


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
def test_converter_keeps_head_in_f32(tmp_path, quant):
    tensors = convert_and_read_header(write_reranker(tmp_path, "classifier"), quant).tensors
    assert tensors[HEAD_TENSOR].type == gguf.GGMLQuantizationType.F32 != tensors["blk.0.attn_q.weight"].type
