import contextlib
import io

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jev_gguf import RequestError
from jev_gguf.media.video.sampler import FrameSampler
from jev_gguf.schema.request import FrameSampling
from tests.helpers import EDGE_CASE_DIRECTORY, NOUL, encode_image, make_data_url, make_test_image
from tests.media.video_fixtures import NON_SEEKABLE_CODECS, SEEKABLE_CODECS, encode_video, read_frame_timestamp


def sample_frames(data, **sampling):
    sampler = FrameSampler(data, FrameSampling(**sampling), "video")
    return list(sampler.iter_frames()), sampler.times


def sample_timestamps(data, **sampling):
    frames, times = sample_frames(data, **sampling)
    return [*map(read_frame_timestamp, frames)], times


@pytest.mark.parametrize(("container", "codec"), SEEKABLE_CODECS + NON_SEEKABLE_CODECS)
def test_sampler_spaces_frames_evenly_with_presentation_times(container, codec):
    timestamps, times = sample_timestamps(encode_video(container, codec))
    assert timestamps == [0, 7, 14, 21, 28, 35, 42, 49]
    assert times == pytest.approx([0, 0.7, 1.4, 2.1, 2.8, 3.5, 4.2, 4.9])


@pytest.mark.parametrize(("container", "codec"), SEEKABLE_CODECS + NON_SEEKABLE_CODECS)
@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"start": 2, "end": 3, "frame_count": 3}, [20, 25, 30]),
        ({"start": 4.7}, [47, 48, 49]),
        ({"fps": 0.5}, [0, 20, 40]),
        ({"fps": 2, "start": 1, "end": 2.7}, [10, 15, 20, 25]),
        ({"fps": 10, "end": 4, "frame_count": 3}, [0, 20, 40]),
    ],
)
def test_sampler_applies_start_end_and_fps(container, codec, sampling, expected):
    timestamps, times = sample_timestamps(encode_video(container, codec), **sampling)
    assert (timestamps, times) == (expected, pytest.approx([timestamp / 10 for timestamp in expected]))


@pytest.mark.slow
def test_response_reports_sampled_times(server):
    url = make_data_url(encode_video("mp4", "libx264"), "video/mp4")
    sampling_options = {"start": 1, "end": 2, "fps": 2}
    part = {"type": "video_url", "video_url": {"url": url}, **sampling_options}
    nested = {"type": "video_url", "video_url": {"url": url, **sampling_options}}
    chat = [{"role": "user", "content": [part]}]
    for body in ({"videos": [{"url": url, **sampling_options}]}, {"videos": [nested]}, {"state": chat}):
        media_details = server.post_decision(body | {"questions": NOUL})["x_media"]
        assert [entry["times"] for entry in media_details] == [[1, 1.5, 2]]


def test_sampler_uses_preceding_frame_if_start_is_in_gap():
    assert sample_timestamps(encode_video("webm", "libvpx-vp9", (0, 1, 30, 40)), start=2, end=3) == ([1, 30], [2, 3])


def test_sampler_handles_resized_or_static_screen_recording(decider):
    for name in ("window-resized.webm", "still-ending.webm", "disc.avi"):
        frames, times = sample_frames((EDGE_CASE_DIRECTORY / name).read_bytes())
        assert len({frame.size for frame in frames}) == 1
        result = decider.decide("", NOUL, videos=[EDGE_CASE_DIRECTORY / name])
        assert result["x_media"][0]["times"] == pytest.approx(times)


