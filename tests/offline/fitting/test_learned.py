"""`learn` and its output file. The tiny random-weight models answer at random, so all accuracy comes from the fit."""

import json
import random

import pytest
from click.testing import CliRunner
from PIL import Image

from jev_gguf import Decider, ModelError
from jev_gguf.cli import main
from jev_gguf.gguf_header import read_header
from tests.helpers import NOUL, WORDS, encode_image, get_probabilities, make_data_url, run_server

TOPICS = {"doors": WORDS[:3], "post": WORDS[3:6], "screens": WORDS[6:9]}
QUESTIONS = {
    "topic": {"type": "choice", "instructions": "What is it about?", "criteria": list(TOPICS)},
    "post": {"type": "noul", "instructions": "Is it about the post?"},
    "depth": {"type": "score", "instructions": "How far down the list?", "criteria": ["top", "middle", "bottom"]},
}


def generate_text_rows(seed, count):
    rng = random.Random(seed)
    for index in range(count):
        topic = list(TOPICS)[index % 3]
        # Rows list the options in any order, as requests may.
        questions = QUESTIONS | {"topic": QUESTIONS["topic"] | {"criteria": rng.sample(list(TOPICS), 3)}}
        labels = {"topic": topic, "post": topic == "post", "depth": index % 3}
        yield {"state": " ".join(rng.choices(TOPICS[topic], k=12)), "questions": questions, "labels": labels}


def invoke_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_learn(rows, model, directory):
    output_path = directory / "learned.json"
    result = invoke_command(
        "learn", write_jsonl(directory / "rows.jsonl", rows), "--model", model, "--threads", 1, "--out", output_path
    )
    assert result.exit_code == 0, result.output
    return output_path, result.stdout


@pytest.fixture(scope="module", params=["model_dir", "llama_dir"])
def learned_paths(request, tmp_path_factory):
    model = request.getfixturevalue(request.param)
    output_path, stdout = run_learn(generate_text_rows(0, 45), model, tmp_path_factory.mktemp("learned"))
    assert "with 3 of 3 questions" in stdout
    assert "hidden" in {readout["reads"] for readout in json.loads(output_path.read_text())["readouts"]}
    return model, output_path


@pytest.fixture(scope="module")
def learned_decider(learned_paths):
    with Decider(learned_paths[0], threads=1, calibration=learned_paths[1]) as decider:
        yield decider


@pytest.mark.slow
def test_learned_readouts_generalize_for_all_question_types(learned_decider):
    is_correct = []
    for row in generate_text_rows(1, 30):
        result, labels = learned_decider.decide(row["state"], row["questions"]), row["labels"]
        assert result["x_learned"] == list(QUESTIONS)
        topic, post, depth = result["answers"].values()
        is_correct += [topic["choice"] == labels["topic"], (post["noul"] > 0.5) == labels["post"]]
        is_correct += [round(depth["score"]) == labels["depth"]]
    assert sum(is_correct) >= 0.9 * len(is_correct)


def test_learned_readout_ignores_option_order_and_skips_debias(learned_decider):
    reversed_questions = {"other id": QUESTIONS["topic"] | {"criteria": list(TOPICS)[::-1]}}
    original_result = learned_decider.decide("door late", {"q": QUESTIONS["topic"]})
    reversed_result = learned_decider.decide("door late", reversed_questions, debias="full")
    assert original_result["answers"]["q"]["probabilities"] == reversed_result["answers"]["other id"]["probabilities"]
    assert list(reversed_result["answers"]["other id"]["probabilities"]) == list(TOPICS)[::-1]
    assert original_result["usage"] == reversed_result["usage"]


def test_learned_file_leaves_other_questions_unchanged_and_evaluates_state_once(learned_paths, tmp_path):
    model, output_path = learned_paths
    (tmp_path / "model.gguf").symlink_to(next(path for path in model.glob("*.gguf") if "mmproj" not in path.name))
    (tmp_path / "calibration.json").write_text('{"temperatures": {"noul": 3}}')
    results, fingerprints = [], []
    for calibration in (None, output_path):
        with Decider(tmp_path / "model.gguf", threads=1, calibration=calibration) as decider:
            results.append(decider.decide("door " * 200, QUESTIONS | NOUL, debug=True))
            fingerprints.append(decider.fingerprint)
    baseline, learned = results
    assert learned["answers"]["q"] == baseline["answers"]["q"]
    assert learned["answers"]["post"] != baseline["answers"]["post"]
    assert learned["x_jev"]["tokens_computed"] <= learned["usage"]["input_tokens"]
    assert fingerprints[0] != fingerprints[1]
    assert "x_learned" not in baseline
    assert "hidden" not in learned["x_jev"]


