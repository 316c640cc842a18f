"""`jev-gguf verify`: measures drift, the difference between a model's answer probabilities and a reference's."""

from pathlib import Path
from typing import Any

import click

from jev_gguf.cli.flags.model import make_env_option, model_options


@click.command("verify")
@click.argument("model")
@click.option(
    "--against",
    "reference_path",
    required=True,
    type=click.Path(path_type=Path),
    metavar="RECORD|GGUF",
    help="Answers recorded by convert/record.py, or a more precise GGUF of the same model.",
)
@make_env_option(
    "--max-drift",
    type=click.FloatRange(0, 1),
    default=0.1,
    show_default=True,
    help="Fail if any probability differs by more than this.",
)
@model_options
def command(model: str, reference_path: Path, max_drift: float, **flags: Any) -> None:
    """Measure how far MODEL's probabilities drift from a reference's.

    Prints the worst and mean drift and the changed answers for text, images and video. Calibration and debiasing
    are disabled on both sides. With --mmproj none, only the text cases run.
    """
    from jev_gguf.offline.fidelity.drift import has_collapsed, summarize_drift
    from jev_gguf.offline.fidelity.verify import verify_model

    heading, pairs = verify_model(model, reference_path, flags)
    summaries = summarize_drift(pairs)
    click.echo(f"{heading}\n\n{'':5}  questions  worst drift  mean drift  changed answers  worst at")
    for modality, summary in summaries.items():
        click.echo(
            f"{modality:5}  {summary.question_count:9}  {summary.max_drift:11.4f}  {summary.mean_drift:10.4f}  "
            f"{summary.changed_count:15}  {summary.max_drift_question}"
        )
    worst_drift = summaries["all"].max_drift
    if not worst_drift <= max_drift:  # also true for NaN
        collapse_note = " and the answers have collapsed to near uniform" if has_collapsed(pairs) else ""
        raise click.ClickException(
            f"the worst drift, {worst_drift:.4f}, is above --max-drift {max_drift:g}{collapse_note}; "
            "use a larger quantization, and check that both sides have the same weights and format"
        )
