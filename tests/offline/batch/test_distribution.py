"""The answer distribution that a batch logs when it finishes."""

import json
import logging
from concurrent.futures import Future

import pytest

from jev_gguf.offline.backends.base import RowAnswer, RowAnswers
from jev_gguf.offline.batch import distribution
from jev_gguf.schema.request import parse_questions


@pytest.fixture
def script_answers(backend, caplog):
    """Script answers by row index: `team` is billing in the first `billing_count` rows, and the others alternate."""
    caplog.set_level(logging.INFO, "jev_gguf")

    def install_script(billing_count):
        def submit_request(body, **_):
            row_index = int(body["state"])
            billing_probability, parity = float(row_index < billing_count), float(row_index % 2)
            answers = {
                "team": {
                    "choice": "billing" if billing_probability else "shipping",
                    "confidence": 1.0,
                    "probabilities": {"billing": billing_probability, "shipping": 1 - billing_probability},
                },
                "urgent": {"noul": parity},
                "mood": {"score": parity, "confidence": 1.0, "probabilities": {"0": 1 - parity, "1": parity}},
            }
            questions = parse_questions(body["questions"])
            by_id = {question.id: RowAnswer(question, answers[question.id]) for question in questions}
            future = Future()
            future.set_result(RowAnswers(by_id))
            return future

        backend.submit = submit_request

    return install_script


def write_number_rows(path, row_count):
    path.write_text("text\n" + "".join(f"{number}\n" for number in range(row_count)))
    return path


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_distribution_includes_resumed_rows(batch, script_answers, tmp_path, caplog, name):
    script_answers(30)
    source, output_path = write_number_rows(tmp_path / "rows.csv", 40), tmp_path / name
    batch(source, output_path)
    output_path.write_bytes(b"".join(output_path.read_bytes().splitlines(keepends=True)[:35]))
    caplog.clear()
    batch(source, output_path)
    assert caplog.messages[-3:] == [
        "Answers to 'team': billing 75%, shipping 25%",
        "Answers to 'urgent': no 50%, yes 50%",
        "Answers to 'mood': level 0 50%, level 1 50%",
    ]


@pytest.mark.parametrize(("billing_count", "row_count", "warning_count"), [(39, 40, 1), (36, 40, 0), (5, 5, 0)])
def test_distribution_warns_about_dominant_option(
    batch, script_answers, tmp_path, caplog, billing_count, row_count, warning_count
):
    script_answers(billing_count)
    batch(write_number_rows(tmp_path / "rows.csv", row_count), tmp_path / "out.csv")
    warnings = [record.message.partition(".")[0] for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == ["39 of the 40 answers to 'team' are 'billing'"] * warning_count


def test_distribution_logs_at_most_max_questions(batch, tmp_path, caplog):
    caplog.set_level(logging.INFO, "jev_gguf")
    requests = [{"state": "", "questions": {f"q{n}": {"type": "noul"}}} for n in range(distribution.MAX_QUESTIONS + 2)]
    (source := tmp_path / "rows.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    batch(source, tmp_path / "out.jsonl", questions=None)
    assert caplog.text.count("Answers to") == distribution.MAX_QUESTIONS
    assert "Only the first" in caplog.messages[-1]
