"""The cost of a 10x longer state and of 10x more questions, and the fraction of it that is spent in llama.cpp."""

import time
from collections.abc import Sequence

import click
import psutil

from bench.harness.min_tokens import count_min_tokens
from bench.harness.random_model import ensure_random_model
from bench.harness.report import format_table
from bench.harness.workloads import WARM_UP_REQUEST, RequestGenerator
from jev_gguf import Decider
from jev_gguf.engine.prompt import Chunk, PromptOutput

CASES = ((200, 3), (2000, 3), (200, 30))  # (word count, question count)


def measure_case(size: str, word_count: int, question_count: int) -> list[str]:
    with Decider(ensure_random_model(size), context=4096) as decider:
        runtime, process = decider.pipeline.runtime, psutil.Process()
        decode_s, peak_rss = 0.0, 0
        original_run = runtime.runner.run

        def run_with_timing(chunks: Sequence[Chunk]) -> list[PromptOutput | None]:
            nonlocal decode_s, peak_rss
            start_time = time.perf_counter()
            outputs = original_run(chunks)
            decode_s += time.perf_counter() - start_time
            peak_rss = max(peak_rss, process.memory_info().rss)
            return outputs

        decider.submit(WARM_UP_REQUEST).result()
        runtime.runner.run = run_with_timing  # type: ignore[method-assign]
        generator = RequestGenerator("scaling")
        body = generator.make_text_request(generator.generate_text(word_count), question_count)
        rss_before, start_time = process.memory_info().rss, time.perf_counter()
        tokens_computed = decider.submit(body, debug=True).result()["x_jev"]["tokens_computed"]
        elapsed_s = time.perf_counter() - start_time
        min_tokens = count_min_tokens(runtime, [WARM_UP_REQUEST], [body])
    return [
        f"{word_count} words, {question_count} questions",
        str(min_tokens),
        str(tokens_computed),
        f"{elapsed_s:.1f}",
        f"{decode_s / elapsed_s:.1%}",
        f"{(peak_rss - rss_before) / 2**20:.0f}",
    ]


@click.command(help=__doc__)
@click.option("--size", type=click.Choice(["0.8b", "tiny"]), default="0.8b", help="Size of the random-weight model.")
def main(size: str) -> None:
    header = ["Request", "Minimum tokens", "Tokens", "Seconds", "In llama_decode", "Memory added (MiB)"]
    click.echo(format_table([header, *(measure_case(size, *case) for case in CASES)]))


if __name__ == "__main__":
    main()
