"""Check that `batch --every 5s` finds a short event in a video, and compare peak memory with a 10x longer video.

python -m bench.quality.video_timeline [--model HuggingFaceTB/SmolVLM-256M-Instruct] [--frames N]
"""

import argparse
import csv
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import av
from PIL import Image, ImageDraw

FRAME_SIZE, FPS = (640, 360), 25
QUESTIONS = {"ball": {"type": "noul", "instructions": "Is there a red ball in the video?"}}
MAX_MEMORY_RATIO = 1.05  # the long video's peak memory over the short video's


def write_video(path: Path, duration_s: int, event_s: int, fps: int = FPS) -> None:
    """Write a video of a moving gray rectangle, in which a red ball appears for five seconds from `event_s`."""
    with av.open(path, "w") as file:
        stream = file.add_stream(
            "libx264", rate=fps, width=FRAME_SIZE[0], height=FRAME_SIZE[1], options={"preset": "veryfast"}
        )
        for frame_index in range(duration_s * fps):
            timestamp_s = frame_index / fps
            draw = ImageDraw.Draw(image := Image.new("RGB", FRAME_SIZE, (225, 225, 215)))
            draw.rectangle((left := timestamp_s * 7.3 % 600, 250, left + 30, 360), (120, 120, 120))
            if event_s <= timestamp_s < event_s + 5:
                draw.circle((200 + 50 * (timestamp_s - event_s), 150), 100, (220, 20, 20))
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())


def run_timeline_batch(directory: Path, duration_s: int, event_s: int, flags: list[str]) -> tuple[bool, float]:
    """Generate a video, run `jev-gguf batch` on its five-second windows, and print a table row.

    Returns whether the window at `event_s` has the highest yes probability, and the process's peak memory in MiB.
    """
    video_path, output_path = directory / f"{duration_s}.mp4", directory / f"{duration_s}.csv"
    write_video(video_path, duration_s, event_s)
    (questions_path := directory / "questions.json").write_text(json.dumps(QUESTIONS))
    command = [sys.executable, "-m", "jev_gguf", "batch", str(video_path), "--questions", str(questions_path)]
    command += ["--out", str(output_path), "--every", "5s", *flags]
    start_time = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        sys.exit(f"`jev-gguf batch` failed with wait status {status}")
    with output_path.open(newline="", encoding="utf-8") as file:
        yes_probabilities = {row["id"].partition("#")[2]: float(row["ball.noul"]) for row in csv.DictReader(file)}
    event_probability, peak_mib = yes_probabilities.pop(f"t={event_s},{event_s + 5}"), usage.ru_maxrss / 1024
    max_other_probability = max(yes_probabilities.values())
    print(
        f"| {duration_s // 60} min | {len(yes_probabilities) + 1} | {event_probability:.3f} "
        f"| {max_other_probability:.3f} | {peak_mib:.0f} MiB | {time.monotonic() - start_time:.0f} s |",
        flush=True,
    )
    return event_probability > max_other_probability, peak_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="an already converted model")
    parser.add_argument("--frames", help="frames per window (default: that of `batch`)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, flags = random.Random(args.seed), ["--model", args.model]
    if args.frames:
        flags += ["--frames", args.frames]
    print("| Clip | Windows | Yes in the event's window | Highest elsewhere | Peak memory | Time |")
    print("| --- | --: | --: | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as directory:
        (short_detected, short_peak_mib), (long_detected, long_peak_mib) = (
            run_timeline_batch(Path(directory), duration_s, rng.randrange(0, duration_s, 5), flags)
            for duration_s in (120, 1200)
        )
    if not (short_detected and long_detected):
        sys.exit("the event's window did not have the highest probability")
    if long_peak_mib > MAX_MEMORY_RATIO * short_peak_mib:
        sys.exit(f"peak memory grew with video length, from {short_peak_mib:.0f} MiB to {long_peak_mib:.0f} MiB")


if __name__ == "__main__":
    main()
