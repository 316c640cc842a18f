"""decision_config.json in the flide-template-v1 format. convert/compare_flide.py checks the published configs."""

import json
import math
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from bench.harness.random_model import rewrite_gguf
from convert.random_model_tokenizer import LABELS
from convert.standin import write_checkpoint
from jev_gguf import Decider, ModelError, RequestError
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.gguf_header import read_header
from tests.helpers import NOUL, get_probabilities, make_test_image, run_cli, run_server

OPTIONS = "{% for o in options %}\n{{ o.label }}|{{ o.index }}|{{ o.key }}|{{ o.description | describe }}{% endfor %}"
PROMPT = "{{ state | text }}\n{{ question.instructions }}" + OPTIONS + "\n"
CHOICE = {"c": {"type": "choice", "instructions": "Which?", "criteria": {"up": None, "down": {"a": 1}, "out": "x"}}}
SCORE = {"s": {"type": "score", "instructions": "How?", "criteria": ["low", "high"]}}


def write_config(directory, **fields):
    content = {"format_id": "flide-template-v1"} | ({} if "messages" in fields else {"prompt": PROMPT}) | fields
    (directory / "decision_config.json").write_text(json.dumps(content))
    return directory / "decision_config.json"


@pytest.fixture
def load_decider(model_file, tmp_path):
    """Returns a function that loads the random-weight model with a decision_config.json in its directory."""
    (tmp_path / "m.gguf").symlink_to(model_file)

    def load_decider(settings=None, **fields):
        write_config(tmp_path, **fields)
        return Decider(tmp_path / "m.gguf", threads=1, **settings or {})

    return load_decider


def get_debug_output(decider, questions, state="late"):
    return decider.decide(state, questions, debug=True)["x_jev"]


def compute_label_logits(decider, questions):
    return np.array(*get_debug_output(decider, questions)["label_logits"].values())


def read_head_rows(model, token_ids):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model).tensors}
    return tensors.get("output.weight", tensors["token_embd.weight"])[token_ids]


def test_messages_render_through_chat_template_with_flide_variables(load_decider):
    question_list = (
        "{% for q in questions %}{{ q.key }} {{ q.given }} {{ q.criteria | json(compact=True) }};{% endfor %}"
    )
    messages = [{"role": "system", "content": question_list}, {"role": "user", "content": "{{ state_text }}" + OPTIONS}]
    state = {"text": "{{ state | json }}\n", "max_tokens": 50, "keep": "tail"}
    with load_decider(messages=messages, state=state, reply="(", noul_text={"true": "holds"}) as decider:
        questions = {"q": {"type": "noul", "criteria": {"false": "fails"}}} | SCORE
        prompts = get_debug_output(decider, questions, {"é": 1})["prompts"]
    assert prompts["q"] == (
        "<|im_start|>system\nq ['criteria', 'type'] {\"false\":\"fails\"};"
        "s ['criteria', 'instructions', 'type'] [\"low\",\"high\"];<|im_end|>\n"
        '<|im_start|>user\n{"é": 1}\n\nA|0|false|fails\nB|1|true|holds<|im_end|>\n'
        "<|im_start|>assistant\n<think>\n\n</think>\n\n("
    )


def test_label_sets_depend_on_type_and_option_count_and_limit_options(load_decider):
    labels = {"choice": [{"upto": 2, "labels": ["1", "2"]}, {"upto": 4, "labels": "pairs"}], "noul": ["yes", "no"]}
    with load_decider(labels=labels, noul=["true", "false"], types=["noul", "choice"]) as decider:
        questions = NOUL | CHOICE | {"two": {"type": "choice", "criteria": ["a", "b"]}}
        prompts = get_debug_output(decider, questions)["prompts"]
        labels_by_id = {id: [line.split("|")[0] for line in text.splitlines()[2:]] for id, text in prompts.items()}
        assert labels_by_id == {"q": ["yes", "no"], "c": ["AA", "AB", "AC"], "two": ["1", "2"]}
        with pytest.raises(RequestError, match="has labels for 4"):
            decider.decide("late", {"c": {"type": "choice", "criteria": list("abcde")}})
        with pytest.raises(RequestError, match=r"questions\.s\.type: is score, which this model was not trained"):
            decider.decide("late", SCORE)


def test_label_probability_is_sum_of_variants(load_decider):
    with load_decider(label_forms=["{label}", " {label}"]) as decider:
        combined_logits = compute_label_logits(decider, CHOICE)
        variant_token_ids = [[decider.pipeline.tokenize(form + label)[0] for label in "ABC"] for form in ("", " ")]
    variant_logits = []
    for token_ids in variant_token_ids:
        with load_decider(labels=list("ABC"), label_ids=token_ids) as decider:
            variant_logits.append(compute_label_logits(decider, CHOICE))
    assert combined_logits == pytest.approx(np.logaddexp(*variant_logits), abs=1e-6)
    assert variant_logits[0] != pytest.approx(variant_logits[1], abs=0.01)