@pytest.mark.parametrize(
    "settings",
    [{"cache_bytes": 0}, {"policy": "batched"}, {"policy": "batched", "head": "labels"}, {"head": "labels"}],
    ids=str,
)
def test_learned_readout_matches_across_policy_head_and_cache_settings(learned_paths, learned_decider, settings):
    if "head" in settings and "llama" in learned_decider.name:
        with pytest.raises(ModelError, match="--head labels requires Qwen"):
            Decider(learned_paths[0], calibration=learned_paths[1], **settings)
        return
    states = [f"{'card screen ' * 40}{'blue ' * count}" for count in range(6)]
    # The states share a prefix, so the prefix cache grows with each request.
    expected = [get_probabilities(learned_decider.decide(state, QUESTIONS)) for state in states]
    with Decider(learned_paths[0], threads=1, calibration=learned_paths[1], **settings) as decider:
        futures = [decider.submit({"state": state, "questions": QUESTIONS}) for state in states]
        tolerance = 0 if "cache_bytes" in settings else 0.02
        for future, expected_probabilities in zip(futures, expected, strict=True):
            assert get_probabilities(future.result()) == pytest.approx(expected_probabilities, abs=tolerance)


@pytest.mark.parametrize(
    ("question_id", "change", "difference"),
    [
        ("x", {"instructions": "What is it about? "}, "instructions"),
        ("x", {"instructions": "what is it about"}, "instructions"),
        ("x", {"instructions": "What is it abuot?"}, "instructions"),
        ("x", {"instructions": "What is it all about?"}, "instructions"),
        ("x", {"instructions": "What is it worth?"}, None),
        ("topic", {"instructions": "Which subject has it?"}, "instructions"),
        ("x", {"criteria": [*TOPICS, "other"]}, "options"),
        ("x", {"criteria": ["doors", "post", "screens "]}, "options"),
        ("topic", {"instructions": "Who wrote it?", "criteria": ["a", "b"]}, None),
    ],
)
def test_near_match_of_learned_question_produces_warning(learned_decider, question_id, change, difference):
    result = learned_decider.decide("door", {question_id: QUESTIONS["topic"] | change})
    assert "x_learned" not in result
    warnings = result.get("x_warnings", [])
    assert len(warnings) == (1 if difference else 0)
    assert all(f"learned 'topic' in its {difference}" in warning for warning in warnings)


@pytest.mark.parametrize("learned_paths", ["llama_dir"], indirect=True)
class TestLearnedFileWithLlamaModel:
    def test_learned_file_is_rejected_if_model_differs_or_file_is_corrupt(self, learned_paths, model_dir, tmp_path):
        model, output_path = learned_paths
        with pytest.raises(ModelError, match=r"fitted on tiny-llama.*jev-gguf learn"):
            Decider(model_dir, calibration=output_path)
        content = json.loads(output_path.read_text())
        readout = next(readout for readout in content["readouts"] if readout["reads"] == "hidden")
        truncated_readout = readout | {"weights": [row[1:] for row in readout["weights"]]}
        for change, message in (
            ({"version": 3}, "upgrade"),
            ({"readouts": [readout | {"bias": [0]}]}, "damaged"),
            ({"readouts": [truncated_readout]}, "does not match the hidden state"),
        ):
            (tmp_path / "changed.json").write_text(json.dumps(content | change))
            with pytest.raises(ModelError, match=message):
                Decider(model, calibration=tmp_path / "changed.json")

    @pytest.mark.slow
    def test_learned_file_is_applied_by_every_command(self, learned_paths, learned_decider, tmp_path):
        flags = ("--model", learned_paths[0], "--threads", 1, "--calibration", learned_paths[1])
        rows = write_jsonl(tmp_path / "rows.jsonl", generate_text_rows(2, 9))
        assert json.loads(invoke_command("eval", rows, "--json", *flags).stdout)["accuracy"] > 0.85
        assert invoke_command("batch", rows, "--out", tmp_path / "out.jsonl", *flags).exit_code == 0
        input_row = next(generate_text_rows(2, 1))
        output_row = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
        assert output_row["answers"] == learned_decider.decide(input_row["state"], input_row["questions"])["answers"]
        assert "x_learned" in invoke_command("ask", "Is it about the post?", "-s", "late", "--json", *flags).stdout
        assert "differs from the learned" in invoke_command("ask", "Is it about the post", "-s", "late", *flags).stderr
        assert "already answers from" in invoke_command("learn", rows, "--out", tmp_path / "again.json", *flags).stderr
        with run_server(*flags) as server:
            response = server.post_decision({"state": "late", "questions": QUESTIONS})
            assert response == learned_decider.decide("late", QUESTIONS)


