import io
import json
import random
import tracemalloc

import av
import numpy as np
import pytest
from PIL import Image

from jev_gguf.errors import JevError, RequestError, UnavailableError
from jev_gguf.media.video.sampler import FrameSampler
from jev_gguf.media.video.sequential_reader import SequentialVideoReader
from jev_gguf.offline.backends.base import BackendConfig
from jev_gguf.offline.backends.remote import RemoteBackend
from jev_gguf.offline.batch.output.paths import get_run_record_path
from jev_gguf.offline.batch.run import run_batch
from jev_gguf.offline.inputs.readers import create_reader
from jev_gguf.offline.inputs.rows import InputOptions, Windowing
from jev_gguf.schema.request import FrameSampling
from tests.helpers import EDGE_CASE_DIRECTORY, run_cli
from tests.media.video_fixtures import NON_SEEKABLE_CODECS, SEEKABLE_CODECS, encode_video, read_frame_timestamp
from tests.offline.inputs.helpers import QUESTIONS, read_input_rows, read_output_rows

ONE_SECOND_WINDOWS = Windowing(seconds=1, frames=2)


def read_frame_numbers(path, data, **windows):
    rows = read_input_rows(path, data, field="videos", windows=Windowing(**windows))
    return {name.partition("#")[2]: [*map(read_frame_timestamp, video["frames"])] for name, [video] in rows}


@pytest.mark.parametrize(("container", "codec"), SEEKABLE_CODECS + NON_SEEKABLE_CODECS)
def test_video_window_contains_frames_from_its_interval(tmp_path, container, codec):
    frames_by_window = read_frame_numbers(tmp_path / "clip.mp4", encode_video(container, codec), seconds=2, frames=4)
    assert list(frames_by_window)[:2] == ["t=0,2", "t=2,4"]
    assert list(frames_by_window.values()) == [[2, 7, 12, 17], [22, 27, 32, 37], [42, 47]]


@pytest.mark.parametrize(
    ("container", "codec", "params"),
    [
        *((container, codec, None) for container, codec in SEEKABLE_CODECS + NON_SEEKABLE_CODECS),
        ("mp4", "libx264", "open-gop=1:bframes=3:b-adapt=0"),
    ],
)
def test_video_window_is_independent_of_read_order(tmp_path, container, codec, params):
    (path := tmp_path / "clip.mp4").write_bytes(encode_video(container, codec, params=params))
    source = create_reader(path, InputOptions(questions=QUESTIONS, windows=Windowing(seconds=0.4, frames=2)))

    def read_pixels(row):
        return [frame.tobytes() for frame in row.load()["videos"][0]["frames"]]

    rows = list(source.iter_rows())
    expected_pixels = [read_pixels(row) for row in rows]
    assert [read_pixels(row) for row in reversed(rows)] == expected_pixels[::-1]


def test_overlapping_windows_share_frames_and_decode_once(tmp_path, monkeypatch):
    decoded_timestamps = []
    original_decode_frames = SequentialVideoReader._decode_frames

    def record_decoded_frames(*args):
        for frame in original_decode_frames(*args):
            decoded_timestamps.append(frame[0])
            yield frame

    monkeypatch.setattr(SequentialVideoReader, "_decode_frames", record_decoded_frames)
    data = encode_video("mp4", "libx264")
    frames_by_window = read_frame_numbers(tmp_path / "clip.mp4", data, seconds=2, overlap_seconds=1, frames=2)
    assert frames_by_window == {"t=0,2": [5, 15], "t=1,3": [15, 25], "t=2,4": [25, 35], "t=3,5": [35, 45]}
    assert len(decoded_timestamps) == len(set(decoded_timestamps)) > 45


@pytest.mark.parametrize(
    ("frames", "windows", "expected"),
    [
        (range(50), {"seconds": 60, "frames": 2}, {"t=0,5": [12, 37]}),
        (range(41), {"seconds": 2, "frames": 2}, {"t=0,2": [5, 15], "t=2,4.1": [25, 35]}),
        (range(27), {"seconds": 2, "frames": 2}, {"t=0,2": [5, 15], "t=2,2.7": [25, 26]}),
        ((0, 1, 38, 39), {"seconds": 2, "frames": 2}, {"t=0,2": [1, 1], "t=2,4": [1, 1]}),
        (range(10, 30), {"seconds": 2, "frames": 2}, {"t=0,2": [15, 25]}),
        (range(1), {"seconds": 2, "frames": 2}, {"t=0,0.1": [0, 0]}),
    ],
)
def test_video_windows_handle_short_tails_gaps_and_start_offsets(tmp_path, frames, windows, expected):
    assert read_frame_numbers(tmp_path / "clip.webm", encode_video("webm", "libvpx-vp9", frames), **windows) == expected


