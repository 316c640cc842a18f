"""Zero-shot accuracy of a model, with its default readout (method of scoring the options) or another one.

    python -m bench.quality.readouts MODEL DIRECTORY [--task NAME]... [--readout letters] [--rows N]

DIRECTORY contains the output of `bench.quality.polyai`. `--readout names` was tuned on banking10_train.csv, on the
even-indexed intents of banking77.jsonl and on the second half of nlupp_hotels.jsonl. Only the four-way task overlaps
with that data.
"""

import argparse
import csv
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.quality import synthetic_scans
from bench.quality.accuracy import INSTRUCTIONS, normalize_label, sample_requests
from jev_gguf import Decider
from jev_gguf.offline.backends.base import RowAnswer
from jev_gguf.offline.evaluation.metrics import Example, compute_metrics
from jev_gguf.schema.request import parse_questions


class LabeledRequest(NamedTuple):
    body: dict[str, Any]
    labels: dict[str, str]  # question id -> name of the correct option


def make_choice_request(options: list[str], instructions: str, label: str, **request_fields: Any) -> LabeledRequest:
    question = {"type": "choice", "instructions": instructions, "criteria": options}
    return LabeledRequest({"state": "", **request_fields, "questions": {"q": question}}, {"q": label})


def iter_ten_intents(directory: Path) -> Iterator[LabeledRequest]:
    with (directory / "banking10_test.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    options = sorted({row["label"] for row in rows})
    random.Random(0).shuffle(rows)
    return (make_choice_request(options, INSTRUCTIONS, row["label"], state=row["text"]) for row in rows)


def iter_other_intents(directory: Path) -> Iterator[LabeledRequest]:
    """Yield five messages per intent for two ten-option questions, over odd-indexed intents of banking77.jsonl."""
    rows = [json.loads(line) for line in (directory / "banking77.jsonl").read_text("utf-8").splitlines()]
    intents = random.Random(0).sample(sorted({row["label"] for row in rows})[1::2], 20)
    random.Random(0).shuffle(rows)
    for row in rows:
        if row["label"] in intents:
            group = intents[:10] if row["label"] in intents[:10] else intents[10:]
            options = sorted(map(normalize_label, group))
            yield make_choice_request(options, INSTRUCTIONS, normalize_label(row["label"]), state=row["text"])


def iter_four_way_choices(directory: Path) -> Iterator[LabeledRequest]:
    return (LabeledRequest(row, row.pop("labels")) for row in sample_requests(directory / "banking77.jsonl", 150, 0))


def iter_nouls(directory: Path) -> Iterator[LabeledRequest]:
    for row in map(json.loads, (directory / "nlupp_hotels.jsonl").read_text("utf-8").splitlines()[:125]):
        labels = {question_id: "yes" if label else "no" for question_id, label in row.pop("labels").items()}
        yield LabeledRequest(row, labels)


def iter_scanned_pages(_: Path) -> Iterator[LabeledRequest]:
    rng = random.Random(0)
    for page_type in synthetic_scans.PAGE_TYPES * 10:
        page = synthetic_scans.generate_page(page_type, rng)
        yield make_choice_request(list(synthetic_scans.PAGE_TYPES), "What is this page?", page_type, images=[page])


TASKS: dict[str, Callable[[Path], Iterator[LabeledRequest]]] = {
    "ten": iter_ten_intents,
    "other-ten": iter_other_intents,
    "four-way": iter_four_way_choices,
    "nouls": iter_nouls,
    "scans": iter_scanned_pages,
}


def compute_roc_auc(examples: list[Example]) -> float:
    """Return the probability that an example labeled yes gets a higher yes probability than one labeled no."""
    yes_probabilities = np.array([example.probabilities[0] for example in examples])
    is_positive = np.array([example.label_index == 0 for example in examples])
    return float((np.sign(yes_probabilities[is_positive, None] - yes_probabilities[~is_positive]).mean() + 1) / 2)


def evaluate_task(decider: Decider, task: str, rows: list[LabeledRequest], readout: str | None) -> str:
    """Answer `rows`, and return the metrics as a Markdown table row."""
    examples, token_count = [], 0
    for row_index, (body, labels) in enumerate(rows):
        response = decider.submit(body, readout=readout).result()
        token_count += response["usage"]["input_tokens"]
        for question in parse_questions(body["questions"]):
            probabilities = RowAnswer(question, dict(response["answers"][question.id])).probabilities
            label_index = question.names.index(labels[question.id])
            examples.append(
                Example(row_index, str(row_index), "", question, label_index, probabilities, probabilities, None)
            )
    summary = compute_metrics(examples)
    mean_top_probability = np.mean([example.probabilities.max() for example in examples])
    roc_auc = f"{compute_roc_auc(examples):.2f}" if task == "nouls" else ""
    return (
        f"| {task} | {readout or decider.readout} | {len(examples)} | {summary.accuracy:.1%} "
        f"| {mean_top_probability:.1%} | {summary.calibration_error:.1%} | {roc_auc} | {token_count / len(rows):.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--task", action="append", choices=TASKS, help="repeatable (default: all but scans)")
    parser.add_argument("--readout", action="append", help="repeatable (default: the model's default readout)")
    parser.add_argument("--rows", type=int, help="maximum number of rows per task")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    print(
        "| Task | Readout | Answers | Accuracy | Top probability | Calibration error | ROC AUC | Tokens per request |"
    )
    print("| --- | --- | --: | --: | --: | --: | --: | --: |")
    with Decider(args.model, threads=args.threads) as decider:
        for task in args.task or [task for task in TASKS if task != "scans"]:
            rows = list(TASKS[task](args.directory))[: args.rows]
            for readout in args.readout or [None]:
                print(evaluate_task(decider, task, rows, readout), flush=True)


if __name__ == "__main__":
    main()
