import json

import numpy as np
import pytest

from jev_gguf.offline.batch.review import Reviewer
from jev_gguf.offline.evaluation.batch_results import read_batch_results
from jev_gguf.offline.inputs.rows import InputOptions, Windowing
from tests.helpers import NOUL, generate_text, make_test_image
from tests.media.tiff_fixtures import PAGE_SIZE, THUMBNAIL_SIZE, encode_tiff
from tests.offline.inputs.helpers import build_pdf, read_output_rows

WINDOWS = Windowing(tokens=60)


@pytest.fixture
def input_directory(tmp_path):
    (input_directory := tmp_path / "in").mkdir()
    (input_directory / "a.txt").write_text(". ".join(generate_text(n, 12) for n in range(8)))
    (input_directory / "b.pdf").write_bytes(build_pdf(["Late"], ["Lost"], ["Paid twice"]))
    make_test_image(1).save(input_directory / "c.png")
    return input_directory


def run_combined_and_uncombined(batch, input_directory, rule):
    """Return (combined answers, per-window rows) for each file."""
    batch(input_directory, windows_path := input_directory.with_name("parts.jsonl"), windows=WINDOWS, as_text=True)
    output_path = input_directory.with_name("out.jsonl")
    assert batch(input_directory, output_path, windows=WINDOWS, as_text=True, combine=rule) == (3, 0)
    results = [
        (row["answers"], [part for part in read_output_rows(windows_path) if part["id"].startswith(row["id"])])
        for row in read_output_rows(output_path)
    ]
    assert [min(3, len(windows)) for _, windows in results] == [3, 3, 1]
    return results


def test_combine_any_selects_highest_scoring_window(batch, input_directory, caplog):
    for answers, windows in run_combined_and_uncombined(batch, input_directory, "any"):
        for question, sort_key in (("urgent", "noul"), ("mood", "score"), ("team", "confidence")):
            best_window = max(windows, key=lambda row: row["answers"][question][sort_key])
            assert answers[question] == best_window["answers"][question] | {"window": best_window["id"]}
    assert "selects the most confident window" in caplog.text


def test_combine_mean_averages_probabilities(batch, input_directory):
    for answers, windows in run_combined_and_uncombined(batch, input_directory, "mean"):
        nouls = [row["answers"]["urgent"]["noul"] for row in windows]
        assert answers["urgent"]["noul"] == pytest.approx(np.mean(nouls), abs=1e-6)
        best_index = np.argmax(nouls) if np.mean(nouls) >= 0.5 else np.argmin(nouls)
        assert answers["urgent"]["window"] == windows[best_index]["id"]
        billing_mean = np.mean([row["answers"]["team"]["probabilities"]["billing"] for row in windows])
        assert answers["team"]["choice"] == ("billing" if billing_mean >= 0.5 else "shipping")
        assert answers["team"]["confidence"] == pytest.approx(abs(2 * billing_mean - 1), abs=3e-6)
        scores = [row["answers"]["mood"]["score"] for row in windows]
        assert answers["mood"]["score"] == pytest.approx(np.mean(scores), abs=2e-6)


def test_eval_scores_combined_output_per_file(batch, input_directory, tmp_path):
    batch(input_directory, output_path := tmp_path / "out.csv", questions=NOUL, combine="any")
    (labels_path := tmp_path / "labels.csv").write_text("id,q\na.txt,yes\nb.pdf,no\nc.png,no\n")
    results = read_batch_results(input_directory, InputOptions(questions=NOUL), output_path, labels_path)
    assert (len(results.examples), results.skipped) == (3, [])


def test_combine_separates_duplicate_ids_and_propagates_window_error(tmp_path, batch):
    text = ". ".join(generate_text(n, 12) for n in range(8))
    rows = [{"id": "x", "state": state, "questions": NOUL} for state in (text, "short", text)]
    rows[2]["images"] = ["AAAA"]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output_path = tmp_path / "out.csv"
    assert batch(source, output_path, questions=None, windows=WINDOWS, combine="any", reviewer=Reviewer(0.5)) == (3, 1)
    long_row, short_row, failed_row = read_output_rows(output_path)
    assert list(long_row) == ["id", "q.noul", "q.window", "q.top", "review", "unsure", "error"]
    assert long_row["q.window"].startswith("x#char=")
    assert short_row["q.window"] == "x#char=0,5"
    assert failed_row["error"].startswith("x#char=0,")


def test_update_recomputes_tiff_whose_thumbnail_v1_read_as_page(tmp_path, batch, backend, monkeypatch):
    (path := tmp_path / "scan.tif").write_bytes(encode_tiff(PAGE_SIZE, THUMBNAIL_SIZE))
    with monkeypatch.context() as patch:
        patch.setattr("jev_gguf.media.image.tiff._THUMBNAIL_FLAG", 0)
        batch(path, output_path := tmp_path / "out.csv", combine="mean")
    assert len(backend.requests) == 2
    batch(path, output_path, combine="mean", updating=True)
    assert [row["urgent.window"] for row in read_output_rows(output_path)] == ["scan.tif"]
