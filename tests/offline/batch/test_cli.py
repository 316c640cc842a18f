import json
import random
import re
import subprocess
import time

import av
import psutil
import pytest
from PIL import Image

from tests.helpers import COMMAND, run_cli, run_server


def test_batch_resumed_after_kill_matches_uninterrupted_run(tmp_path, model_dir, questions_file):
    source, complete_path, interrupted_path = (tmp_path / name for name in ("in.csv", "complete.csv", "killed.csv"))
    source.write_text("text\n" + "".join(f"{n} parcels are late\n" for n in range(60)))
    arguments = ["batch", str(source), "--questions", str(questions_file), "--model", str(model_dir), "--out"]
    result = run_cli(*arguments, str(complete_path))
    assert result.returncode == 0, result.stderr
    assert re.search(r"60/60 rows, [\d.]+ rows/s, 0:00:00 left", result.stderr)

    def count_written_lines():
        return interrupted_path.read_bytes().count(b"\n") if interrupted_path.exists() else 0

    kill_line_count = random.Random(7).randrange(2, 40)
    with subprocess.Popen([*COMMAND, *arguments, str(interrupted_path)]) as process:
        while process.poll() is None and count_written_lines() < kill_line_count:
            time.sleep(0.005)
        process.kill()
    assert kill_line_count <= count_written_lines() < 61
    assert "Resuming" in run_cli(*arguments, str(interrupted_path)).stderr
    assert interrupted_path.read_bytes() == complete_path.read_bytes()


@pytest.mark.slow
def test_batch_rss_is_independent_of_row_count(tmp_path, model_dir):
    (tmp_path / "q.yaml").write_text("q: {type: noul}")

    def measure_peak_rss(row_count):
        (tmp_path / "in.csv").write_text("text\n" + "".join(f"{n} parcels\n" for n in range(row_count)))
        arguments = ["batch", "in.csv", "--questions", "q.yaml", "--model", model_dir, "--out", f"{row_count}.csv"]
        rss_samples = []
        with psutil.Popen([*COMMAND, *arguments], cwd=tmp_path) as process:
            while process.poll() is None:
                rss_samples.append(process.memory_info().rss)
                time.sleep(0.02)
        assert process.returncode == 0
        return max(rss_samples)

    baseline_rss = measure_peak_rss(15)
    assert measure_peak_rss(150) < 1.1 * baseline_rss


@pytest.mark.slow
def test_batch_directory_output_matches_between_local_and_remote_backends(tmp_path, model_dir, questions_file):
    directory = tmp_path / "media"
    directory.mkdir()
    Image.new("RGB", (64, 48), "red").save(directory / "a.png")
    Image.new("RGB", (64, 48), "blue").save(directory / "b.pdf")
    (directory / "c.jpg").write_bytes(b"half a file")
    with av.open(directory / "d.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=2, width=64, height=48)
        for color in ("red", "green", "blue", "white"):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 48), color))))
        container.mux(stream.encode())

    def run_batch_cli(name, *flags):
        return run_cli(
            "batch", str(directory), "--questions", str(questions_file), "--out", str(tmp_path / name), *flags
        )

    local_result = run_batch_cli("local.jsonl", "--model", str(model_dir), "--debias", "full")
    assert "3 answered, 1 with an error" in local_result.stderr
    with run_server(str(model_dir), "--api-key", "secret") as server:
        unauthorized_result = run_batch_cli("remote.jsonl", "--url", server.url)
        assert unauthorized_result.returncode == 1
        assert "--api-key" in unauthorized_result.stderr
        remote_result = run_batch_cli("remote.jsonl", "--url", server.url, "--api-key", "secret", "--debias", "full")
        assert remote_result.returncode == 0
        assert "--format has no effect" in run_batch_cli("other.jsonl", "--url", server.url, "--format", "chat").stderr
    assert (tmp_path / "remote.jsonl").read_text() == (tmp_path / "local.jsonl").read_text()
    rows = [json.loads(line) for line in (tmp_path / "local.jsonl").read_text().splitlines()]
    assert [row["id"] for row in rows if "answers" in row] == ["a.png", "b.pdf#page=1", "d.mp4"]


def test_batch_fails_if_no_row_is_answered(tmp_path, server):
    (tmp_path / "in.jsonl").write_text('{"state": "a", "questions": {}}')
    result = run_cli("batch", str(tmp_path / "in.jsonl"), "--url", server.url, "--out", str(tmp_path / "out.jsonl"))
    assert result.returncode == 1
    assert "no row could be answered" in result.stderr
