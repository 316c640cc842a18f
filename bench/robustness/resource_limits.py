"""The effect of expensive and concurrent requests on a server: `python -m bench.robustness.resource_limits MODEL`.

RLIMIT_DATA lets the server allocate 2 GB more than it uses after loading. Exits with status 1 if a case gets an
unexpected response, or exceeds its limit on CPU time, /health latency or memory. Linux only.
"""

import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import av
import click
import httpx2
import numpy as np
import psutil
from PIL import Image

from bench.harness.servers import RunningServer, configure_jev_server
from bench.robustness.expensive_requests import (
    EXPENSIVE_REQUESTS,
    NOUL,
    ExpensiveRequest,
    encode_image_base64,
    encode_request,
    make_choice_questions,
)
from jev_gguf.schema import limits

MEMORY_HEADROOM_BYTES = 2 * 10**9
MAX_REJECTION_CPU_S, MAX_HEALTH_LATENCY_S = 1.0, 0.5
WORKING_MEMORY_BYTES = 2**29  # for parsing and decoding, as documented in docs/http-api.md
MEMORY_BUDGET_BYTES = limits.MAX_WAITING_BODY_BYTES + limits.MAX_WAITING_IMAGE_BYTES + WORKING_MEMORY_BYTES
VIDEO_FRAME_COUNT = 190  # uncompressed at 360p, just under the file size limit


@dataclass
class ResourceUsage:
    cpu_s: float = 0.0
    max_health_latency_s: float = 0.0  # the maximum /health latency during the case
    rss_growth_bytes: int = 0


@contextmanager
def monitor_resources(server: RunningServer) -> Iterator[ResourceUsage]:
    usage, stop_event, process = ResourceUsage(), threading.Event(), psutil.Process(server.pid)
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # reset the peak RSS
    rss_before, cpu_s_before = server.get_rss(), sum(process.cpu_times()[:2])

    def poll_health() -> None:
        with httpx2.Client(base_url=server.url, timeout=60, trust_env=False) as client:
            while not stop_event.wait(0.02):
                latency_s = client.get("/health").raise_for_status().elapsed.total_seconds()
                usage.max_health_latency_s = max(usage.max_health_latency_s, latency_s)

    with ThreadPoolExecutor(1) as pool:
        poll_future = pool.submit(poll_health)
        try:
            yield usage
        finally:
            stop_event.set()
        poll_future.result()
    usage.cpu_s = sum(process.cpu_times()[:2]) - cpu_s_before
    usage.rss_growth_bytes = (server.get_peak_rss() or 0) - rss_before


def post_body(server: RunningServer, body: bytes, query: str = "", encoding: str = "identity") -> httpx2.Response:
    return server.client.post(f"/v1/systemone?{query}", content=body, headers={"Content-Encoding": encoding})


type CaseResult = tuple[str, ResourceUsage, bool]  # response summary, resource usage, and whether the case passed


def send_expensive_request(expensive_request: ExpensiveRequest, server: RunningServer) -> CaseResult:
    body = expensive_request.make_body()
    with monitor_resources(server) as usage:
        response = post_body(server, body, expensive_request.query, expensive_request.encoding)
    rejected = (
        response.is_client_error
        and expensive_request.expected_error in response.text
        and usage.cpu_s < MAX_REJECTION_CPU_S
    )
    return str(response.status_code), usage, rejected or response.is_success


