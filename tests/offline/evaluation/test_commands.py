import json
import math
import re

import pytest

from jev_gguf import Decider
from tests.helpers import run_cli, run_server

TEAMS = ["billing", "shipping", "<script>alert(1)</script>"]
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": TEAMS},
    "urgent": {"type": "noul", "instructions": "Urgent?"},
    "mood": {"type": "score", "criteria": ["calm", "angry"]},
}
STATES = [f"<img src=x onerror=alert({n})> {'late ' * (n % 5)}{n * 7919}" for n in range(20)]
LABELS = [{"team": TEAMS[2 * (n % 4 == 0)], "urgent": n % 3 > 0, "mood": n % 2} for n in range(20)]


@pytest.fixture
def rows_path(tmp_path):
    lines = [
        {"state": state, "questions": QUESTIONS, "labels": labels} for state, labels in zip(STATES, LABELS, strict=True)
    ]
    lines.append({"id": "invalid-label", "state": "", "questions": QUESTIONS, "labels": {"team": "<b>sales"}})
    lines.append({"id": "corrupt-image", "images": ["AAAA"], "questions": QUESTIONS, "labels": {"urgent": True}})
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def run_eval(*arguments):
    result = run_cli("eval", *map(str, arguments), "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_eval_metrics_match_per_row_requests(rows_path, server, decider):
    metrics = run_eval(rows_path, "--url", server.url)
    assert (metrics["rows"], metrics["rows_left_out"], metrics["answers"]) == (22, 2, 60)

    reversed_questions = {"reversed": QUESTIONS["team"] | {"criteria": TEAMS[::-1]}}
    answers = [decider.decide(state, QUESTIONS | reversed_questions)["answers"] for state in STATES]
    pairs = list(zip(answers, LABELS, strict=True))
    team, urgent = metrics["questions"]["team"], metrics["questions"]["urgent"]
    assert team["accuracy"] == sum(answer["team"]["choice"] == labels["team"] for answer, labels in pairs) / 20
    assert team["flip_rate"] == sum(answer["team"]["choice"] != answer["reversed"]["choice"] for answer in answers) / 20
    losses = [
        -math.log(answer["urgent"]["noul"] if labels["urgent"] else 1 - answer["urgent"]["noul"])
        for answer, labels in pairs
    ]
    assert urgent["log_loss"] == pytest.approx(sum(losses) / 20)
    assert metrics["questions"]["mood"]["flip_rate"] is None

    # Two rotations average the probabilities of a noul's two orders, so the reversed order can be derived.
    single_order_probabilities = [answer["urgent"]["noul"] for answer in answers]
    mean_probabilities = [decider.decide(state, QUESTIONS, debias=2)["answers"]["urgent"]["noul"] for state in STATES]
    flips = [
        (single_order > 0.5) != (2 * mean - single_order > 0.5)
        for single_order, mean in zip(single_order_probabilities, mean_probabilities, strict=True)
    ]
    assert urgent["flip_rate"] == sum(flips) / 20
    assert metrics["flip_rate"] > 0


def test_eval_with_full_debias_has_no_order_flips(rows_path, server):
    assert run_eval(rows_path, "--url", server.url, "--debias", "full")["flip_rate"] == 0


@pytest.mark.slow
def test_eval_scores_table_and_requests_equally(rows_path, server, tmp_path):
    table, questions = tmp_path / "rows.csv", tmp_path / "q.yaml"
    lines = [f"{state};{str(labels['urgent']).upper()}\r\n" for state, labels in zip(STATES, LABELS, strict=True)]
    table.write_bytes(("Text;Truth\r\n" + "".join(lines)).encode("utf-16"))
    questions.write_text("urgent: {type: noul, instructions: 'Urgent?'}")
    flags = ("--url", server.url, "--no-flips")
    metrics = run_eval(table, "--questions", questions, "--label-column", "truth", *flags)
    assert metrics["questions"]["urgent"] == run_eval(rows_path, *flags)["questions"]["urgent"]
    assert "no label column" in run_cli("eval", str(table), "--questions", str(questions), *flags).stderr


def test_eval_report_is_self_contained_and_escaped(rows_path, server, tmp_path):
    report = tmp_path / "report.html"
    result = run_cli("eval", str(rows_path), "--url", server.url, "--report", str(report))
    assert "Skipping row invalid-label" in result.stderr
    assert "Skipping row corrupt-image" in result.stderr
    html = report.read_text("utf-8")
    assert re.search(r"Accuracy +(\S+)", result.stdout)[1] in html
    assert not re.search(r"<(script|img|link|b)\b|https?:|url\(", html)
    for text in ("&lt;script&gt;", "&lt;img src=x", "&lt;b&gt;sales", "<circle", "Confusion", "Worst rows"):
        assert text in html


def test_calibrate_output_changes_answers_as_fitted(rows_path, server, model_dir, tmp_path, decider):
    output_path = tmp_path / "calibration.json"
    for _ in ("write", "replace"):
        result = run_cli("calibrate", str(rows_path), "--url", server.url, "--prior", "--out", str(output_path))
        assert result.returncode == 0, result.stderr
    loss_before, loss_after = map(float, re.search(r"Log loss +(\S+) +(\S+)", result.stdout).groups())
    assert loss_after < loss_before
    content = json.loads(output_path.read_text())
    assert (sorted(content["temperatures"]), len(content["x_priors"])) == (["choice", "noul", "score"], 3)

    # Random weights carry no signal, so the fit can only learn the label frequencies.
    with Decider(model_dir, calibration=output_path) as calibrated:
        answers = [calibrated.decide(state, QUESTIONS)["answers"] for state in STATES]
    mean_billing_probability = sum(answer["team"]["probabilities"]["billing"] for answer in answers) / 20
    assert mean_billing_probability == pytest.approx(15 / 20, abs=0.03)
    assert sum(answer["urgent"]["noul"] for answer in answers) / 20 == pytest.approx(13 / 20, abs=0.03)


@pytest.mark.parametrize("command", [("eval", "--report"), ("calibrate", "--out")])
def test_commands_do_not_overwrite_unrelated_file(rows_path, server, command):
    original_content = rows_path.read_bytes()
    result = run_cli(command[0], str(rows_path), "--url", server.url, command[1], str(rows_path))
    assert "did not write it" in result.stderr
    assert rows_path.read_bytes() == original_content


@pytest.mark.slow
def test_commands_detect_server_default_debias(rows_path, model_dir, tmp_path):
    output_path = tmp_path / "calibration.json"
    with run_server(model_dir, "--debias", 2, "--threads", 1) as server:
        calibrate_arguments = ("calibrate", rows_path, "--url", server.url, "--out", output_path)
        result = run_cli(*calibrate_arguments)
        assert result.returncode == 2
        assert not output_path.exists()
        assert server.get_metric("jev_tokens_computed_total") == 0
        assert "--debias 2, set here or as the server's default" in result.stderr
        assert "with --debias 2" in run_cli("eval", rows_path, "--url", server.url, "--no-flips").stdout
        assert run_cli(*calibrate_arguments, "--debias", "full").returncode == 0
    assert "with --debias full" in json.loads(output_path.read_text())["source"]
