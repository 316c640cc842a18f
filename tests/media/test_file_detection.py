"""Requests and batch input detect the same pages and video formats in a file."""

import pytest

from jev_gguf import RequestError
from jev_gguf.media.image.loader import LazyImage
from jev_gguf.schema import limits
from tests.media.tiff_fixtures import PAGE_SIZE, THUMBNAIL_SIZE, encode_tiff
from tests.media.video_fixtures import encode_video
from tests.offline.inputs.helpers import read_input_rows


def test_tiff_page_with_thumbnail_is_one_row(tmp_path):
    data = encode_tiff(PAGE_SIZE, THUMBNAIL_SIZE)
    assert read_input_rows(tmp_path / "scan.tif", data, "images") == [("scan.tif", [data])]
    assert LazyImage(data, "image").find_pages().indexes == [0]


def test_tiff_thumbnails_add_no_rows_and_preserve_ids(tmp_path):
    data = encode_tiff(PAGE_SIZE, THUMBNAIL_SIZE, PAGE_SIZE, THUMBNAIL_SIZE)
    rows = read_input_rows(tmp_path / "scan.tif", data, "images")
    sizes = {name: LazyImage(page, "image").size for name, [page] in rows}
    assert sizes == {"scan.tif#page=1": PAGE_SIZE, "scan.tif#page=3": PAGE_SIZE}
    assert LazyImage(data, "image").find_pages().indexes == [0, 2]


def test_tiff_page_limit_applies_only_to_requests(tmp_path):
    data = encode_tiff(*[PAGE_SIZE] * limits.MAX_MEDIA)
    assert len(LazyImage(data, "image").find_pages().indexes) == limits.MAX_MEDIA
    data = encode_tiff(*[PAGE_SIZE] * (limits.MAX_MEDIA + 1))
    with pytest.raises(RequestError, match="pages; split it"):
        LazyImage(data, "image").find_pages()
    assert len(read_input_rows(tmp_path / "scan.tif", data, "images")) == limits.MAX_MEDIA + 1


@pytest.mark.parametrize("skipped_bytes", [0, 1, 100, 187, 1000])
def test_mpegts_is_detected_at_any_offset_and_typescript_is_not(tmp_path, skipped_bytes):
    capture = encode_video("mpegts", "libx264")[skipped_bytes:]
    (tmp_path / "capture.ts").write_bytes(capture)
    # Lines of 47 or 48 bytes put the MPEG-TS sync byte "G" at every packet offset.
    for length in (47, 48):
        (tmp_path / f"colors{length}.ts").write_bytes((b"export const GREEN = 1;".ljust(length - 1) + b"\n") * 99)
    [(name, [video])] = read_input_rows(tmp_path, field="videos")
    assert (name, video["data"].read_bytes()) == ("capture.ts", capture)
