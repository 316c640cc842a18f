"""Held-out accuracy gain and run time of `jev-gguf learn`: `python -m bench.quality.learning --help`."""

import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import click

from bench.quality import synthetic_scans
from bench.quality.accuracy import INSTRUCTIONS
from jev_gguf import Decider
from jev_gguf.offline.backends.base import BackendConfig
from jev_gguf.offline.backends.local import open_local_backend
from jev_gguf.offline.evaluation.collect import collect_results
from jev_gguf.offline.evaluation.labeled_input import open_labeled_input
from jev_gguf.offline.evaluation.metrics import Example, compute_metrics
from jev_gguf.offline.fitting.model_selection import fit_questions
from jev_gguf.offline.inputs.rows import InputOptions
from jev_gguf.schema.calibration import compute_question_key

TABLE_HEADER = "| | Accuracy | Calibration error | Log loss |\n| --- | --: | --: | --: |"
SAMPLE_COUNT = 5  # random training samples that are averaged in each row of the learning curve


@click.group(help=__doc__)
def main() -> None:
    pass


def collect_examples(model: str, path: Path, input_options: InputOptions, **settings: Any) -> list[Example]:
    backend_config = BackendConfig(lambda: open_local_backend(model, hidden_states=True, **settings), 8)
    labeled_input = open_labeled_input(path, input_options)
    return collect_results(labeled_input, backend_config, order_flips=False, fixed_option_order=True).examples


def fit_and_predict(train: Sequence[Example], test: Sequence[Example]) -> list[Example]:
    """Fit a linear probe per question on `train`, and return `test` with the probes' probabilities."""
    probes = {
        compute_question_key(fit_result.probe.question): fit_result.probe
        for fit_result in fit_questions(train)
        if fit_result.probe
    }

    def apply_probe(example: Example) -> Example:
        if (probe := probes.get(compute_question_key(example.question))) is None:
            return example
        if probe.feature_type == "hidden" and example.hidden_state is not None:
            features = example.hidden_state
        else:
            features = example.logits
        return replace(example, probabilities=probe.compute_probabilities(features))

    return [*map(apply_probe, test)]


def format_row(name: str, *samples: Sequence[Example]) -> str:
    summaries = [compute_metrics(examples) for examples in samples]
    accuracy = mean(summary.accuracy for summary in summaries)
    calibration_error = mean(summary.calibration_error for summary in summaries)
    log_loss = mean(summary.log_loss for summary in summaries)
    return f"| {name} | {accuracy:.1%} | {calibration_error:.1%} | {log_loss:.3f} |"


def report_learning_gain(train: Sequence[Example], test: Sequence[Example]) -> None:
    counts = Counter((example.question.id, example.label_index) for example in train)
    majority_accuracy = mean(
        example.label_index == max(range(len(example.logits)), key=lambda option: counts[example.question.id, option])
        for example in test
    )
    fit_results = fit_questions(train)
    learned_count = sum(bool(fit_result.probe) for fit_result in fit_results)
    click.echo(
        f"{len(train)} labels, {len(test)} test answers; {learned_count} of {len(fit_results)} questions learned"
    )
    click.echo(f"{TABLE_HEADER}\n| Majority baseline | {majority_accuracy:.1%} | | |")
    click.echo(f"{format_row('Before', test)}\n{format_row('After', fit_and_predict(train, test))}")


