"""Compares prompts, media sizes and answers with the reference implementation's. Some tests need ../shared."""

import json
import subprocess
import sys

import pytest

from jev_gguf import Decider, RequestError
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.formats import onejev
from jev_gguf.formats.compiler import PromptBuilder
from jev_gguf.inference.debias import Rotations
from jev_gguf.media import sizes
from jev_gguf.schema import systemone
from jev_gguf.schema.answers import Answer, Decision
from jev_gguf.schema.calibration import Calibration
from tests.helpers import DATA_DIRECTORY, get_probabilities, run_server

ONEJEV_DIRECTORY = DATA_DIRECTORY / "onejev"


def read_jsonl(path):
    records = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
    assert records
    return records


@pytest.fixture(scope="module")
def golden_model(shared_directory, tmp_path_factory):
    for module in ("ml_dtypes", "safetensors"):
        pytest.importorskip(module)
    directory = tmp_path_factory.mktemp("golden")
    subprocess.run(
        [sys.executable, shared_directory / "tools/standin.py", "tiny", directory / "checkpoint"], check=True
    )
    return convert_checkpoint(directory / "checkpoint", directory / "f32", "f32")[0]


@pytest.mark.parametrize("policy", ["serial", "batched"])
@pytest.mark.slow
def test_server_matches_reference_answers_for_text_image_and_video(shared_directory, golden_model, policy):
    with run_server(golden_model, "--policy", policy) as server:
        for case in read_jsonl(shared_directory / "data/standin/golden.jsonl"):
            expected = [probability for distribution in case["probabilities"].values() for probability in distribution]
            actual = get_probabilities(server.post_decision(case["request"]))
            assert actual == pytest.approx(expected, abs=2e-3), case["name"]


@pytest.mark.slow
def test_prompt_token_counts_match_reference(shared_directory, golden_model):
    with Decider(golden_model, threads=1) as decider:
        for case in read_jsonl(shared_directory / "data/standin/golden.jsonl"):
            request, builder = create_prompt_builder(decider, case["request"])
            token_counts = {
                question.id: len(builder.build_prompt(question, range(len(question.options))))
                for question in request.questions
            }
            assert token_counts == case["prompt_tokens"], case["name"]


def create_prompt_builder(decider, body):
    runtime, request = decider.pipeline.runtime, systemone.parse_request(body).request
    return request, PromptBuilder(runtime.compiler, request, runtime.media_processor.build_prompt_parts(request.media))


def test_prompts_match_reference_byte_for_byte(decider):
    for row in read_jsonl(ONEJEV_DIRECTORY / "prompts.jsonl"):
        if "error" in row:
            with pytest.raises(RequestError) as error_info:
                systemone.parse_request(row["request"])
            assert error_info.value.code == row["error"]
            continue
        request, builder = create_prompt_builder(decider, row["request"])
        prompts = {}
        for question in request.questions:
            rotations = Rotations(question, row.get("debias", 1), None, yes_first=True)
            for shift, order in rotations.iter_next_round(Calibration()):
                prompts[f"{question.id}@{shift}" if shift else question.id] = builder.render_debug_text(question, order)
        assert prompts == row["prompts"], row["id"]
        media_chunks = builder.build_prompt(request.questions[0], [0]).media_chunks
        layout = row.get("media_layout", [])
        expected = [
            media.get("tokens") or media["tokens_per_pair"] for media in layout for _ in media.get("timestamps", [None])
        ]
        assert [chunk.size for _, chunk in media_chunks] == expected


def test_onejev_labels_match_reference():
    assert list(onejev.LABELS) == list(json.loads((ONEJEV_DIRECTORY / "labels.json").read_text()))


def test_media_sizes_and_timestamps_match_reference():
    for row in read_jsonl(ONEJEV_DIRECTORY / "media_sizes.jsonl"):
        if row["type"] == "image":
            assert list(sizes.compute_image_size(row["size"], sizes.PixelLimits())) == row["resized"]
        else:
            frame_size = sizes.compute_frame_size(row["size"], row["frames"], sizes.PixelLimits(), 2048)
            assert list(frame_size) == row["resized"]
            times = sizes.compute_pair_times([i / row["fps"] for i in range(row["frames"])])
            assert list(map(sizes.format_seconds_tag, times)) == row["timestamps"]


def test_answers_from_recorded_logits_match_reference(shared_directory):
    for row in read_jsonl(shared_directory / "data/onejev/real_answers.jsonl"):
        request, build_response = systemone.parse_request(row["request"])
        answers = tuple(
            Answer(question, Calibration().compute_probabilities(question, row["label_logits"][question.id]))
            for question in request.questions
        )
        actual = build_response(Decision("model", answers, 0, 0, {}))["answers"]
        for id, expected in row["answers"].items():
            assert actual[id].keys() == expected.keys()
            for field, value in expected.items():
                # Normalizing the sum to 1 within 1e-6 can change the last digit of one probability.
                assert actual[id][field] == (pytest.approx(value, abs=1.01e-6) if field == "probabilities" else value)
