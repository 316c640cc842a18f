"""Soak test: many loopback clients send valid, invalid and abandoned requests to the tiny random-weight model.

An abandoned request is one whose client times out and disconnects. The test fails on a 5xx status, an answer that
differs from the uncached one, a leaked request or KV cache sequence, or continuous memory growth.
"""

import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import click
import httpx2

from bench.harness.random_model import ensure_random_model
from bench.harness.servers import configure_jev_server
from bench.harness.workloads import Body, RequestGenerator
from bench.quality.drift import compute_max_drift, extract_probabilities

INVALID_BODIES = (
    b"{",
    b'{"state": "", "questions": {}}',
    b'{"images": ["AAAA"], "questions": {"q": {"type": "noul"}}}',
)
MAX_RSS_GROWTH = 1.05  # the ratio of the peak RSS in the run's last quarter to that in its second quarter


def make_valid_requests() -> list[Body]:
    generator = RequestGenerator("soak")
    states = [generator.generate_text(word_count) for word_count in (5, 20, 60, 200) * 10]
    text_requests = [
        generator.make_text_request(state + suffix, question_count)
        for state in states
        for suffix, question_count in (("", 1), ("", 3), ("\nlate", 2))
    ]
    return [
        *text_requests,
        *(generator.make_image_request(2, (128, 96)) for _ in range(12)),
        *(generator.make_video_request(1) for _ in range(4)),
    ]


@click.command(help=__doc__)
@click.option("--clients", type=click.IntRange(1, 256), default=64, show_default=True)
@click.option("--seconds", type=click.IntRange(4, 3600), default=120, show_default=True)
@click.option("--policy", type=click.Choice(["serial", "batched"]), default="serial", show_default=True)
def main(clients: int, seconds: int, policy: str) -> None:
    model, bodies = ensure_random_model("tiny", "f32"), make_valid_requests()
    tolerance = 0 if policy == "serial" else 2e-3
    with configure_jev_server(model, "--cache", "0", "--threads", "1").start() as server:
        expected = [extract_probabilities(server.post_decision(body)) for body in bodies]
    # A small cache forces constant eviction.
    with configure_jev_server(model, "--cache", "16M", "--threads", "1", "--policy", policy).start() as server:
        deadline = time.monotonic() + seconds

        def run_client(index: int) -> Counter[str]:
            rng, generator, outcome_counts = random.Random(index), RequestGenerator(index), Counter[str]()
            while time.monotonic() < deadline:
                request_type = rng.choices(["valid", "invalid", "abandoned"], [6, 2, 2])[0]
                body_index = rng.randrange(len(bodies))
                try:
                    if request_type == "invalid":
                        response = server.client.post("/v1/systemone", content=rng.choice(INVALID_BODIES))
                        passed = response.status_code == 422
                    elif request_type == "abandoned":
                        candidates = [
                            bodies[body_index],
                            generator.make_text_request(generator.generate_text(400), 4),
                            generator.make_image_request(1, (64, 64)),
                        ]
                        body, timeout_s = rng.choice(candidates), rng.uniform(0.02, 0.5)
                        passed = server.client.post("/v1/systemone", json=body, timeout=timeout_s).is_success
                    else:
                        actual = extract_probabilities(server.post_decision(bodies[body_index]))
                        passed = compute_max_drift(expected[body_index], actual) <= tolerance
                except httpx2.HTTPError as error:
                    passed = request_type == "abandoned" and isinstance(error, httpx2.TimeoutException)
                outcome_counts[request_type if passed else f"WRONG {request_type}"] += 1
            return outcome_counts

        with ThreadPoolExecutor(clients) as pool:
            futures, rss_samples = [pool.submit(run_client, index) for index in range(clients)], []
            while time.monotonic() < deadline:
                rss_samples.append(server.get_rss() / 2**20)
                time.sleep(0.5)
        outcome_counts = sum((future.result() for future in futures), Counter[str]())
        time.sleep(1)
        metrics = server.client.get("/metrics").text
    quarter_peaks = [max(rss_samples[len(rss_samples) * i // 4 : len(rss_samples) * (i + 1) // 4]) for i in range(4)]
    click.echo(f"{dict(outcome_counts)}; peak MiB by quarter: {[round(peak) for peak in quarter_peaks]}")
    # A 503 from /health is expected while the model loads.
    server_errors = re.findall(r'^jev_requests_total(?!.*"/health").*status="5.*', metrics, re.MULTILINE)
    failures = {
        "wrong responses": any(outcome.startswith("WRONG") for outcome in outcome_counts),
        f"a 5xx ({', '.join(server_errors)})": bool(server_errors),
        "leaked requests": len(re.findall(r"^jev_(sequences_busy|requests_open) 0\.0$", metrics, re.MULTILINE)) != 2,
        "growing memory": quarter_peaks[3] > MAX_RSS_GROWTH * quarter_peaks[1],
    }
    if any(failures.values()):
        raise click.ClickException(", ".join(failure for failure, occurred in failures.items() if occurred))


if __name__ == "__main__":
    main()