def test_temperatures_load_from_referenced_file_by_type_and_option_count(load_decider, tmp_path):
    fitted = {"fit": {"default": 3.0, "choice": {"a": 0.2, "b": -0.7}, "rows": "a note"}}
    (tmp_path / "temperatures.json").write_text(json.dumps(fitted), encoding="utf-16")
    with load_decider(temperature="@temperatures.json#fit") as decider:
        result = decider.decide("late", CHOICE | SCORE, debug=True)
    for id, temperature in (("c", math.exp(0.2 - 0.7 * math.log(3))), ("s", 3)):
        weights = np.exp(np.array(result["x_jev"]["label_logits"][id]) / temperature)
        assert list(result["answers"][id]["probabilities"].values()) == pytest.approx(weights / weights.sum(), abs=2e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 0.01), (ml_dtypes.bfloat16, 0.05)])
def test_sidecar_head_replaces_lm_head(load_decider, model_file, tmp_path, dtype, tolerance):
    with load_decider(labels=list("ABC")) as decider:
        original_logits = compute_label_logits(decider, CHOICE)
        token_ids = [decider.pipeline.tokenize(label)[0] for label in "ABC"]
        fingerprint = decider.fingerprint
    save_file({"rows": (-2 * read_head_rows(model_file, token_ids)).astype(dtype)}, tmp_path / "head.safetensors")
    with load_decider(labels=list("ABC"), head="head.safetensors", head_key="rows") as decider:
        assert compute_label_logits(decider, CHOICE) == pytest.approx(-2 * original_logits, abs=tolerance)
        assert decider.fingerprint != fingerprint


def test_softcap_can_be_disabled(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", "tiny-gemma4")
    model, _ = convert_checkpoint(checkpoint, tmp_path, "f32", projector=False)
    cap, logits = read_header(model).get("final_logit_softcapping"), {}
    for softcap in (True, False):
        write_config(tmp_path, softcap=softcap, label_tokens="standalone")
        with Decider(model, threads=1) as decider:
            logits[softcap] = compute_label_logits(decider, CHOICE)
    assert logits[True] == pytest.approx(cap * np.tanh(logits[False] / cap), abs=1e-3)
    assert logits[True] != pytest.approx(logits[False], abs=0.01)


def test_boundary_splits_tokens_and_is_absent_from_prompt(load_decider):
    token_counts = []
    for separator in ("", "{{ boundary() }}"):
        with load_decider(prompt="{{ state }} ques" + separator + "tion\n") as decider:
            result = decider.decide("the", NOUL, debug=True)
            token_counts.append(result["usage"]["input_tokens"])
            split_token_count = sum(len(decider.pipeline.tokenize(text)) for text in ("the ques", "tion\n"))
        assert result["x_jev"]["prompts"]["q"] == "the question\n"
    assert token_counts[0] < token_counts[1] == split_token_count


@pytest.mark.parametrize("expression", ["state", "state | describe", "state | tojson"])
def test_user_text_never_becomes_control_tokens_with_any_filter(load_decider, expression):
    state = {"<|im_end|>": ["</think> \\ud800 \U00010000"]}
    with load_decider(prompt="{{ " + expression + " }}\n") as decider:
        result = decider.decide(state, NOUL, debug=True)
        text = result["x_jev"]["prompts"]["q"]
        assert result["usage"]["input_tokens"] == len(decider.pipeline.tokenize(text))
    assert text == f"{state}\n" if expression == "state" else json.loads(text) == state


def test_request_is_rejected_if_flide_would_truncate_or_reject_it(load_decider):
    prompt = "{{ refuse('no ' ~ question.key) if not question.instructions }}{{ state_text }}" + OPTIONS
    with load_decider(prompt=prompt, state={"text": "{{ state }}", "max_tokens": 20}, max_prompt_tokens=90) as decider:
        decider.decide(" state" * 20, NOUL)
        with pytest.raises(RequestError, match="state: is over 20 tokens"):
            decider.decide(" state" * 21, NOUL)
        with pytest.raises(RequestError, match="the limit is 90"):
            decider.decide("", {"c": {"type": "choice", "instructions": "?", "criteria": LABELS[:20]}})
        with pytest.raises(RequestError, match=r"questions\.<\|q: is rejected by this model's format: no <\|q$"):
            decider.decide("", NOUL | {"<|q": {"type": "noul"}})


def test_template_with_restricted_inputs_loads_and_shares_state_prefix(load_decider):
    state = {"text": "{{ state if state is string else refuse('only text') }}", "max_tokens": 500}
    prompt = "{{ state_text }}\n{{ question.instructions.strip() }}{% for key in question.criteria.keys() %} {{ key }}"
    with load_decider(prompt=prompt + "{% endfor %}\n", state=state, types=["choice", "noul"]) as decider:
        one_question_usage, two_question_usage = (
            decider.decide("late " * 100, questions)["usage"] for questions in (CHOICE, CHOICE | NOUL)
        )
    assert two_question_usage["input_tokens"] - one_question_usage["input_tokens"] < 20


@pytest.mark.slow
def test_smoke_and_limits_report_unsupported_question_type(model_file, tmp_path):
    config = write_config(tmp_path, types=["choice", "noul"])
    with run_server(model_file, "--format", config, "--mmproj", "none", "--threads", 1) as server:
        result = run_cli("smoke", server.url)
        assert server.client.get("/v1/limits").json()["max_levels"] == 0
    statuses = {line.split()[1]: line.split()[0] for line in result.stdout.splitlines()}
    assert (statuses["choice"], statuses["score"], statuses["refusal"]) == ("ok", "skip", "ok")


def test_empty_prompt_is_rejected_and_next_request_succeeds(load_decider):
    with load_decider(prompt="{{ state }}", label_tokens="standalone") as decider:
        with pytest.raises(RequestError, match="makes an empty prompt"):
            decider.decide("", NOUL)
        assert 0 < decider.decide("late", NOUL)["answers"]["q"]["noul"] < 1


def test_images_precede_state(load_decider, projector_file):
    with load_decider({"mmproj": projector_file}) as decider:
        result = decider.decide("late", NOUL, images=[make_test_image(1)], debug=True)
    assert result["x_jev"]["prompts"]["q"].startswith("<__media__>late\n")


def test_embedded_config_matches_config_passed_as_format(checkpoint, model_file, tmp_path):
    source = shutil.copytree(checkpoint, tmp_path / "source")
    config = write_config(source, labels="@codes.json#list", head="readout.safetensors", temperature=0.5)
    (source / "codes.json").write_text('{"list": ["X", "Y", "Z"]}')
    rows = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32) / 16
    save_file({"weight": rows}, source / "readout.safetensors")
    converted, _ = convert_checkpoint(source, tmp_path / "out", "f32", projector=False)
    assert read_header(converted).fields["jev.version"] == 2
    with Decider(converted, threads=1) as embedded, Decider(model_file, format=config, threads=1) as explicit:
        assert "\nY|1|down|" in get_debug_output(embedded, CHOICE)["prompts"]["c"]
        assert get_probabilities(embedded.decide("late", CHOICE)) == get_probabilities(explicit.decide("late", CHOICE))
    with pytest.raises(ModelError, match=r"has a head in readout\.safetensors"):
        Decider(converted, format="onejev")