def test_video_frames_are_upright_uniform_and_size_limited(tmp_path):
    [(_, [rotated])] = read_input_rows(
        tmp_path / "a.mp4", encode_video("mp4", "mpeg4", rotation=90), "videos", windows=Windowing(seconds=9)
    )
    assert [frame.size for frame in rotated["frames"]] == [(32, 64)] * 2
    [(_, [resized])] = read_input_rows(
        EDGE_CASE_DIRECTORY / "window-resized.webm", None, "videos", windows=Windowing(seconds=600)
    )
    assert len({frame.size for frame in resized["frames"]}) == 1
    with av.open(tmp_path / "b.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=1, width=2048, height=2048)
        file.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (2048, 2048)))) + stream.encode())
    [(_, [large])] = read_input_rows(tmp_path / "b.mp4", None, "videos", windows=ONE_SECOND_WINDOWS)
    assert large["frames"][0].size == (1024, 1024)


def test_corruption_fails_only_affected_file_or_window(tmp_path):
    data = bytearray(encode_video("avi", "mjpeg"))
    with av.open(io.BytesIO(data)) as file:
        corrupt_spans = [(packet.pos, packet.size) for packet in file.demux()][20:30]
    for start, size in corrupt_spans:
        data[start : start + size] = bytes(size)
    files = {"a.avi": data, "b.mp4": b"", "c.mp4": random.Random(0).randbytes(999), "d.avi": data[:-999]}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    rows = read_input_rows(tmp_path, field="videos", windows=ONE_SECOND_WINDOWS)
    assert [name for name, video in rows if "error" in video] == ["a.avi#t=2,3", "b.mp4", "c.mp4", "d.avi"]
    assert "damaged near 2.2 s" in rows[2][1]
    assert [*map(read_frame_timestamp, rows[3][1][0]["frames"])] == [32, 37]


def make_corrupt_avi(codec, header_bytes, fill=0):
    """Overwrite frames 13 to 16, including the last `header_bytes` of each chunk header."""
    data = bytearray(encode_video("avi", codec))
    with av.open(io.BytesIO(data)) as file:
        for packet in list(file.demux())[13:17]:
            data[packet.pos - header_bytes : packet.pos + packet.size] = [fill] * (header_bytes + packet.size)
    return bytes(data)


@pytest.mark.parametrize("codec", ["mjpeg", "mpeg4", "libx264"])
@pytest.mark.parametrize(("header_bytes", "fill"), [(8, 0), (8, 255), (4, 255)])
def test_avi_with_lost_frames_is_rejected(tmp_path, codec, header_bytes, fill):
    data = make_corrupt_avi(codec, header_bytes, fill)
    [(_, error)] = read_input_rows(tmp_path / "a.avi", data, windows=ONE_SECOND_WINDOWS)
    assert "the times of its later frames are unknown" in error
    with pytest.raises(RequestError, match="the times of its later frames are unknown"):
        FrameSampler(data, FrameSampling(), "video")


@pytest.mark.parametrize("codec", ["mjpeg", "mpeg4", "libx264"])
@pytest.mark.parametrize(("header_bytes", "fill"), [(0, 0), (0, 1), (0, 255), (4, 0)])
def test_avi_with_corrupt_frame_data_keeps_later_timestamps(tmp_path, codec, header_bytes, fill):
    rows = read_input_rows(
        tmp_path / "a.avi", make_corrupt_avi(codec, header_bytes, fill), "videos", windows=ONE_SECOND_WINDOWS
    )
    frame_numbers = [read_frame_timestamp(frame) for _, [video] in rows[2:] for frame in video["frames"]]
    assert frame_numbers == [22, 27, 32, 37, 42, 47]