def test_learn_works_with_remote_logits_only(server, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", generate_text_rows(0, 21))
    result = invoke_command("learn", rows, "--url", server.url, "--out", tmp_path / "learned.json")
    assert "A server does not send it" in result.stdout
    model_id = json.loads((tmp_path / "learned.json").read_text())["model_id"]
    assert model_id == server.client.get("/v1/limits").json()["model_id"]


@pytest.mark.parametrize("media_field", ["images", "videos"])
@pytest.mark.slow
def test_learn_supports_images_and_videos(model_dir, tmp_path, media_field):
    question = {"red": {"type": "noul", "instructions": "Is it red?"}}

    def make_row(seed):
        color = [random.Random(seed).randrange(60) + 180 * (channel == 2 * (seed % 2)) for channel in range(3)]
        url = make_data_url(encode_image(Image.new("RGB", (64, 64), tuple(color))))
        content = url if media_field == "images" else {"frames": [url, url]}
        return {media_field: [content], "questions": question, "labels": {"red": seed % 2 == 0}}

    output_path, _ = run_learn(map(make_row, range(30)), model_dir, tmp_path)
    with Decider(model_dir, threads=1, calibration=output_path) as decider:
        answers = [decider.submit(make_row(seed)).result()["answers"]["red"]["noul"] > 0.5 for seed in range(100, 106)]
    assert answers == [True, False] * 3


def read_learned_ids(path):
    return [readout["id"] for readout in json.loads(path.read_text())["readouts"]]


def select_question_labels(question, rows):
    return [row | {"labels": {question: row["labels"][question]}} for row in rows]


def test_learn_preserves_existing_readouts(llama_dir, model_dir, tmp_path):
    output_path, _ = run_learn(select_question_labels("post", generate_text_rows(0, 45)), llama_dir, tmp_path)
    original_content = output_path.read_bytes()
    assert "was not modified" in run_learn(generate_text_rows(0, 3), llama_dir, tmp_path)[1]
    assert output_path.read_bytes() == original_content

    run_learn(select_question_labels("topic", generate_text_rows(0, 45)), llama_dir, tmp_path)
    assert read_learned_ids(output_path) == ["post", "topic"]
    assert json.loads(output_path.read_text())["readouts"][0] == json.loads(original_content)["readouts"][0]

    run_learn(select_question_labels("topic", generate_text_rows(0, 45)), model_dir, tmp_path)
    assert read_learned_ids(output_path) == ["topic"]
    assert read_learned_ids(tmp_path / "learned.json.backup") == ["post", "topic"]


@pytest.mark.parametrize("command", ["learn", "calibrate"])
def test_fit_on_images_is_rejected_with_different_vision_settings(model_dir, projector_file, tmp_path, command):
    def make_row(index):
        image = Image.new("RGB", (64, 64), (250, 9 * index, 0) if index % 2 else (0, 9 * index, 250))
        return {"images": [make_data_url(encode_image(image))], "questions": NOUL, "labels": {"q": bool(index % 2)}}

    rows, output_path = write_jsonl(tmp_path / "rows.jsonl", map(make_row, range(24))), tmp_path / "fitted.json"
    assert invoke_command(command, rows, "--model", model_dir, "--threads", 1, "--out", output_path).exit_code == 0
    modified_projector = tmp_path / "mmproj.gguf"
    modified_projector.write_bytes(projector_file.read_bytes())
    with modified_projector.open("r+b") as file:
        file.seek(next(iter(read_header(projector_file).tensors.values())).offset)
        file.write(bytes(64))
    for settings in ({"max_image_tokens": 64}, {"mmproj": modified_projector}):
        with pytest.raises(ModelError, match="another projector or --max-image-tokens"):
            Decider(model_dir, threads=1, calibration=output_path, **settings)
    for settings in ({}, {"mmproj": "none"}):
        Decider(model_dir, threads=1, calibration=output_path, **settings).close()
