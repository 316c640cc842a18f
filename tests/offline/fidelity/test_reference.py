"""Compare the checkpoint, converter, llama.cpp and Decider end to end against transformers at float32."""

import pytest

from jev_gguf.offline.fidelity.corpus import build_corpus
from jev_gguf.offline.fidelity.record import ReferenceRecord, detect_modality
from jev_gguf.offline.fidelity.verify import verify_model

ALL_MODALITIES = {"text", "image", "video"}


@pytest.mark.parametrize(
    ("size", "modalities"),
    [
        ("tiny", ALL_MODALITIES),
        ("tiny-moe", ALL_MODALITIES),
        ("tiny-llama", {"text"}),
        pytest.param("tiny-gemma4", ALL_MODALITIES, marks=pytest.mark.slow),
        pytest.param("tiny-gemma4-mixed", ALL_MODALITIES, marks=pytest.mark.slow),
    ],
)
def test_f32_conversion_matches_transformers(convert_model, records_directory, size, modalities):
    _, pairs = verify_model(str(convert_model(size, "f32")), records_directory / f"{size}.json", {})
    assert {pair.modality for pair in pairs} == modalities
    assert {pair.name: pair.drift for pair in pairs if not pair.drift <= 2e-3} == {}


@pytest.mark.parametrize(
    "flags",
    [
        {"cache_bytes": 0},
        {"kernels": "off"},
        {"policy": "batched", "sequences": 3, "batch_size": 32, "head": "labels"},
        {"policy": "batched", "cache_bytes": 0},
    ],
    ids=str,
)
@pytest.mark.slow
def test_gemma_4_matches_transformers_under_all_engine_settings(
    gemma_dir, records_directory, single_scratch_sequence, flags
):
    """Every prompt and image exceeds the sliding window, and an image exceeds the requested `batch_size`."""
    _, pairs = verify_model(str(gemma_dir), records_directory / "tiny-gemma4.json", flags)
    assert {pair.modality for pair in pairs} == ALL_MODALITIES
    assert {pair.name: pair.drift for pair in pairs if not pair.drift <= 2e-3} == {}


def test_gemma_4_text_only_matches_transformers(gemma_dir, records_directory, single_scratch_sequence):
    _, pairs = verify_model(str(gemma_dir), records_directory / "tiny-gemma4.json", {"mmproj": "none"})
    assert max(pair.drift for pair in pairs) <= 2e-3


def test_records_cover_entire_corpus(records_directory):
    def strip_media(request):
        return request["state"], request["questions"], detect_modality(request)

    recorded = {
        case.name: strip_media(case.request) for case in ReferenceRecord.load(records_directory / "tiny.json").cases
    }
    assert recorded == {name: strip_media(request) for name, request in build_corpus().items()}
    assert len(recorded) >= 31