def test_avi_with_skipped_or_miscounted_frames_is_accepted(tmp_path):
    data = bytearray(encode_video("avi", "mjpeg", (0, 1, 2, 30, 39)))
    data[data.index(b"strh") + 40] += 9
    assert read_frame_numbers(tmp_path / "a.avi", bytes(data), seconds=2, frames=2)["t=0,2"] == [2, 2]


@pytest.mark.parametrize("container", ["matroska", "flv", "mpegts"])
def test_video_window_with_lost_frames_is_error(tmp_path, container):
    data = bytearray(encode_video(container, "libx264", range(150)))
    with av.open(io.BytesIO(data)) as file:
        keyframe_offsets = [packet.pos for packet in file.demux() if packet.is_keyframe]
    start, end = keyframe_offsets[3] + 20, keyframe_offsets[10] - 40
    data[start:end] = bytes(end - start)
    rows = dict(read_input_rows(tmp_path / "a.mkv", bytes(data), "videos", windows=ONE_SECOND_WINDOWS))
    assert all("is damaged near" in rows[f"a.mkv#t={second},{second + 1}"] for second in (2, 3, 4))
    assert [*map(read_frame_timestamp, rows["a.mkv#t=12,13"][0]["frames"])] == [22, 27]


def test_capture_with_signal_loss_is_error(tmp_path):
    data = encode_video("mpegts", "libx264", range(150))
    with av.open(io.BytesIO(data)) as file:
        keyframe_offsets = [packet.pos for packet in file.demux() if packet.is_keyframe]
    data = data[: keyframe_offsets[3]] + data[keyframe_offsets[10] :]
    rows = dict(read_input_rows(tmp_path / "a.ts", data, "videos", windows=ONE_SECOND_WINDOWS))
    assert "is damaged near 3.2 s" in rows["a.ts#t=3,4"]


@pytest.mark.parametrize("container", ["matroska", "flv", "mpegts"])
def test_frame_gap_with_audio_is_accepted(tmp_path, container):
    noise = np.random.default_rng(0).uniform(-1, 1, (100, 1, 4800)).astype(np.float32)
    with av.open(path := tmp_path / "a.mkv", "w", format=container) as file:
        video = file.add_stream("libx264", rate=10, width=64, height=32, options={"tune": "zerolatency"})
        audio = file.add_stream("aac", rate=48000, layout="mono")
        for pts, samples in enumerate(noise):
            if not 10 <= pts < 90:
                frame = av.VideoFrame.from_image(Image.new("RGB", (64, 32)))
                frame.pts = pts
                file.mux(video.encode(frame))
            audio_frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
            audio_frame.sample_rate, audio_frame.pts = 48000, 4800 * pts
            file.mux(audio.encode(audio_frame))
        file.mux(video.encode() + audio.encode())
    rows = read_input_rows(path, None, "videos", windows=ONE_SECOND_WINDOWS)
    assert [len(video["frames"]) for _, [video] in rows] == [2] * 10


def test_video_windows_reject_concatenated_files_and_log_gap_once(tmp_path, caplog):
    path = tmp_path / "clip.mkv"
    [(_, error)] = read_input_rows(path, encode_video("matroska", "mpeg4") * 2, windows=ONE_SECOND_WINDOWS)
    assert "timestamp that jumps back after 50 frames" in error
    [(_, error)] = read_input_rows(
        path, encode_video("mpegts", "libx264", (*range(20), *range(36_000, 36_020))), windows=ONE_SECOND_WINDOWS
    )
    assert "timestamp that jumps by 3598 s" in error
    data = encode_video("matroska", "mpeg4", (0, 1, 2, 3, 4, 5, 40, 41, 42, 49))
    assert len(read_input_rows(path, data, windows=ONE_SECOND_WINDOWS)) == 5
    assert caplog.text.count("clip.mkv has no frames from 0.5 s to 4.0 s") == 1


def test_video_windows_ignore_stream_added_mid_file(tmp_path):
    data = encode_video("mpegts", "libx264", range(200))
    audio = bytes.fromhex("47 4222 10 000001c0 00b2 8000 00").ljust(188, b"\0")  # a packet with a new stream id
    assert read_frame_numbers(tmp_path / "a.ts", data + audio * 3, seconds=10, frames=2).keys() == {"t=0,10", "t=10,20"}


