"""Probability drift between uncached sequential requests and cached concurrent requests, for each `--policy`."""

from pathlib import Path
from statistics import fmean
from typing import Any

import click

from bench.harness.random_model import ensure_random_model
from bench.harness.report import format_table
from bench.harness.workloads import Body, RequestGenerator
from jev_gguf import Decider, ResultDict
from jev_gguf.offline.fidelity.corpus import build_corpus
from jev_gguf.schema import systemone


def make_requests() -> dict[str, list[Body]]:
    generator = RequestGenerator("drift")
    state, image_request = generator.generate_text(60), generator.make_image_request(2, (256, 256))
    text_requests = [
        generator.make_text_request(state, 3),
        generator.make_text_request(state, 1),
        generator.make_text_request(f"{state}\n{generator.generate_text(12)}", 2),
    ]
    return {
        "text": text_requests,
        "media": [
            image_request,
            image_request | {"questions": text_requests[1]["questions"]},
            generator.make_video_request(1),
        ],
    }


def extract_probabilities(result: ResultDict) -> list[float]:
    """Flatten the option probabilities of all answers. A noul (yes/no) answer contributes only that of yes."""
    probabilities: list[float] = []
    for answer in result["answers"].values():
        probabilities += [answer["noul"]] if "noul" in answer else answer["probabilities"].values()
    return probabilities


def split_questions(bodies: list[Body]) -> list[Body]:
    """Split `bodies` into one request per question."""
    return [
        body | {"questions": {question_id: question}}
        for body in bodies
        for question_id, question in body["questions"].items()
    ]


def run_uncached(model: str | Path, bodies: list[Body], **settings: Any) -> list[float]:
    """Return the probabilities with one question per request, sent sequentially with the cache disabled."""
    with Decider(model, cache_bytes=0, **settings) as decider:
        results = [decider.submit(body).result() for body in split_questions(bodies)]
    return [probability for result in results for probability in extract_probabilities(result)]


def run_concurrent(model: str | Path, bodies: list[Body], **settings: Any) -> list[float]:
    """Return the probabilities with all requests submitted concurrently and the cache enabled."""
    with Decider(model, **settings) as decider:
        futures = [decider.submit(body) for body in bodies]
        return [probability for future in futures for probability in extract_probabilities(future.result())]


def compute_max_drift(reference: list[float], actual: list[float]) -> float:
    return max(abs(a - b) for a, b in zip(reference, actual, strict=True))


def measure_kv_cache_drift(model: str | Path) -> list[list[str]]:
    """Tabulate the drift between a Q8_0 and an F16 KV cache, over the text questions of `jev-gguf verify`."""
    bodies = [body for body in build_corpus().values() if not systemone.parse_request(body).request.media]
    single_question_bodies = split_questions(bodies)
    probabilities_by_cache = []
    for kv_cache in ("f16", "q8_0"):
        with Decider(model, policy="batched", context=8192, mmproj="none", kv_cache=kv_cache) as decider:
            probabilities_by_cache.append(
                [extract_probabilities(decider.submit(body).result()) for body in single_question_bodies]
            )
    drifts = [compute_max_drift(reference, actual) for reference, actual in zip(*probabilities_by_cache, strict=True)]
    metrics = [str(len(drifts)), f"{fmean(drifts):.2g}", f"{max(drifts):.2g}"]
    return [["KV cache", "Questions", "Mean drift", "Max drift"], ["Q8_0 against F16", *metrics]]


@click.command(help=__doc__)
@click.option("--quant", "quants", multiple=True, default=("q8_0", "q4_k_m"), show_default=True)
@click.option("--size", type=click.Choice(["0.8b", "tiny"]), default="0.8b", help="Size of the random-weight model.")
@click.option("--kv-cache", "kv_model", metavar="MODEL", help="Measure only the drift of a Q8_0 KV cache, on MODEL.")
def main(quants: tuple[str, ...], size: str, kv_model: str | None) -> None:
    if kv_model:
        click.echo(format_table(measure_kv_cache_drift(kv_model)))
        return
    rows = [["Policy and quant", *make_requests()]]
    for policy in ("serial", "batched"):
        for quant in quants:
            model, settings = ensure_random_model(size, quant), {"policy": policy, "context": 4096}
            drifts = [
                compute_max_drift(run_uncached(model, bodies, **settings), run_concurrent(model, bodies, **settings))
                for bodies in make_requests().values()
            ]
            rows.append([f"{policy}, {quant.upper()}", *(f"{drift:.2g}" for drift in drifts)])
    click.echo(format_table(rows))


if __name__ == "__main__":
    main()
