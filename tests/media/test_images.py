import contextlib
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jev_gguf import Decider, RequestError
from jev_gguf.media import sizes
from jev_gguf.media.image.loader import LazyImage
from tests.helpers import NOUL, encode_image, make_test_image

TEST_IMAGE = make_test_image(5, (96, 64))
# EXIF orientation -> the Image.Transpose value that yields its stored pixels.
TRANSPOSE_BY_ORIENTATION = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}


def decode_pixels(data):
    image = LazyImage(data, "image")
    return image.decode_resized([image.size], Image.Resampling.BICUBIC).astype(int)


def assert_pixels_close(data, expected, tolerance=0):
    assert np.abs(decode_pixels(data) - np.asarray(expected.convert("RGB"))).mean() <= tolerance


@pytest.mark.parametrize("orientation", TRANSPOSE_BY_ORIENTATION)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_image_applies_exif_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored_image = TEST_IMAGE.transpose(TRANSPOSE_BY_ORIENTATION[orientation])
    assert_pixels_close(encode_image(stored_image, format, exif=exif), TEST_IMAGE, tolerance=5)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("P", "PNG"), ("P", "GIF"), ("L", "PNG"), ("1", "PNG"), ("CMYK", "TIFF"), ("CMYK", "JPEG"), ("RGB", "BMP")],
)
def test_image_decodes_every_color_mode(mode, format):
    image = TEST_IMAGE.convert(mode)
    assert_pixels_close(encode_image(image, format), image, tolerance=5 if format == "JPEG" else 0)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_image_scales_16_bit_values_without_clipping(format):
    gray = TEST_IMAGE.convert("L")
    assert_pixels_close(encode_image(Image.fromarray(np.asarray(gray).astype(np.uint16) * 257), format), gray)


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")])
def test_image_composites_transparency_on_white(mode, format):
    foreground, expected = Image.new("RGBA", (32, 32), (0, 0, 0, 0)), Image.new("RGB", (32, 32), "white")
    for image in (foreground, expected):
        image.paste("black", (8, 8, 24, 24))
    assert_pixels_close(encode_image(foreground.convert(mode), format, lossless=True), expected)


def encode_png_with_declared_size(width, height):
    data = encode_image(Image.new("1", (8, 8)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_image(TEST_IMAGE)[:900], "incomplete"),
        (encode_image(TEST_IMAGE, "JPEG")[:900], "incomplete"),
        (b"", "known format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "known format"),
        (encode_image(Image.new("L", (1, 4000))), "crop it"),
        (encode_png_with_declared_size(100_000, 100_000), "pixels"),
    ],
    ids=range(6),
)
def test_invalid_or_oversized_image_error_names_parameter(decider, data, message):
    with pytest.raises(RequestError, match=f"^images.1: .*{message}"):
        decider.decide("", NOUL, images=[TEST_IMAGE, data])


def test_image_with_decompression_bomb_warning_is_rejected(decider):
    with pytest.warns(Image.DecompressionBombWarning), pytest.raises(RequestError, match=r"^images.1: .*pixels"):
        decider.decide("", NOUL, images=[TEST_IMAGE, encode_png_with_declared_size(12_000, 12_000)])


def test_large_image_is_downscaled_to_token_limit_and_reported(model_dir):
    with Decider(model_dir, threads=1, max_image_tokens=100) as decider:
        result = decider.decide("", NOUL, images=[encode_image(Image.new("L", (8000, 6000)), "JPEG")], debug=True)
    assert result["x_jev"]["scaled_images"] == [{"param": "images.0", "from": [8000, 6000], "to": [352, 256]}]


def test_images_of_equal_size_are_not_merged_as_video(decider):
    images = [make_test_image(seed, (256, 256)) for seed in range(2)]
    token_counts = [decider.decide("", NOUL, images=images[:count])["usage"]["input_tokens"] for count in (1, 2)]
    assert token_counts[1] - token_counts[0] == 64 + 2


def test_image_token_limit_is_enforced_before_encoding(decider):
    initial_encode_count = decider.pipeline.runtime.vision.encode_count
    with pytest.raises(RequestError) as error_info:
        decider.decide("", NOUL, images=[Image.new("L", (1920, 1080))] * 17)
    assert (error_info.value.param, error_info.value.code) == ("images.16", "max_tokens_exceeded")
    assert decider.pipeline.runtime.vision.encode_count == initial_encode_count


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP"]),
    st.dictionaries(st.integers(0, 200), st.integers(0, 255), max_size=4),
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_corrupt_image_decodes_or_raises_request_error(format, byte_overrides):
    data = bytearray(encode_image(TEST_IMAGE, format))
    for offset, value in byte_overrides.items():
        data[offset] = value
    with contextlib.suppress(RequestError):
        assert LazyImage(bytes(data), "image").decode_resized([(32, 32)], Image.Resampling.BICUBIC).shape == (32, 32, 3)


@settings(max_examples=300, derandomize=True, database=None)
@given(st.integers(1, 9000), st.floats(1 / 200, 200), st.integers(2, 512))
def test_input_sizes_are_patch_multiples_within_token_limit(width, ratio, frame_count):
    size = width, max(1, round(width * ratio))
    for input_size in (
        sizes.compute_image_size(size, sizes.PixelLimits(), 2048),
        sizes.compute_frame_size(size, frame_count, sizes.PixelLimits(), 2048),
    ):
        assert input_size[0] % 32 == input_size[1] % 32 == 0
        assert 1 <= input_size[0] * input_size[1] // 1024 <= 2048
