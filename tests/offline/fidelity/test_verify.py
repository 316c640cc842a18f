import json
import re
import shutil

import gguf
import pytest

from jev_gguf.errors import ModelError
from jev_gguf.offline.fidelity.drift import AnswerPair, DriftSummary, summarize_drift
from jev_gguf.offline.fidelity.record import ReferenceRecord
from jev_gguf.offline.fidelity.verify import verify_model
from tests.helpers import run_cli


@pytest.fixture
def short_record(records_directory, tmp_path):
    record = ReferenceRecord.load(records_directory / "tiny.json")
    record.cases = [case for case in record.cases if case.name in ("double-charge", "small-icon", "tiny-frames")]
    path = tmp_path / "record.json"
    path.write_text(record.dumps())
    return path


def parse_drift_table(output):
    """Map each modality to (question count, maximum drift)."""
    rows = re.findall(r"(?m)^(\w+) +(\d+) +([\d.]+) ", output)
    return {modality: (int(question_count), float(max_drift)) for modality, question_count, max_drift in rows}


@pytest.mark.slow
def test_verify_fails_only_if_drift_exceeds_max_drift(convert_model, short_record):
    arguments = ["verify", str(convert_model("tiny", "q8_0")), "--against", str(short_record)]
    result = run_cli(*arguments)
    rows = parse_drift_table(result.stdout)
    assert result.returncode == 0
    assert {modality: row[0] for modality, row in rows.items()} == {"text": 3, "image": 1, "video": 2, "all": 6}

    result = run_cli(*arguments, "--max-drift", str(rows["all"][1] / 2))
    assert result.returncode == 1
    assert "is above --max-drift" in result.stderr
    assert "collapsed" not in result.stderr


@pytest.mark.slow
def test_verify_fails_and_reports_drift_for_collapsed_model(convert_model, short_record, tmp_path):
    original_model = convert_model("tiny", "q8_0")
    model = shutil.copytree(original_model.parent, tmp_path / "collapsed") / original_model.name
    [norm] = [tensor for tensor in gguf.GGUFReader(model, "r+").tensors if tensor.name == "output_norm.weight"]
    norm.data[:] *= 0.01
    result = run_cli("verify", str(model), "--against", str(short_record))
    assert result.returncode == 1
    assert parse_drift_table(result.stdout)["all"][1] > 0.3
    assert "collapsed to near uniform" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_f32_gguf_reference_gives_same_drift_as_record(convert_model, records_directory):
    model = str(convert_model("tiny-llama", "q4_k_m"))
    by_record = summarize_drift(verify_model(model, records_directory / "tiny-llama.json", {})[1])["all"]
    by_gguf = summarize_drift(verify_model(model, convert_model("tiny-llama", "f32"), {})[1])["all"]
    assert by_record.max_drift > 0.02
    assert by_gguf.max_drift == pytest.approx(by_record.max_drift, abs=2e-3)


def test_verify_ignores_calibration_and_debias(convert_model, short_record, tmp_path):
    (tmp_path / "high-temperature.json").write_text('{"temperatures": {"noul": 9, "choice": 9, "score": 9}}')
    flags = {"calibration": tmp_path / "high-temperature.json", "debias": "full"}
    _, pairs = verify_model(str(convert_model("tiny", "f32")), short_record, flags)
    assert summarize_drift(pairs)["all"].max_drift < 2e-3


def test_verify_skips_media_cases_only_with_mmproj_none(convert_model, short_record, tmp_path):
    (tmp_path / "no-projector").mkdir()
    model = shutil.copy(convert_model("tiny", "f32"), tmp_path / "no-projector")
    with pytest.raises(ModelError, match="has no projector"):
        verify_model(model, short_record, {})
    assert {pair.modality for pair in verify_model(model, short_record, {"mmproj": "none"})[1]} == {"text"}


def test_verify_rejects_model_as_its_reference(convert_model):
    model = convert_model("tiny", "f32")
    with pytest.raises(ModelError, match="model and reference are both"):
        verify_model(str(model), model.parent, {})


def test_drift_summaries_are_grouped_by_modality():
    pairs = [
        AnswerPair("a", "text", [0.55, 0.45], [0.45, 0.55]),
        AnswerPair("b", "text", [0.7, 0.2, 0.1], [0.4, 0.35, 0.25]),
        AnswerPair("c", "video", [1.0, 0.0], [1.0, 0.0]),
    ]
    summaries = summarize_drift(pairs)
    assert list(summaries) == ["text", "video", "all"]
    assert summaries["text"] == DriftSummary(2, pytest.approx(0.3), pytest.approx(0.2), 1, "b")
    assert summaries["all"].mean_drift == pytest.approx(0.4 / 3)


@pytest.mark.parametrize(
    ("corrupt_record", "message"),
    [
        (lambda record: record.update(version=2), "has version 2.*upgrade"),
        (lambda record: record.pop("version"), "not a record"),
        (lambda record: record["cases"].append(record["cases"][0]), "two cases with the same name"),
        (lambda record: record.update(cases=[]), "damaged at cases"),
        (lambda record: record["cases"][0]["probabilities"].pop("team"), "one probability for each option"),
        (lambda record: record["cases"][0]["probabilities"].update(refund=[0.9, 0.9]), "do not sum to 1"),
        (lambda record: record["cases"][0]["probabilities"].update(refund=[float("nan"), 1]), "refund.0"),
        (lambda record: record["cases"][1]["request"].update(media=[7]), "damaged at cases.1"),
    ],
)
def test_record_load_rejects_corrupt_file(short_record, corrupt_record, message):
    content = json.loads(short_record.read_text())
    corrupt_record(content)
    short_record.write_text(json.dumps(content))
    with pytest.raises(ModelError, match=message):
        ReferenceRecord.load(short_record)
