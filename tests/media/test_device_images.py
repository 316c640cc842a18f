"""Image files from phones, scanners and fax machines."""

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from jev_gguf import RequestError
from jev_gguf.media.image.loader import LazyImage
from tests.helpers import EDGE_CASE_DIRECTORY, NOUL, encode_image, make_data_url, make_test_image

DISC = np.asarray(Image.open(EDGE_CASE_DIRECTORY / "disc.png"), int)
TEST_IMAGE = make_test_image(5, (200, 120))
TRAILER = b"\0\0\1\n\x0e\0\0\0Image_UTC_Data1700000000000\xff\xaa" + bytes(200) + b"SEFT"


def decode_pixels(content):
    image = LazyImage(content, "image")
    return image.decode_resized([image.size], Image.Resampling.BICUBIC).astype(int)


@pytest.mark.parametrize("name", ["disc.heic", "disc-panorama.jpg", "disc-prophoto.png"])
def test_phone_image_matches_reference_png(name):
    difference = np.abs(decode_pixels((EDGE_CASE_DIRECTORY / name).read_bytes()) - DISC)
    assert difference[DISC[..., 1] < 100].mean() < 6  # the disc itself
    assert difference.mean() < 2


def test_heic_orientation_is_applied_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode_image(TEST_IMAGE.transpose(Image.Transpose.ROTATE_90), "HEIF", exif=exif.tobytes())
    assert np.abs(decode_pixels(data) - np.asarray(TEST_IMAGE)).mean() < 5


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"subsampling": 0}])
@pytest.mark.parametrize("trailer", [b"", TRAILER], ids=["no_trailer", "trailer"])
def test_jpeg_without_end_marker_decodes_only_if_scan_is_complete(options, trailer):
    complete = encode_image(TEST_IMAGE, "JPEG", quality=95, **options)
    assert (decode_pixels(complete[:-2] + trailer) == decode_pixels(complete)).all()
    restart_offsets = [
        offset for offset in range(700, len(complete) - 300) if complete[offset : offset + 2] == b"\xff\xd2"
    ]
    for length in [*range(700, len(complete) - 300, 397), *restart_offsets]:
        with pytest.raises(RequestError, match="incomplete"):
            decode_pixels(complete[:length] + trailer)


def test_progressive_jpeg_without_last_scan_is_rejected():
    complete = encode_image(TEST_IMAGE, "JPEG", progressive=True)
    with pytest.raises(RequestError, match="incomplete"):
        decode_pixels(complete[: complete.rindex(b"\xff\xda")])


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_icc_profile_is_applied_in_every_format(format):
    wide_gamut_image = Image.open(EDGE_CASE_DIRECTORY / "disc-prophoto.png")
    data = encode_image(wide_gamut_image, format, icc_profile=wide_gamut_image.info["icc_profile"], quality=95)
    difference = np.abs(decode_pixels(data) - DISC)
    assert difference[DISC[..., 1] < 100].mean() < 8


@pytest.mark.parametrize("profile", [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"broken"])
def test_srgb_or_invalid_profile_leaves_pixels_unchanged(profile):
    assert (decode_pixels(encode_image(TEST_IMAGE, icc_profile=profile)) == np.asarray(TEST_IMAGE)).all()


# ITU-R BT.2408 specifies the signal levels of 18% gray and of reference white.
@pytest.mark.parametrize(("transfer", "signals"), [(16, (0.38, 0.58)), (18, (0.38, 0.75))], ids=["PQ", "HLG"])
def test_hdr_image_maps_reference_gray_and_white(transfer, signals):
    tags = PngImagePlugin.PngInfo()
    tags.add(b"cICP", bytes([9, transfer, 0, 1]))
    images = [Image.new("RGB", (8, 8), (round(255 * signal),) * 3) for signal in signals]
    gray, white = (decode_pixels(encode_image(image, pnginfo=tags)) for image in images)
    assert gray.mean() == pytest.approx(100, abs=4)  # 26 of 203 nits in sRGB
    assert 235 < white.mean() < 255


def test_non_square_pixels_are_rescaled():
    assert decode_pixels((EDGE_CASE_DIRECTORY / "fax-204x98.tif").read_bytes()).shape == (560, 432, 3)
    for format in ("TIFF", "PNG", "JPEG", "BMP"):
        assert LazyImage(encode_image(TEST_IMAGE, format, dpi=(100, 200)), "image").size == (400, 120)
        assert LazyImage(encode_image(TEST_IMAGE, format, dpi=(72, 1)), "image").size == TEST_IMAGE.size


def test_unitless_pixel_aspect_ratio_is_ignored():
    data = encode_image(TEST_IMAGE, "JPEG")
    assert data[13:18] == bytes([0, 0, 1, 0, 1])
    assert LazyImage(data[:13] + bytes([0, 0, 64, 0, 45]) + data[18:], "image").size == TEST_IMAGE.size


@pytest.mark.filterwarnings("ignore")
def test_truncated_tiff_warning_reports_last_page(decider):
    one_page = encode_image(TEST_IMAGE, "TIFF")
    two_pages = encode_image(TEST_IMAGE, "TIFF", save_all=True, append_images=[TEST_IMAGE])
    result = decider.decide("", NOUL, images=[two_pages[: len(one_page)]])
    assert result["answers"] == decider.decide("", NOUL, images=[one_page])["answers"]
    assert "truncated after page 1" in result["x_warnings"][0]


@pytest.mark.parametrize("format", ["TIFF", "JPEG"])
def test_rotated_fax_is_scaled_along_correct_axis(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert LazyImage(encode_image(TEST_IMAGE, format, dpi=(200, 100), exif=exif), "image").size == (240, 200)


def test_tiff_decodes_every_page(server):
    pages = [make_test_image(1), make_test_image(2, (64, 96)), make_test_image(3)]
    tiff = encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    result = server.post_decision({"images": [make_data_url(tiff)], "questions": NOUL})
    expected = server.post_decision({"images": list(map(make_data_url, pages)), "questions": NOUL})
    assert result["answers"] == expected["answers"]
    assert result["x_media"] == [{"param": "images.0", "pages": 3}]


def test_animation_sent_as_image_reports_frame_time(decider):
    gif = encode_image(make_test_image(1), "GIF", save_all=True, append_images=[make_test_image(2)])
    assert decider.decide("", NOUL, images=[gif])["x_media"] == [{"param": "images.0", "times": [0]}]
    assert "x_media" not in decider.decide("", NOUL, images=[encode_image(make_test_image(1), "GIF")])
