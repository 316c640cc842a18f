import io

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from jev_gguf.media.image.loader import LazyImage
from tests.helpers import EDGE_CASE_DIRECTORY
from tests.offline.inputs.helpers import read_input_rows


def test_directory_reads_transport_streams_and_skips_typescript(tmp_path):
    for name, options in (("a.ts", {}), ("b.MTS", {"mpegts_m2ts_mode": "1"})):
        with av.open(tmp_path / name, "w", format="mpegts", options=options) as container:
            stream = container.add_stream("mpeg2video", rate=25, width=64, height=48)
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 48), "red"))))
            container.mux(stream.encode())
    for name in ("app.ts", "module.mts"):
        (tmp_path / name).write_text("Given = 1;\n" * 99)
    for name in ("c.m2ts", "d.wmv", "e.avi", "f.mpg", "g.mpeg", "h.HEIC", "i.heif"):
        (tmp_path / name).write_bytes(b"any")
    rows = read_input_rows(tmp_path, field=None)
    media_fields = {name[0]: next(iter(body.keys() & {"images", "videos"})) for name, body in rows}
    assert media_fields == dict.fromkeys("abcdefg", "videos") | dict.fromkeys("hi", "images")
    assert [name for name, _ in read_input_rows(tmp_path / "a.ts", field="videos")] == ["a.ts"]


def write_and_read_tiff(path, pages):
    """Save each (image, save options) pair as a TIFF page, and return the encoded pages that the reader yields."""
    # Given a path, Pillow's writer closes the file and then seeks in it when garbage-collected.
    with TiffImagePlugin.AppendingTiffWriter(data := io.BytesIO()) as file:
        for image, options in pages:
            image.save(file, "TIFF", **options)
            file.newFrame()
    path.write_bytes(data.getvalue())
    return [data for _, [data] in read_input_rows(path, field="images")]


def test_tiff_page_preserves_its_resolution_and_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    color_image = Image.new("RGB", (40, 20), "red")
    with Image.open(EDGE_CASE_DIRECTORY / "fax-204x98.tif") as fax:
        source_pages = [
            (fax, {"dpi": (204, 98), "compression": "group4"}),
            (color_image, {"dpi": (300, 300), "icc_profile": profile}),
            (color_image, {}),
            (color_image, {"dpi": (200, 100), "tiffinfo": {274: 6}}),
        ]
        pages = [Image.open(io.BytesIO(data)) for data in write_and_read_tiff(tmp_path / "scan.tif", source_pages)]
        assert [page.size for page in pages] == [fax.size, (40, 20), (40, 20), (20, 40)]
    assert [page.n_frames for page in pages] == [1] * 4
    assert [page.info.get("dpi") for page in pages] == [(204, 98), (300, 300), None, (100, 200)]
    assert [page.info.get("icc_profile") for page in pages] == [None, profile, None, None]


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "CMYK", "YCbCr", "I;16", "I;16B", "F"])
def test_tiff_page_decodes_like_single_page_file(tmp_path, mode):
    image, options = Image.radial_gradient("L").resize((40, 20)).convert(mode), {"dpi": (204, 98)}
    options |= {"compression": "tiff_lzw"} if mode == "YCbCr" else {}
    image.save(tmp_path / "single.tif", **options)
    single_page = LazyImage((tmp_path / "single.tif").read_bytes(), "single")
    page = LazyImage(write_and_read_tiff(tmp_path / "scan.tif", [(image, options)] * 2)[1], "page")
    assert page.size == single_page.size
    assert np.array_equal(
        *(loaded.decode_resized([single_page.size], Image.Resampling.BICUBIC) for loaded in (page, single_page))
    )
