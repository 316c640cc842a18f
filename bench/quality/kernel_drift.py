"""Probability drift for each value of `--kernels`, from the same weights dequantized to F32 on llama.cpp's kernels."""

import math
import tempfile
from pathlib import Path
from statistics import fmean, stdev

import click
import gguf

from bench.harness.random_model import RESULTS_DIRECTORY, ensure_random_model, rewrite_gguf
from bench.harness.report import format_table
from bench.harness.workloads import Body, RequestGenerator
from bench.quality.drift import compute_max_drift, extract_probabilities, split_questions
from bench.speed.kernels import list_supported_instruction_sets
from jev_gguf import Decider
from jev_gguf.models import resolve_model
from jev_gguf.settings import Settings


def dequantize_model(model: Path, output_path: Path) -> Path:
    tensors = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(model).tensors
    }
    return rewrite_gguf(model, output_path, {}, tensors)


def make_requests(state_count: int) -> list[Body]:
    """Generate three single-question requests per state, one of each question type."""
    generator = RequestGenerator("rounding")
    return split_questions([generator.make_text_request(generator.generate_text(20), 3) for _ in range(state_count)])


def compute_probabilities(model: Path, bodies: list[Body], kernels: str) -> list[list[float]]:
    # Set `readout`, the scoring method, because the startup check that selects it could choose differently by kernel.
    with Decider(model, kernels=kernels, mmproj="none", readout="letters") as decider:
        return [extract_probabilities(decider.submit(body).result()) for body in bodies]


@click.command(help=__doc__)
@click.option("--model", help="As passed to `jev-gguf serve`.  [default: the 0.8b random-weight model]")
@click.option("--quant", default="q8_0", show_default=True, help="Quantization of the random-weight model.")
@click.option(
    "--states",
    "state_count",
    type=click.IntRange(1),
    default=40,
    show_default=True,
    help="Number of states, with 3 questions each.",
)
def main(model: str | None, quant: str, state_count: int) -> None:
    model_path = resolve_model(model or ensure_random_model("0.8b", quant), Settings()).model
    bodies = make_requests(state_count)
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RESULTS_DIRECTORY) as directory:
        f32_path = dequantize_model(model_path, Path(directory, model_path.name))
        reference_probabilities = compute_probabilities(f32_path, bodies, "off")
    rows = [["Kernels", "Mean drift", "Standard error", "Max drift"]]
    for kernels in ("off", *list_supported_instruction_sets()):
        pairs = zip(reference_probabilities, compute_probabilities(model_path, bodies, kernels), strict=True)
        drifts = [compute_max_drift(reference, actual) for reference, actual in pairs]
        metrics = fmean(drifts), stdev(drifts) / math.sqrt(len(drifts)), max(drifts)
        rows.append([kernels, *(f"{metric:.4f}" for metric in metrics)])
    click.echo(f"{model_path.name}; {len(bodies)} questions\n\n{format_table(rows)}")


if __name__ == "__main__":
    main()
