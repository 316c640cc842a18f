import json
import random
from collections import Counter

from bench.quality import readouts, rerank
from bench.quality.accuracy import MemoizingBackend, report_accuracy, sample_requests
from bench.quality.polyai import sample_banking77, sample_nlupp_hotels


def test_accuracy_bench_samples_are_seeded_balanced_and_measured(tmp_path, local_backend, capsys):
    data, sample = tmp_path / "data.jsonl", tmp_path / "sample.jsonl"
    data.write_text("\n".join(json.dumps({"text": f"row {n}", "label": f"Kind_{n % 9}"}) for n in range(400)))
    rows = sample_requests(data, None, seed=0)
    assert rows[:10] == sample_requests(data, 10, seed=0) != sample_requests(data, 10, seed=1)
    options = [row["questions"]["intent"]["criteria"] for row in rows]
    assert {len(set(names)) for names in options} == {4}
    positions = Counter(names.index(row["labels"]["intent"]) for names, row in zip(options, rows, strict=True))
    assert all(70 < positions[position] < 130 for position in range(4))

    sample.write_text("\n".join(map(json.dumps, rows[:10])))
    report_accuracy(MemoizingBackend(local_backend), sample)
    table_rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:6]]
    table = {columns[1].strip(): columns[2:] for columns in table_rows}
    assert list(table) == ["Raw", "Raw, temperature", "Debiased", "Debiased, temperature"]
    assert table["Raw"][0] == table["Raw, temperature"][0]
    assert table["Debiased"][1].strip() == "0.0%"


def test_polyai_loaders_read_dataset_layout(tmp_path):
    for directory in ("banking_data", "nlupp/data/hotels"):
        (tmp_path / directory).mkdir(parents=True)
    lines = [f'"message {n}, please",intent_{n % 2}\n' for n in range(20)]
    (tmp_path / "banking_data/test.csv").write_text("text,category\n" + "".join(lines))
    label_counts = Counter(row["label"] for row in sample_banking77(tmp_path, random.Random(0)))
    assert label_counts == {"intent_0": 5, "intent_1": 5}

    intents = {f"i{n}": {"description": f"is it {n}?", "domain": ["banking" if n > 8 else "hotels"]} for n in range(20)}
    (tmp_path / "nlupp/data/ontology.json").write_text(json.dumps({"intents": intents}))
    (tmp_path / "nlupp/data/hotels/fold0.json").write_text(
        json.dumps([{"text": "a", "intents": ["i3"]}, {"text": "b"}])
    )
    for row in sample_nlupp_hotels(tmp_path, random.Random(0), 2):
        assert len(row["questions"]) == 8
        assert row["questions"].keys() == row["labels"].keys() <= {f"i{n}" for n in range(9)}
        assert [name for name, label in row["labels"].items() if label] == {"a": ["i3"], "b": []}[row["state"]]


def test_readouts_bench_reports_model_answers(tmp_path, decider):
    questions = {name: {"type": "noul", "instructions": f"Is it {name}?"} for name in ("late", "lost", "blue", "open")}
    answers = decider.decide("door", questions)["answers"]
    top_question = max(answers, key=lambda name: answers[name]["noul"])
    row = {"state": "door", "questions": questions, "labels": {name: name == top_question for name in questions}}
    (tmp_path / "nlupp_hotels.jsonl").write_text(json.dumps(row))
    columns = readouts.evaluate_task(decider, "nouls", list(readouts.iter_nouls(tmp_path)), None).split(" | ")
    assert (columns[1], columns[2], columns[6]) == ("letters", "4", "1.00")


def test_rerank_bench_splits_credit_for_ties():
    assert rerank.compute_top1_accuracy([[3, 1, 2], [5, 5, 0]]) == 0.75