def load_intent_task(csv_path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return a `questions` object with one choice question over the file's labels, and the text of each row."""
    with csv_path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    question = {"type": "choice", "instructions": INSTRUCTIONS, "criteria": sorted({row["label"] for row in rows})}
    return {"intent": question}, [row["text"] for row in rows]


def sample_per_option(examples: Sequence[Example], examples_per_option: int, seed: int) -> list[Example]:
    shuffled = random.Random(seed).sample(examples, len(examples))
    sample = []
    for option_index in range(len(examples[0].logits)):
        sample += [example for example in shuffled if example.label_index == option_index][:examples_per_option]
    return sample


def shuffle_labels(examples: Sequence[Example], seed: int) -> list[Example]:
    label_indices = random.Random(seed).sample([example.label_index for example in examples], len(examples))
    return [replace(example, label_index=index) for example, index in zip(examples, label_indices, strict=True)]


@main.command("curve")
@click.argument("model")
@click.argument("train", type=Path)
@click.argument("test", type=Path)
def report_learning_curve(model: str, train: Path, test: Path) -> None:
    """Accuracy against the number of training examples. TRAIN and TEST are CSV files of text and label."""
    input_options = InputOptions(questions=load_intent_task(train)[0])
    train_examples, test_examples = (collect_examples(model, path, input_options) for path in (train, test))
    click.echo(f"{TABLE_HEADER}\n{format_row('0', test_examples)}")
    for examples_per_option in (1, 2, 3, 5, 7, 10):
        samples = [sample_per_option(train_examples, examples_per_option, seed) for seed in range(SAMPLE_COUNT)]
        click.echo(format_row(str(len(samples[0])), *(fit_and_predict(sample, test_examples) for sample in samples)))
    mislabeled_samples = [shuffle_labels(train_examples, seed) for seed in range(SAMPLE_COUNT)]
    predictions = [fit_and_predict(sample, test_examples) for sample in mislabeled_samples]
    click.echo(format_row(f"{len(train_examples)}, shuffled", *predictions))


@main.command("requests")
@click.argument("model")
@click.argument("requests", type=Path)
def evaluate_requests(model: str, requests: Path) -> None:
    """Train on the first 70% of a file of labeled requests, and test on the rest."""
    examples = collect_examples(model, requests, InputOptions())
    groups = list(dict.fromkeys(example.group for example in examples))
    train_groups = set(groups[: round(0.7 * len(groups))])
    report_learning_gain(
        [example for example in examples if example.group in train_groups],
        [example for example in examples if example.group not in train_groups],
    )


@main.command("pages")
@click.argument("model")
def evaluate_scans(model: str) -> None:
    """Train on 40 synthetic scans, and test on 60 others."""
    rng = random.Random(0)
    questions = {
        "kind": {"type": "choice", "instructions": "What is this page?", "criteria": synthetic_scans.PAGE_TYPES}
    }
    with tempfile.TemporaryDirectory() as directory:
        rows_path = Path(directory, "rows.jsonl")
        with rows_path.open("w") as file:
            for index, page_type in enumerate(synthetic_scans.PAGE_TYPES * 25):
                synthetic_scans.generate_page(page_type, rng).save(Path(directory, f"{index}.jpg"))
                row = {"images": [f"{index}.jpg"], "questions": questions, "labels": {"kind": page_type}}
                print(json.dumps(row), file=file)
        examples = collect_examples(model, rows_path, InputOptions(media_allowed=True), media_root=directory)
    report_learning_gain(examples[:40], examples[40:])


@main.command("times")
@click.argument("model")
@click.argument("train", type=Path)
def report_timings(model: str, train: Path) -> None:
    """Time the `learn` and `batch` commands, then requests with and without a learned probe. Runs are interleaved."""
    questions, texts = load_intent_task(train)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "questions.json").write_text(json.dumps(questions))

        def time_command(subcommand: str, output_name: str) -> float:
            command = [sys.executable, "-m", "jev_gguf", subcommand, str(train.resolve()), "--model", model]
            command += ["--questions", "questions.json", "--out", output_name]
            start_time = time.perf_counter()
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
            return time.perf_counter() - start_time

        runs = [(time_command("batch", f"{run}.jsonl"), time_command("learn", "learned.json")) for run in range(3)]
        batch_s, learn_s = map(median, zip(*runs, strict=True))
        click.echo(f"{len(texts)} rows: batch {batch_s:.2f} s, learn {learn_s:.2f} s, {learn_s / batch_s:.2f}x")

        def time_request_ms(decider: Decider, text: str) -> float:
            start_time = time.perf_counter()
            decider.decide(text, questions)
            return 1000 * (time.perf_counter() - start_time)

        with (
            Decider(model) as base_decider,
            Decider(model, calibration=Path(directory, "learned.json")) as learned_decider,
        ):
            pairs = [(time_request_ms(base_decider, text), time_request_ms(learned_decider, text)) for text in texts]
    base_ms, learned_ms = map(median, zip(*pairs, strict=True))
    click.echo(f"One answer: base {base_ms:.1f} ms, learned {learned_ms:.1f} ms, {learned_ms / base_ms:.3f}x")


if __name__ == "__main__":
    main()