def test_sampler_reads_capture_truncated_at_both_ends():
    complete = encode_video("mpegts", "libx264")
    timestamps, _ = sample_timestamps(complete[len(complete) // 3 : -1000])
    assert timestamps == sorted(set(timestamps))
    assert len(timestamps) == 8


@pytest.mark.parametrize(("container", "codec"), [("avi", "mpeg4"), ("asf", "wmv2"), ("matroska", "libx264")])
def test_sampler_rejects_truncated_file(container, codec):
    complete = encode_video(container, codec)
    with pytest.raises(RequestError, match="complete file"):
        sample_frames(complete[: len(complete) * 4 // 5])


def test_sampler_rejects_truncated_fragments_and_accepts_trailer():
    complete = encode_video("mp4", "libx264", flags="frag_keyframe+empty_moov")
    assert sample_timestamps(complete)[0] == [0, 7, 14, 21, 28, 35, 42, 49]
    with pytest.raises(RequestError, match="complete file"):
        sample_frames(complete[: complete.rindex(b"mdat") + 10])
    unfragmented = encode_video("mp4", "libx264")
    assert sample_timestamps(unfragmented + b"Recorded by a dashcam") == sample_timestamps(unfragmented)


def test_sampler_seeks_exactly_in_open_gop():
    data = encode_video("mp4", "libx264", params="open-gop=1:b-adapt=0:bframes=3:scenecut=0:qp=1")
    for timestamp in range(20, 32):
        assert sample_timestamps(data, start=timestamp / 10, frame_count=2)[0] == [timestamp, 49]


def test_sampler_rejects_concatenated_streams():
    with pytest.raises(RequestError, match="jumps back"):
        sample_frames(2 * encode_video("mpegts", "libx264"))


def test_sampler_accepts_non_utf8_tags():
    data = encode_video("mp4", "libx264")
    assert b"Lavf" in data
    assert sample_timestamps(data.replace(b"Lavf", b"Caf\xe9")) == sample_timestamps(data)


def test_hdr_video_matches_reference_colors():
    frames, _ = sample_frames((EDGE_CASE_DIRECTORY / "disc-hlg.mov").read_bytes(), frame_count=2)
    expected = np.asarray(Image.open(EDGE_CASE_DIRECTORY / "disc.png"))
    assert np.abs(np.asarray(frames[0], int) - expected).mean() < 12


def test_sampler_samples_variable_frame_rate_by_time():
    data = encode_video("webm", "libvpx-vp9", (*range(10), 20, 40))
    assert sample_timestamps(data, frame_count=3) == ([0, 20, 40], [0, 2, 4])


@pytest.mark.parametrize(
    ("a", "b", "c", "d"), [matrix for x in (1, -1) for y in (1, -1) for matrix in ((x, 0, 0, y), (0, x, y, 0))]
)
def test_sampler_applies_display_matrix(a, b, c, d):
    stored = np.arange(8, dtype=np.uint8).reshape(2, 4) * 30
    with av.open(data := io.BytesIO(), "w", format="mov") as file:
        stream = file.add_stream("png", rate=1, width=4, height=2, pix_fmt="gray")
        stream.set_display_matrix([a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30])
        file.mux(stream.encode(av.VideoFrame.from_ndarray(stored, format="gray")) + stream.encode())
    y, x = np.indices(stored.shape)
    display_x, display_y = a * x + c * y, b * x + d * y
    displayed = np.asarray(sample_frames(data.getvalue())[0][0].convert("L"))
    assert displayed.size == stored.size
    assert (displayed[display_y - display_y.min(), display_x - display_x.min()] == stored).all()


def test_sampler_applies_rotation():
    frame = np.asarray(sample_frames(encode_video("mp4", "libx264", rotation=-90))[0][0])
    assert frame.shape == (64, 32, 3)
    assert frame[:24].mean() > 30 > 5 > frame[40:].mean()  # after a clockwise rotation, the left half is on top


@pytest.mark.parametrize(
    "video_options",
    [*SEEKABLE_CODECS, *NON_SEEKABLE_CODECS, ("webm", "libvpx-vp9", (3, 4, 30, 49)), ("mp4", "mpeg4", (0,))],
)
def test_excerpt_preserves_frames_and_times(video_options):
    data = encode_video(*video_options)
    frames, times = sample_frames(data)
    excerpt_frames, excerpt_times = sample_frames(FrameSampler(data, FrameSampling(), "video").encode_excerpt())
    assert excerpt_times == times
    assert [frame.convert("RGB").tobytes() for frame in excerpt_frames] == [frame.tobytes() for frame in frames]


def test_gif_matches_equivalent_frame_list(decider):
    frames = [make_test_image(seed, (64, 64)).quantize(64) for seed in range(3)]
    gif = encode_image(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=500)
    answers = [decider.decide("", NOUL, videos=[video])["answers"] for video in (gif, {"frames": frames, "fps": 2})]
    assert answers[0] == answers[1]


def test_single_frame_video_is_encoded_as_pair(decider):
    assert decider.decide("", NOUL, videos=[encode_video("mp4", "libx264", (0,))])["answers"]["q"]["type"] == "noul"


@pytest.mark.parametrize(
    ("video", "message"),
    [
        (encode_video("mp4", "libx264")[:900], "corrupt or incomplete"),
        (encode_video("webm", "libvpx-vp9")[:1200], "complete file"),
        (b"ffconcat version 1.0\nfile clip.mp4\n", "not an MP4"),
        (Image.new("RGB", (8, 8)), "is an image"),
        ({"frames": [make_test_image(1)]}, "one frame as an image"),
        ({"frames": [make_test_image(1)] * 513}, "2 to 512"),
        ({"frames": [make_test_image(1), make_test_image(2, (64, 64))]}, "share one size"),
        ({"frames": [make_test_image(1)] * 2, "fps": 0}, "positive"),
        ({"data": b"", "num_frames": 1}, "from 2 to"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nclip.ts\n", "not an MP4"),
        ({"data": encode_video("mp4", "libx264"), "start": 5}, "past the video's end"),
        ({"data": b"", "start": 3, "end": 2}, "later than"),
        ({"data": b"", "start": "0:03"}, "positive number"),
        ({"frames": [make_test_image(1)] * 2, "start": 1}, "applies only to a video file"),
    ],
    ids=range(14),
)
def test_invalid_video_error_names_parameter(decider, video, message):
    with pytest.raises(RequestError, match=f"^videos.0.*{message}"):
        decider.decide("", NOUL, videos=[video])


VIDEOS = [encode_video(*video_options, range(8)) for video_options in SEEKABLE_CODECS + NON_SEEKABLE_CODECS]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(range(len(VIDEOS))), st.dictionaries(st.floats(0, 0.999), st.integers(0, 255), max_size=4))
@pytest.mark.slow
def test_corrupt_video_decodes_or_raises_request_error(video_index, byte_overrides):
    data = bytearray(VIDEOS[video_index])
    for relative_offset, value in byte_overrides.items():
        data[int(relative_offset * len(data))] = value
    with contextlib.suppress(RequestError):
        frames, times = sample_frames(bytes(data), frame_count=4)
        assert len(frames) == len(times) >= 2