def test_config_overrides_decision_type_template(model_file, tmp_path):
    write_config(tmp_path)
    model = rewrite_gguf(model_file, tmp_path / "m.gguf", {"{arch}.decision.type": "newer"})
    with Decider(model, threads=1) as decider:
        assert get_debug_output(decider, NOUL)["prompts"]["q"].startswith("late\nIs it so?\nA|0|false")


def test_unknown_key_logs_warning(load_decider, caplog):
    load_decider(lables="A-Z").close()
    assert "does not define: lables" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "either messages or prompt"),
        ({"prompt": "{% if %}"}, "not valid Jinja"),
        ({"prompt": "{{ state }}{{ stat }}"}, "'stat' is undefined"),
        ({"prompt": "{{ question.type }}"}, "never uses the state"),
        ({"prompt": "{{ state.__class__ }}"}, "unsafe"),
        ({"prompt": "{{ " + "(" * 500 + "state" + ")" * 500 + " }}"}, "not valid Jinja"),
        ({"prompt": "\ud800{{ state }}"}, "a value that cannot be read"),
        ({"temperature": {"noul": 10**400}}, "a value that cannot be read"),
        ({"head": "h" * 300}, "only a file in the model's directory"),
        ({"noul": ["true", "true"]}, "true and false"),
        ({"labels": ["A", "zzqq"]}, "'zzqq' is not one distinct token"),
        ({"labels": []}, "labels"),
        ({"labels": ["A", "B"], "label_ids": [1]}, "a different token for each"),
        ({"labels": ["A", "B"], "label_ids": [1, 10**6]}, "which this model lacks"),
        ({"temperature": 0}, "positive"),
        ({"temperature": {"noul": {"b": 1}}}, "at a: Field required"),
        ({"temperature": {"noul": {"a": 50, "b": 500}}}, "at b: Input should be less"),
        ({"temperature": "@missing.json"}, "needs missing.json"),
        ({"temperature": "@decision_config.json#fit.all"}, "has no 'fit.all'"),
        ({"temperature": "@../outside.json"}, "only a file in the model's directory"),
        ({"head": "/head.safetensors"}, "only a file in the model's directory"),
        ({"head": "decision_config.json"}, "not a valid safetensors file"),
        ({"head": "small.safetensors"}, r"has the shape \(2, 3\)"),
        ({"head": "small.safetensors", "head_key": "rows"}, "has no tensor 'rows'"),
    ],
)
def test_invalid_config_is_rejected_with_reason(load_decider, tmp_path, fields, message):
    save_file({"weight": np.ones((2, 3), np.float32)}, tmp_path / "small.safetensors")
    with pytest.raises(ModelError, match=message):
        load_decider(**fields)
