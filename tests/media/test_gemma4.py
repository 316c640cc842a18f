"""Gemma 4's image preprocessing. tests/fidelity compares the corpus's images with transformers."""

import pytest

from jev_gguf import Decider
from jev_gguf.media import sizes
from tests.helpers import NOUL, get_probabilities, make_test_image


@pytest.mark.parametrize(
    ("size", "max_tokens", "expected_size"),
    [
        # From transformers' get_aspect_ratio_preserving_size.
        ((1, 1), 280, (768, 768)),
        ((1920, 1080), 280, (1056, 576)),
        ((1920, 1080), 70, (528, 288)),
        ((2480, 3508), 1120, (1344, 1872)),
        ((9000, 10), 280, (13440, 48)),
        ((10, 900), 70, (48, 3360)),
    ],
)
def test_image_is_scaled_to_fill_token_limit(size, max_tokens, expected_size):
    assert sizes.scale_to_token_limit(size, max_tokens, 48) == expected_size


def test_frame_time_is_formatted_as_minutes_and_seconds():
    assert [sizes.format_minutes_seconds(seconds) for seconds in (0.9, 61.5, 6000)] == ["00:00", "01:01", "100:00"]


def test_max_image_tokens_downscales_image_and_reports_it(gemma_dir):
    with Decider(gemma_dir, threads=1, max_image_tokens=16) as decider:
        text_token_count = decider.decide("", NOUL)["usage"]["input_tokens"]
        result = decider.submit(
            {"questions": NOUL, "state": "", "images": [make_test_image(1, (100, 100))]}, debug=True
        ).result()
    assert 16 < result["usage"]["input_tokens"] - text_token_count <= 16 + 3  # two markers and a line feed
    assert result["x_jev"]["scaled_images"] == [{"param": "images.0", "from": [100, 100], "to": [192, 192]}]


def test_llama_cpp_conversion_uses_published_token_limits(gemma_dir, write_community_gguf, tmp_path):
    (projector,) = gemma_dir.glob("*mmproj*")
    (model,) = set(gemma_dir.glob("*.gguf")) - {projector}
    write_community_gguf(model, tmp_path / "model.gguf", {})
    write_community_gguf(projector, tmp_path / "mmproj.gguf", {"clip.vision.projector.scale_factor": None})
    media = {"images": [make_test_image(1)], "videos": [{"frames": [make_test_image(2), make_test_image(3)]}]}
    with (
        Decider(gemma_dir, threads=1, readout="letters") as jev_conversion,
        Decider(tmp_path, threads=1, readout="letters") as llama_cpp_conversion,
    ):
        expected = get_probabilities(jev_conversion.decide("", NOUL, **media))
        assert get_probabilities(llama_cpp_conversion.decide("", NOUL, **media)) == expected
