"""Compute thresholds from a batch output, and apply them to flag rows for review."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import make_test_image
from tests.offline.evaluation.helpers import invoke_cli

QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": ["billing", "=shipping"]},
    "-urgent": {"type": "noul", "instructions": "Urgent?"},
    "mood": {"type": "score", "criteria": ["calm", "angry"]},
}
ROW_COUNT = 33  # the second row has no text
EVAL_COMMAND = "eval in.csv --labels labels.csv --questions q.json --error-rate 0.2"


def read_jsonl(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def read_csv(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def replace_in_file(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new, 1))


@pytest.fixture(scope="module")
def batch_directory(tmp_path_factory, server):
    """A finished batch. Its labels agree with every answer to `team` and `mood`, and with none to `-urgent`."""
    directory = tmp_path_factory.mktemp("batch")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        Path("q.json").write_text(json.dumps(QUESTIONS))
        Path("in.csv").write_text(
            "id,text\n" + "".join(f"=t{n},{n * 7919 if n != 1 else ''}\n" for n in range(ROW_COUNT))
        )
        for output_name in ("out.jsonl", "out.csv"):
            invoke_cli(f"batch in.csv --questions q.json --url {server.url} --out {output_name}")
        label_lines = [
            f"{row['id']},{answers['team']['choice']},{answers['-urgent']['noul'] < 0.5},"
            f"{round(answers['mood']['score'])}\n"
            for row in read_jsonl("out.jsonl")
            if (answers := row.get("answers"))
        ]
        Path("labels.csv").write_text(
            "id,team,-urgent,mood\n=t1,billing,,\nunmatched,billing,,\n" + "".join(label_lines[::-1])
        )
        invoke_cli(f"{EVAL_COMMAND} --answers out.csv --save-thresholds t.json")
    return directory


@pytest.fixture(autouse=True)
def working_directory(batch_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(batch_directory, tmp_path / "work"))


@pytest.fixture
def batch_command(server):
    return f"batch in.csv --questions q.json --url {server.url}"


def test_eval_of_batch_output_matches_live_eval(server):
    live_command = f"{EVAL_COMMAND} --json --no-flips --url {server.url} --save-thresholds live.json"
    live_results = json.loads(invoke_cli(live_command).stdout)
    expected_counts = {"rows": ROW_COUNT, "rows_left_out": 1, "labels_unmatched": 1, "answers": 96}
    assert {key: live_results[key] for key in expected_counts} == expected_counts
    assert [item["accuracy"] for item in live_results["questions"].values()] == [1, 0, 1]
    assert list(live_results["coverage"]) == ["share", "threshold", "error", "error_bound", "accepted"]
    for output_name in ("out.jsonl", "out.csv"):
        assert json.loads(invoke_cli(f"{EVAL_COMMAND} --json --answers {output_name}").stdout) == live_results
    stored = [json.loads(Path(name).read_text())["questions"] for name in ("live.json", "t.json")]
    assert stored[0] == stored[1]

    labels_only_result = invoke_cli("eval labels.csv --questions q.json --answers out.csv --json")
    assert json.loads(labels_only_result.stdout)["log_loss"] == pytest.approx(live_results["log_loss"])
    assert "row unmatched: out.csv has no row with this id" in labels_only_result.stderr
    assert "row =t1: the batch could not answer it" in labels_only_result.stderr


def test_eval_prints_warnings_and_thresholds_in_terminal_and_report():
    stdout = invoke_cli(f"{EVAL_COMMAND} --answers out.jsonl --report r.html").stdout
    for text in (stdout, Path("r.html").read_text()):
        for expected in ("Majority baseline", "Precision", "Zero recall: ", "accepts 32 of 32", "No threshold: of 32"):
            assert expected in text
        assert "labels that match no row: 1" in text
    stdout = invoke_cli(f"{EVAL_COMMAND} --answers out.jsonl --error-rate 0.05").stdout
    assert "No threshold from 32 answers: at least 59" in stdout


@pytest.mark.parametrize(
    ("name", "old", "new", "output_name", "message"),
    [
        ("q.json", "Who?", "Who else?", "out.csv", "answers other questions"),
        ("out.jsonl", '"mood"', '"moon"', "out.jsonl", "line 1 has no probabilities for 'mood'"),
        ("out.jsonl", "}}}\n", "\n", "out.jsonl", "line 1 is not a batch's result"),
        ("out.csv", ',""\n', "\n", "out.csv", "line 2 is truncated"),
        ("out.csv", "mood.p.0", "mood.confidence", "out.csv", "two columns named"),
        ("out.csv.run.json", '"id"', '"ticket"', "out.csv", "--id-column ticket"),
    ],
)
def test_eval_rejects_mismatched_answers_file(name, old, new, output_name, message):
    replace_in_file(name, old, new)
    assert message in invoke_cli(f"{EVAL_COMMAND} --answers {output_name}", 1).stderr


def test_eval_answers_flag_validates_ids_flags_and_run_record():
    Path("other.csv").write_text("text,team\nlate,billing\n")
    assert "it has no id" in invoke_cli("eval other.csv --questions q.json --answers out.csv", 1).stderr
    assert "--debias has no effect" in invoke_cli(f"{EVAL_COMMAND} --answers out.csv --debias full", 2).stderr
    assert "did not write it" in invoke_cli(f"{EVAL_COMMAND} --answers out.csv --save-thresholds q.json", 1).stderr
    Path("out.csv.run.json").unlink()
    assert "keep the two files together" in invoke_cli(f"{EVAL_COMMAND} --answers out.csv", 1).stderr


@pytest.mark.parametrize("output_name", ["r.csv", "r.jsonl"])
def test_batch_applies_per_question_thresholds_and_resumes(batch_command, output_name):
    baseline_answers = [row["answers"] for row in read_jsonl("out.jsonl") if "answers" in row]
    max_probabilities = [max(answers["team"]["probabilities"].values()) for answers in baseline_answers]
    stored = json.loads(Path("t.json").read_text())
    assert stored["questions"]["team"]["threshold"] == min(max_probabilities)
    stored["questions"]["team"]["threshold"] = threshold = sorted(max_probabilities)[10]
    stored["questions"]["-urgent"]["threshold"] = 0
    Path("t.json").write_text(json.dumps(stored))

    command = f"{batch_command} --thresholds t.json --out {output_name}"
    assert f"11 of {ROW_COUNT} rows are marked for review" in invoke_cli(command).stderr
    if output_name == "r.csv":
        actual = [
            (float(row["team.top"] or 0), row["review"] == "yes", row["unsure"].split())
            for row in read_csv(output_name)
        ]
        baseline_rows = read_csv("out.csv")
        assert [{key: row[key] for key in baseline_rows[0]} for row in read_csv(output_name)] == baseline_rows
    else:
        actual = [(row["top"].get("team", 0), row["review"], row["unsure"]) for row in read_jsonl(output_name)]
    assert actual.pop(1) == (0, True, [])
    assert actual == [
        (max_probability, True, ["team"]) if max_probability < threshold else (max_probability, False, [])
        for max_probability in max_probabilities
    ]

    complete_output = Path(output_name).read_bytes()
    Path(output_name).write_bytes(complete_output[: len(complete_output) * 9 // 10])
    for other_flags in ("", "--thresholds 0.9"):
        assert "--thresholds has changed" in invoke_cli(f"{batch_command} {other_flags} --out {output_name}", 1).stderr
    assert f"11 of {ROW_COUNT} rows are marked for review" in invoke_cli(command).stderr
    assert Path(output_name).read_bytes() == complete_output


def test_batch_flags_question_without_threshold_for_review(server):
    reordered = QUESTIONS["team"] | {"criteria": ["=shipping", "billing"]}
    row_questions = [
        {"team": QUESTIONS["team"]},
        {"team": reordered},
        {"-urgent": QUESTIONS["-urgent"]},
        {"new": reordered},
    ]
    Path("in.jsonl").write_text(
        "\n".join(json.dumps({"state": "0", "questions": questions}) for questions in row_questions)
    )
    command = f"batch in.jsonl --url {server.url} --thresholds"
    assert "No threshold matches question '-urgent'" in invoke_cli(f"{command} t.json --out a.jsonl").stderr
    assert [row["review"] for row in read_jsonl("a.jsonl")] == [False, True, True, True]
    invoke_cli(f"{command} 0.5 --out b.csv")
    assert [(row["review"], bool(row["new.top"])) for row in read_csv("b.csv")] == [("no", False)] * 3 + [("no", True)]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("q.json", "Who?", "Who? ", "different text or option order"),
        ("t.json", '"fingerprint": "', '"fingerprint": "0', "whose weights, calibration or settings differ"),
        ("t.json", '"debias": null', '"debias": "full"', "with --debias full, not 1"),
        ("t.json", '"version": 1', '"version": 2', "has version 2"),
        ("t.json", '"threshold": null', '"threshold": 90', "questions.-urgent.threshold"),
        ("t.json", "gguf thresholds", "gguf batch", "not a jev-gguf thresholds file"),
    ],
)
def test_batch_rejects_mismatched_thresholds_before_writing(batch_command, name, old, new, message):
    replace_in_file(name, old, new)
    assert message in invoke_cli(f"{batch_command} --thresholds t.json --out r.csv", 1).stderr
    assert not list(Path().glob("r.csv*"))


@pytest.mark.parametrize("value", ["90", "0,9", "nan", "absent.json"])
def test_batch_rejects_scalar_threshold_that_is_not_a_probability(batch_command, value):
    assert "from 0 to 1" in invoke_cli(f"{batch_command} --thresholds {value} --out r.csv", 2).stderr


def test_eval_scores_subdirectory_and_table_labels_equally(server):
    for number, name in enumerate(("calm", "angry")):
        Path("scans", name).mkdir(parents=True)
        make_test_image(number).save(f"scans/{name}/a.pdf")
    Path("labels.csv").write_text("id,mood\ncalm/a.pdf#page=1,calm\nangry/a.pdf#page=1,angry\n")
    directory_output = invoke_cli(f"eval scans --questions q.json --url {server.url} --json").stdout
    option_metrics = json.loads(directory_output)["questions"]["mood"]["options"]
    assert [metrics["labelled"] for metrics in option_metrics.values()] == [1, 1]
    invoke_cli(f"batch scans --questions q.json --url {server.url} --out scans.csv")
    table_output = invoke_cli("eval scans --questions q.json --labels labels.csv --answers scans.csv --json").stdout
    assert table_output == directory_output


def test_workbook_output_scores_like_csv_and_is_rejected_as_state(batch_command, server):
    invoke_cli(f"{batch_command} --out out.xlsx")
    assert (
        invoke_cli(f"{EVAL_COMMAND} --json --answers out.xlsx").stdout
        == invoke_cli(f"{EVAL_COMMAND} --json --answers out.csv").stdout
    )
    learn_command = f"learn out.xlsx --questions q.json --url {server.url}"
    assert "no label column" in invoke_cli(learn_command, 1).stderr
    assert "whose answers would be sent" in invoke_cli(f"{learn_command} --label-column team=team.answer", 1).stderr
    Path("out.xlsx.rows").unlink()
    assert "out.xlsx.rows of out.xlsx is missing" in invoke_cli(f"{EVAL_COMMAND} --answers out.xlsx", 1).stderr


def test_label_column_flag_maps_questions_to_columns():
    eval_command = f"{EVAL_COMMAND} --json --answers out.csv"
    expected = json.loads(invoke_cli(eval_command).stdout)["questions"]
    replace_in_file("labels.csv", "id,team,-urgent,mood", "id,mood,-urgent,a=b")
    result = invoke_cli(f"{eval_command} --label-column team=Mood --label-column mood=a=b")
    assert json.loads(result.stdout)["questions"] == expected
    result = invoke_cli(f"{eval_command} --label-column team=mood --label-column mood=other", 1)
    assert "has no column 'other'" in result.stderr
    for flags, message in (
        ("mood", "names none of the questions"),
        ("taem=mood", "names none of the questions"),
        ("team=", "names no column"),
        ("team=a --label-column team=b", "twice for 'team'"),
        ("team=a --label-column mood=A", "to two questions"),
    ):
        assert message in invoke_cli(f"{eval_command} --label-column {flags}", 2).stderr
