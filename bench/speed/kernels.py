"""Benchmark the CPU kernels of each supported instruction set against llama.cpp's, on a random-weight model."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import click
import numpy as np

from bench.harness.measurement import time_short_requests
from bench.harness.random_model import ensure_random_model
from bench.harness.report import format_table
from bench.harness.servers import configure_jev_server
from bench.harness.workloads import SHORT_REQUEST_TOKENS, WARM_UP_REQUEST, RequestGenerator
from convert.standin import FULL_SIZES
from jev_gguf import Decider
from jev_gguf.engine.fairness import Priority
from jev_gguf.engine.prompt import MediaChunk
from jev_gguf.gguf_header import read_header
from jev_gguf.llama import backend
from jev_gguf.llama.kernels import build
from jev_gguf.llama.kernels.dispatch import choose_kernels
from jev_gguf.models import resolve_model
from jev_gguf.settings import Settings

PROMPT_COUNT = 10
IMAGE_SHAPE = (352, 640, 3)


def list_supported_instruction_sets() -> list[str]:
    """List the instruction sets that this CPU supports, best first."""
    return [name for name in build.INSTRUCTION_SETS if choose_kernels(name).name == name]


def measure_token_rate(model: Path, kernels: str, run: int) -> float:
    """Return tokens per second over the first requests to a new server."""
    with configure_jev_server(model, "--kernels", kernels).start() as server:
        return SHORT_REQUEST_TOKENS / time_short_requests(server, RequestGenerator(run), PROMPT_COUNT)


def time_vision_encoder(model_directory: Path, kernels: str, run: int) -> float:
    """Return the median time in seconds that the vision encoder takes for one image."""
    rng, durations = np.random.default_rng(run), []
    with Decider(model_directory, kernels=kernels) as decider:
        decider.submit(WARM_UP_REQUEST).result()
        vision = decider.pipeline.runtime.vision
        assert vision is not None
        for _ in range(3):
            parts = vision.build_prompt_parts([rng.integers(256, size=IMAGE_SHAPE, dtype=np.uint8)], Priority(0, 0))
            start_time = time.perf_counter()
            next(part for part in parts if isinstance(part, MediaChunk)).encode().result()
            durations.append(time.perf_counter() - start_time)
    return median(durations)


def run_llama_bench(program: str, model: Path, threads: int) -> float:
    command = [program, "-m", str(model), "-p", str(SHORT_REQUEST_TOKENS), "-n", "0"]
    command += ["-t", str(threads), "-r", str(PROMPT_COUNT), "-o", "json"]
    return float(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"])


def measure_peak_throughput(kernels: str, threads: int) -> float:
    """Return the peak multiply-adds per second, with `threads` concurrent processes of peak_throughput.cpp."""
    with tempfile.TemporaryDirectory() as directory:
        program, source = Path(directory, "peak_throughput"), Path(__file__).with_name("peak_throughput.cpp")
        flags = ["-std=c++17", "-O2", *build.INSTRUCTION_SETS[kernels], f"-I{build.SOURCE_DIRECTORY}"]
        subprocess.run([*build.get_compiler_command(), *flags, source, "-o", program], check=True)
        processes = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(threads)]
        return sum(float(process.communicate()[0]) for process in processes)


def count_multiply_adds_per_token(model: Path) -> int:
    """Count one multiply-add per weight of the layers' matrices, excluding attention and gated delta net operations."""
    tensors = read_header(model).tensors
    return sum(
        math.prod(tensor.shape)
        for name, tensor in tensors.items()
        if name.startswith("blk.") and len(tensor.shape) == 2
    )


@click.command(help=__doc__)
@click.option(
    "--llama-bench", "llama_bench_path", metavar="PROGRAM", help="Compare with this llama-bench on the same file."
)
@click.option(
    "--size", type=click.Choice(FULL_SIZES), default="0.8b", show_default=True, help="Size of the random-weight model."
)
@click.option("--quant", default="q8_0", show_default=True)
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
@click.option("--best", is_flag=True, help="Measure only the instruction set that the server would select.")
def main(llama_bench_path: str | None, size: str, quant: str, runs: int, best: bool) -> None:
    model_directory = ensure_random_model(size, quant)
    model, threads = resolve_model(model_directory, Settings()).model, backend.count_physical_cores()
    instruction_sets = list_supported_instruction_sets()[: 1 if best else None]
    names = ["llama-bench", "off", *instruction_sets] if llama_bench_path else ["off", *instruction_sets]
    rates: dict[str, list[float]] = {name: [] for name in names}
    image_times: dict[str, list[float]] = {name: [] for name in names}
    peak_rates: dict[str, list[float]] = {name: [] for name in instruction_sets}
    for run in range(runs):
        offset = run % len(names)  # rotate the order between runs
        for name in names[offset:] + names[:offset]:
            if name == "llama-bench":
                rates[name].append(run_llama_bench(str(llama_bench_path), model, threads))
            else:
                rates[name].append(measure_token_rate(model, name, run))
                image_times[name].append(time_vision_encoder(model_directory, name, run))
            if name in instruction_sets:
                peak_rates[name].append(measure_peak_throughput(name, threads))
            print(f"run {run + 1}, {name}: {rates[name][-1]:.0f} tokens/s", file=sys.stderr)

    rows = [["Kernels", "Tokens/s", "Speedup", "Peak (GMAC/s)", "Utilization", "Image (s)", "Speedup"]]
    for name in names:
        rate = median(rates[name])
        row = [name, f"{rate:.0f}", f"{rate / median(rates[names[0]]):.2f}x", "", "", "", ""]
        if name in instruction_sets:
            peak_rate = median(peak_rates[name])
            row[3:5] = f"{peak_rate / 1e9:.0f}", f"{rate * count_multiply_adds_per_token(model) / peak_rate:.0%}"
        if image_times[name]:
            seconds = median(image_times[name])
            row[5:7] = f"{seconds:.2f}", f"{median(image_times['off']) / seconds:.2f}x"
        rows.append(row)
    click.echo(f"{model.name}; {threads} cores; medians of {runs} runs\n\n{format_table(rows)}")


if __name__ == "__main__":
    main()
