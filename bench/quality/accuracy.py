"""Accuracy, flip rate and calibration error of a model with `--readout letters`: raw, debiased and calibrated.

    python -m bench.quality.accuracy MODEL FILE [--rows N] [--seed S]

FILE contains labeled requests in the format of `jev-gguf eval`, or lines of {"text", "label"}. Each such line becomes
a four-option question: its label and three other labels from the file, in random order. The flip rate ("Order flips")
is the fraction of answers that change when the options are reversed.
"""

import argparse
import json
import logging
import random
import tempfile
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from jev_gguf.offline.backends.base import BackendConfig, RowAnswers
from jev_gguf.offline.backends.local import LocalBackend, open_local_backend
from jev_gguf.offline.evaluation.collect import collect_results
from jev_gguf.offline.evaluation.labeled_input import open_labeled_input
from jev_gguf.offline.evaluation.metrics import Example, compute_metrics
from jev_gguf.offline.fitting.temperatures import cross_validate
from jev_gguf.offline.inputs.rows import Body, InputOptions
from jev_gguf.settings import Debias

INSTRUCTIONS = "What is the customer asking about?"


def sample_requests(path: Path, count: int | None, seed: int) -> list[dict[str, Any]]:
    """Sample `count` requests. For a given `seed`, a smaller sample is a prefix of a larger one."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines() if line.strip()]
    rng = random.Random(seed)
    rng.shuffle(rows)
    if "questions" in rows[0]:
        return rows[:count]
    labels = sorted({normalize_label(row["label"]) for row in rows})
    requests = []
    for row in rows[:count]:
        label = normalize_label(row["label"])
        options = [label, *rng.sample([candidate for candidate in labels if candidate != label], 3)]
        rng.shuffle(options)
        question = {"type": "choice", "instructions": INSTRUCTIONS, "criteria": options}
        requests.append({"state": row["text"], "questions": {"intent": question}, "labels": {"intent": label}})
    return requests


def normalize_label(label: str) -> str:
    return label.replace("_", " ").rstrip("?").lower()


class MemoizingBackend:
    """Memoizes `submit`, because flip measurement and debiasing send the same request for a noul (yes/no) question."""

    def __init__(self, backend: LocalBackend) -> None:
        self.identity, self.count_tokens = backend.identity, backend.count_tokens
        self._backend = backend
        self._futures: dict[str, Future[RowAnswers]] = {}

    def submit(
        self, body: Body, *, debias: Debias | None = None, readout: str | None = None, logits: bool = False
    ) -> Future[RowAnswers]:
        key = json.dumps([body, debias, readout])
        if key not in self._futures:
            self._futures[key] = self._backend.submit(body, debias=debias, readout=readout)
        return self._futures[key]


def format_row(name: str, examples: list[Example], *, show_flip_rate: bool = True) -> str:
    summary = compute_metrics(examples)
    flip_rate = f"{summary.flip_rate:.1%}" if show_flip_rate and summary.flip_rate is not None else ""
    return (
        f"| {name} | {summary.accuracy:.1%} | {flip_rate} | {summary.calibration_error:.1%} "
        f"| {summary.log_loss:.3f} | {summary.brier:.3f} |"
    )


def report_accuracy(backend: MemoizingBackend, path: Path) -> None:
    print("| Setting | Accuracy | Order flips | Calibration error | Log loss | Brier |")
    print("| --- | --: | --: | --: | --: | --: |")
    debias_by_name: dict[str, Debias] = {"Raw": 1, "Debiased": "full"}
    for name, debias in debias_by_name.items():
        backend_config = BackendConfig(lambda: nullcontext(backend), 1, debias)
        examples = collect_results(open_labeled_input(path, InputOptions()), backend_config, order_flips=True).examples
        print(format_row(name, examples))
        print(format_row(f"{name}, temperature", cross_validate(examples, priors=False)), flush=True)
        distinct_questions = {(example.question.id, example.question.names) for example in examples}
        if len(distinct_questions) < len(examples) / 2:
            calibrated_examples = cross_validate(examples, priors=True)
            # Flips are measured without label priors, which can change the top option, so the flip rate applies to
            # `calibrated_examples` only with `debias="full"`.
            print(format_row(f"{name}, temperature and priors", calibrated_examples, show_flip_rate=debias == "full"))
    majority_count = max(
        sum(example.label_index == index for example in examples) for index in range(len(examples[0].logits))
    )
    print(
        f"\n{backend.identity.name}: {len(examples)} answers; "
        f"always picking one option index gets {majority_count / len(examples):.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, help="size of the sample (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jev_gguf").setLevel(logging.INFO)
    with (
        tempfile.TemporaryDirectory() as directory,
        open_local_backend(args.model, mmproj="none", readout="letters", threads=args.threads) as backend,
    ):
        path = Path(directory, "sample.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in sample_requests(args.file, args.rows, args.seed)))
        report_accuracy(MemoizingBackend(backend), path)


if __name__ == "__main__":
    main()
