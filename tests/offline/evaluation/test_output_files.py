import json

import numpy as np

from jev_gguf.offline.evaluation import report
from jev_gguf.offline.evaluation.collect import EvalResults
from jev_gguf.offline.evaluation.metrics import Example
from jev_gguf.offline.evaluation.output_files import save_json_with_backup
from jev_gguf.schema.request import parse_questions


def test_save_backs_up_file_with_other_questions(tmp_path):
    path = tmp_path / "thresholds.json"
    for questions in ("a", "ab", "b"):
        save_json_with_backup(path, json.dumps({"questions": dict.fromkeys(questions)}), "questions")
    questions_by_file = {file.name: [*json.loads(file.read_text())["questions"]] for file in tmp_path.iterdir()}
    assert questions_by_file == {"thresholds.json": ["b"], "thresholds.json.backup": ["a", "b"]}


def test_report_log_loss_baseline_depends_on_option_count():
    (question,) = parse_questions({"q": {"type": "choice", "criteria": list("abcdefghij")}})
    example = Example(1, "", "", question, 0, np.full(10, 0.1), np.zeros(10))
    assert "a uniform guess gets 2.303" in report.render_html(EvalResults("tiny", 1, examples=[example]), "rows", 0.05)
