"""Sample the accuracy benchmarks' data files from a clone of PolyAI's task-specific-datasets (CC BY 4.0)."""

import csv
import json
import random
from pathlib import Path
from typing import Any

import click

type Rows = list[dict[str, Any]]


def sample_banking77(clone: Path, rng: random.Random) -> Rows:
    """Sample five test messages for each intent."""
    by_intent: dict[str, list[str]] = {}
    with (clone / "banking_data/test.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            by_intent.setdefault(row["category"], []).append(row["text"])
    return [{"text": text, "label": intent} for intent, texts in by_intent.items() for text in rng.sample(texts, 5)]


def sample_banking10(clone: Path, rng: random.Random, intent_count: int = 10) -> dict[str, Rows]:
    """Sample `intent_count` intents, with 10 training and 15 test messages each."""
    rows_by_split = {}
    for split in ("train", "test"):
        with (clone / f"banking_data/{split}.csv").open(encoding="utf-8", newline="") as file:
            rows_by_split[split] = list(csv.DictReader(file))
    sampled_intents = rng.sample(sorted({row["category"] for row in rows_by_split["test"]}), intent_count)
    return {
        split: [
            {"text": row["text"], "label": intent.replace("_", " ")}
            for intent in sampled_intents
            for row in rng.sample([row for row in rows_by_split[split] if row["category"] == intent], count)
        ]
        for split, count in (("train", 10), ("test", 15))
    }


def sample_nlupp_hotels(clone: Path, rng: random.Random, count: int = 250) -> Rows:
    """Sample `count` messages. Each has a yes/no question per labeled intent, padded to eight with absent intents."""
    data_directory = clone / "nlupp/data"
    intents = json.loads((data_directory / "ontology.json").read_bytes())["intents"]
    candidate_intents = [name for name, intent in intents.items() if {"general", "hotels"} & set(intent["domain"])]
    messages = [
        message
        for fold_path in sorted(data_directory.glob("hotels/fold*.json"))
        for message in json.loads(fold_path.read_bytes())
    ]
    rows = []
    for message in rng.sample(messages, count):
        present_intents = message.get("intents", [])
        absent_intents = [name for name in candidate_intents if name not in present_intents]
        names = present_intents + rng.sample(absent_intents, max(0, 8 - len(present_intents)))
        rng.shuffle(names)
        questions = {name: {"type": "noul", "instructions": intents[name]["description"]} for name in names}
        labels = {name: name in present_intents for name in names}
        rows.append({"state": message["text"], "questions": questions, "labels": labels})
    return rows


@click.command(help=__doc__)
@click.argument("clone", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(clone: Path) -> None:
    for dataset_name, sample_rows in (("banking77", sample_banking77), ("nlupp_hotels", sample_nlupp_hotels)):
        lines = (json.dumps(row) + "\n" for row in sample_rows(clone, random.Random(0)))
        (clone / f"{dataset_name}.jsonl").write_text("".join(lines), encoding="utf-8")
    for name, rows in sample_banking10(clone, random.Random(0)).items():
        with (clone / f"banking10_{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *(row.values() for row in rows)])


if __name__ == "__main__":
    main()