def send_concurrent_photos(server: RunningServer) -> CaseResult:
    """Send photos from 64 concurrent clients. Each request is distinct, so that none is served from the cache."""
    noise = np.random.default_rng(0).integers(0, 40, (3000, 4000, 3), dtype=np.uint8)
    photos = [encode_image_base64(Image.fromarray(noise + 20 * i), "JPEG", quality=80) for i in range(10)]
    bodies = [
        encode_request(images=[photos[client // 10**k % 10] for k in (0, 1)] + photos[:3]) for client in range(64)
    ]
    post_body(server, bodies[0]).raise_for_status()  # warm up, to allocate the compute buffers and the KV cache
    with monitor_resources(server) as usage, ThreadPoolExecutor(len(bodies)) as pool:
        statuses = Counter(pool.map(lambda body: post_body(server, body).status_code, bodies))
    passed = 200 in statuses and statuses.keys() <= {200, 429} and usage.rss_growth_bytes <= MEMORY_BUDGET_BYTES
    return f"{statuses[200]} × 200, {statuses[429]} × 429, of {len(bodies[0]) / 1e6:.0f} MB each", usage, passed


def send_stalled_uploads(server: RunningServer) -> CaseResult:
    address = httpx2.URL(server.url)
    with monitor_resources(server) as usage, ExitStack() as stack:
        start_time = time.monotonic()
        clients = [stack.enter_context(socket.create_connection((address.host, address.port), 60)) for _ in range(8)]
        for client in clients:
            client.sendall(b"POST /v1/systemone HTTP/1.1\r\nHost: x\r\nContent-Length: 1000\r\n\r\n{")
        statuses = {client.recv(12)[-3:] for client in clients}
        elapsed_s = time.monotonic() - start_time
    passed = statuses == {b"408"} and post_body(server, encode_request()).is_success
    return f"408 after {elapsed_s:.0f} s", usage, passed


def send_large_video(media_root: Path, server: RunningServer) -> CaseResult:
    """Request one video under --media-root from eight clients. Memory must grow by less than the size of that file."""
    path, client_count = media_root / "large.avi", 8
    frame = av.VideoFrame.from_ndarray(np.full((540, 640), 128, np.uint8), format="yuv420p")
    with av.open(path, "w") as file:
        stream = file.add_stream("rawvideo", 25, width=frame.width, height=frame.height, pix_fmt="yuv420p")
        for index in range(VIDEO_FRAME_COUNT):
            frame.pts = index
            file.mux(stream.encode(frame))
    body, file_size = encode_request(videos=[{"path": path.name, "num_frames": 2}]), path.stat().st_size
    post_body(server, body).raise_for_status()  # warm up, to allocate the vision encoder's compute buffer
    with monitor_resources(server) as usage, ThreadPoolExecutor(client_count) as pool:
        statuses = Counter(pool.map(lambda body: post_body(server, body).status_code, [body] * client_count))
    passed = statuses[200] == client_count and usage.rss_growth_bytes < file_size
    return f"{statuses[200]} × 200, of a {file_size / 1e6:.0f} MB file", usage, passed


def make_largest_image_body() -> bytes:
    image = Image.new("RGBA", (12_000, 10_000), (9, 9, 9, 9))
    return encode_request(images=[encode_image_base64(image, "PNG", compress_level=1)])


def make_long_debug_body() -> bytes:
    return encode_request("-" * 400_000, {f"q{i}": NOUL["q"] for i in range(1000)})


def build_cases(media_root: Path) -> dict[str, Callable[[RunningServer], CaseResult]]:
    expensive_requests = EXPENSIVE_REQUESTS | {
        "1,000 questions on 400 kB, `debug=1`": ExpensiveRequest(make_long_debug_body, "limit", "debug=1"),
        "250 options, `debias_margin=0.01`": ExpensiveRequest(
            lambda: encode_request("", make_choice_questions(1, 250)), "tokens", "debias=full&debias_margin=0.01"
        ),
        "One 120-megapixel image with transparency": ExpensiveRequest(make_largest_image_body, "pixels"),
    }
    return {
        **{name: partial(send_expensive_request, request) for name, request in expensive_requests.items()},
        "Eight stalled uploads": send_stalled_uploads,
        "64 clients with five 12-megapixel photos each": send_concurrent_photos,
        "Eight clients with a large video by path": partial(send_large_video, media_root),
    }


def run_case(name: str, case: Callable[[RunningServer], CaseResult], model: Path, media_root: str) -> bool:
    """Run one case on a new server, print its table row, and return whether it passed."""
    with configure_jev_server(model, "--cache", "0", "--media-root", media_root).start() as server:
        post_body(server, encode_request()).raise_for_status()
        process = psutil.Process(server.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MEMORY_HEADROOM_BYTES,) * 2)
        response_summary, usage, passed = case(server)
    metrics = f"{usage.cpu_s:.2f} s | {usage.max_health_latency_s:.2f} s | +{usage.rss_growth_bytes / 1e6:.0f} MB"
    click.echo(f"| {name.replace('|', '&#124;')} | {response_summary} | {metrics} |")
    return passed and usage.max_health_latency_s <= MAX_HEALTH_LATENCY_S


@click.command(help=__doc__)
@click.argument("model", type=Path)
@click.option("--only", help="Run only the cases whose names contain this text.")
def main(model: Path, only: str | None) -> None:
    click.echo("| Input | Status | CPU time | Slowest `/health` | Memory |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as media_root:
        selected_cases = {
            name: case for name, case in build_cases(Path(media_root)).items() if not only or only in name
        }
        failed_cases = [name for name, case in selected_cases.items() if not run_case(name, case, model, media_root)]
    if failed_cases:
        raise click.ClickException(f"missed a target: {'; '.join(failed_cases)}")


if __name__ == "__main__":
    main()