def test_capture_starting_mid_packet_matches_complete_capture(tmp_path):
    data = encode_video("mpegts", "libx264")
    expected = read_frame_numbers(tmp_path / "a.ts", data, seconds=2, frames=2)
    assert read_frame_numbers(tmp_path / "b.m2ts", data[100:], seconds=2, frames=2) == expected


@pytest.mark.slow
def test_video_batch_resumes_and_matches_remote_backend(tmp_path, batch, backend, server, questions_file):
    (video_path := tmp_path / "clip.mp4").write_bytes(encode_video("mp4", "libx264"))
    assert batch(video_path, expected_path := tmp_path / "expected.csv", windows=ONE_SECOND_WINDOWS) == (5, 0)
    assert [row["id"] for row in read_output_rows(expected_path)] == [f"clip.mp4#t={n},{n + 1}" for n in range(5)]
    backend.fail_after = 3
    with pytest.raises(UnavailableError):
        batch(video_path, output_path := tmp_path / "out.csv", windows=ONE_SECOND_WINDOWS)
    with pytest.raises(JevError, match="--every, --overlap or --frames has changed"):
        batch(video_path, output_path, windows=Windowing(seconds=1, frames=3))
    batch(video_path, output_path, windows=ONE_SECOND_WINDOWS)
    assert (len(backend.requests), output_path.read_bytes()) == (2, expected_path.read_bytes())
    flags = "--every", "1s", "--frames", 2, "--url", server.url, "--out", tmp_path / "remote.csv"
    assert run_cli("batch", video_path, "--questions", questions_file, *flags).returncode == 0
    assert (tmp_path / "remote.csv").read_bytes() == expected_path.read_bytes()


def test_unwindowed_video_warns_about_sparse_frames(tmp_path, batch, caplog):
    (video_path := tmp_path / "clip.mp4").write_bytes(encode_video("mp4", "libx264"))
    batch(video_path, tmp_path / "dense.csv")
    assert "--every" not in caplog.text
    batch(video_path, tmp_path / "sparse.csv", windows=Windowing(frames=2))
    assert "clip.mp4 was sampled at 2 frames, up to 5 s apart" in caplog.text


def test_oversized_video_is_not_fully_read_and_matches_remote_backend(tmp_path, batch, server):
    (video_path := tmp_path / "clip.mp4").write_bytes(encode_video("mp4", "libx264"))
    batch(video_path, expected_path := tmp_path / "expected.csv", questions=QUESTIONS)
    with video_path.open("ab") as file:
        file.write((2**27).to_bytes(4) + b"free")
        file.truncate(file.tell() + 2**27 - 8)
    tracemalloc.start()
    try:
        batch(video_path, local_path := tmp_path / "local.csv", questions=QUESTIONS)
        backend_config = BackendConfig(lambda: RemoteBackend([server.url]), 2)
        run_batch(video_path, InputOptions(questions=QUESTIONS), remote_path := tmp_path / "remote.csv", backend_config)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert local_path.read_bytes() == remote_path.read_bytes() == expected_path.read_bytes()
    assert peak_bytes < 2**25


@pytest.mark.parametrize("updating", [False, True])
def test_v1_run_with_default_frames_continues_with_four_frames(tmp_path, batch, backend, updating):
    (video_path := tmp_path / "clip.mp4").write_bytes(encode_video("mp4", "libx264"))
    batch(video_path, output_path := tmp_path / "out.csv", windows=Windowing(seconds=1, frames=4))
    complete_content = output_path.read_bytes()
    record = json.loads(get_run_record_path(output_path).read_text())
    record |= {"version": 1, "columns": ["id"], "text_files": True, "windows": record["windows"] | {"frames": None}}
    get_run_record_path(output_path).write_text(json.dumps(record))
    output_path.write_bytes(b"".join(complete_content.splitlines(keepends=True)[:3]))
    with pytest.raises(JevError, match="--frames has changed"):
        batch(video_path, output_path, windows=ONE_SECOND_WINDOWS, updating=updating)
    for request_count in (3, 0):
        batch(video_path, output_path, windows=Windowing(seconds=1), updating=updating)
        assert (len(backend.requests), output_path.read_bytes()) == (request_count, complete_content)
