"""End-to-end test of a nightly job through the CLI, from the first run to an added question."""

import json
import re
from pathlib import Path

import openpyxl
import pytest

from jev_gguf.offline.backends.local import LocalBackend
from tests.helpers import run_server
from tests.offline.evaluation.helpers import invoke_cli
from tests.offline.inputs.helpers import read_output_rows

TEAMS = {"billing": "I was charged twice", "shipping": "Where is my parcel", "accounts": "I cannot sign in"}
QUESTIONS = """
team: {type: choice, instructions: Who should answer, criteria: [billing, shipping, accounts]}
mood: {type: score, criteria: [calm, angry]}
"""
NIGHTLY_COMMAND = "batch tickets.csv --questions q.yaml --keep text --update --out answers.xlsx"


def export_tickets(order_numbers):
    """Write tickets.csv, and return the correct team by ticket id."""
    rows = [
        (f"0{order_number}{team_index}", f"Order {order_number}. {TEAMS[team]}", team)
        for order_number in order_numbers
        for team_index, team in enumerate(TEAMS)
    ]
    Path("tickets.csv").write_text("id,text\n" + "".join(f"{ticket_id},{text}\n" for ticket_id, text, _ in rows))
    return {ticket_id: team for ticket_id, _, team in rows}


@pytest.mark.slow
def test_nightly_workflow_supports_review_learning_and_new_question(tmp_path, model_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output_path = Path("answers.xlsx")
    model_flags = f"--model {model_dir} --threads 1"
    learned_model_flags = f"{model_flags} --calibration learned.json"
    requests = []
    original_submit = LocalBackend.submit

    def record_submit(self, body, **options):
        requests.append(",".join(body["questions"]))
        return original_submit(self, body, **options)

    def run_nightly_job(flags):
        """Return the number of requests for each set of question ids."""
        requests.clear()
        invoke_cli(f"{NIGHTLY_COMMAND} {flags}")
        return {questions: requests.count(questions) for questions in requests}

    monkeypatch.setattr(LocalBackend, "submit", record_submit)
    Path("q.yaml").write_text(QUESTIONS)
    expected_teams = export_tickets(range(11))
    assert run_nightly_job(f"{model_flags} --thresholds 0.9") == {"team,mood": 33}

    # The user labels the rows that are marked for review, in a new column.
    workbook = openpyxl.load_workbook(output_path)
    sheet, column = workbook.active, workbook.active.max_column + 1
    sheet.cell(1, column, "Right team")
    for row_number, row in enumerate(read_output_rows(output_path), 2):
        sheet.cell(row_number, column, expected_teams[row["id"]] if row["review"] == "yes" else None)
    workbook.save(output_path)
    labels = {row["id"]: row["Right team"] for row in read_output_rows(output_path)}
    label_flags = "--questions q.yaml --label-column 'team=Right team'"
    initial_metrics = json.loads(invoke_cli(f"eval answers.xlsx {label_flags} --answers answers.xlsx --json").stdout)
    assert initial_metrics["accuracy"] < 0.7

    learn_output = invoke_cli(f"learn tickets.csv --labels answers.xlsx {label_flags} {model_flags}").stdout
    assert "with 1 of 1 questions" in learn_output
    expected_teams = export_tickets(range(1, 12))
    assert run_nightly_job(f"{learned_model_flags} --thresholds 0.9") == {"team": 30, "team,mood": 3}
    actual_teams = {row["id"]: row["team.answer"] for row in read_output_rows(output_path) if not row["error"]}
    assert actual_teams == expected_teams

    Path("q.yaml").write_text(QUESTIONS + "urgent: {type: noul, instructions: Is it urgent}")
    assert run_nightly_job(f"{learned_model_flags} --thresholds 0.9") == {"urgent": 33}
    assert list(read_output_rows(output_path)[0])[:4] == ["id", "team.answer", "mood.answer", "urgent.answer"]

    # Labels of rows that were removed from the input are still used, with only the workbook as input.
    relearn_output = invoke_cli(f"learn answers.xlsx {label_flags} {model_flags}").stdout
    assert re.search(r"team \((\d+) labels\)", relearn_output)[1] == str(sum(map(bool, labels.values())))
    invoke_cli(f"eval answers.xlsx {label_flags} --answers answers.xlsx --error-rate 0.2 --save-thresholds t.json")
    with run_server(model_dir, "--threads", 1, "--calibration", "learned.json") as server:
        assert "33 kept, 0 replaced" in invoke_cli(f"{NIGHTLY_COMMAND} --url {server.url} --thresholds t.json").stderr
        assert server.get_metric("jev_questions_total") == 0
    rows = read_output_rows(output_path)
    assert labels.items() <= {row["id"]: row["Right team"] for row in rows}.items()
    assert {row["unsure"] for row in rows if row["id"] in labels and not row["error"]} == {"mood, urgent"}
    assert not list(Path().glob("*backup*"))
