"""`jev-gguf calibrate`: fits temperature scaling, and optionally label priors, on labeled rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from jev_gguf.cli.batch import parse_row_options, row_options
from jev_gguf.cli.eval import label_options, source_argument
from jev_gguf.cli.flags.model import FILE
from jev_gguf.settings import Debias


@click.command()
@source_argument
@click.option("--out", "output_path", type=FILE, default="calibration.json", show_default=True, help="The output file.")
@click.option("--prior", is_flag=True, help="Also fit a label prior for each question that occurs in many rows.")
@label_options
@row_options
def command(source: Path, labels_file: Path | None, output_path: Path, prior: bool, **flags: Any) -> None:
    """Fit temperatures on labeled rows, for `serve --calibration`.

    INPUT is as for `eval`. Use the model, quantization and --debias that you will serve.
    """
    from jev_gguf.offline.evaluation import report
    from jev_gguf.offline.evaluation.collect import collect_results
    from jev_gguf.offline.evaluation.labeled_input import open_labeled_input
    from jev_gguf.offline.evaluation.metrics import compute_metrics
    from jev_gguf.offline.evaluation.output_files import save_json_with_backup, validate_output_path
    from jev_gguf.offline.fitting import temperatures
    from jev_gguf.schema.calibration import FittedOn

    input_options, backend_config = parse_row_options(flags)
    _validate_debias(backend_config.debias or 1)
    validate_output_path(output_path, signature='"source": "jev-gguf calibrate')
    results = collect_results(
        open_labeled_input(source, input_options, labels_file),
        backend_config,
        order_flips=False,
        validate_debias=_validate_debias,
    )
    metrics_before = compute_metrics(results.examples)
    metrics_after = compute_metrics(temperatures.cross_validate(results.examples, priors=prior))
    calibration = temperatures.fit_calibration(results.examples, priors=prior)
    calibration = replace(
        calibration, fitted_on=FittedOn(results.model, results.model_id, results.debias, results.vision_id)
    )
    text = calibration.dumps(source=f"jev-gguf calibrate on {source.name}; {report.format_headline(results)}")
    save_json_with_backup(output_path, text, "temperatures", "x_priors")

    click.echo(report.format_headline(results))
    click.echo(f"  {'':<18}{'before':>8}{'after':>8}  ({temperatures.FOLD_COUNT}-fold cross-validation)")
    values_before, values_after = report.format_metrics(metrics_before), report.format_metrics(metrics_after)
    for (name, value_before), value_after in zip(values_before.items(), values_after.values(), strict=True):
        click.echo(f"  {name:<18}{value_before:>8}{value_after:>8}")
    temperature_list = ", ".join(f"{name} {value:g}" for name, value in calibration.temperatures.items())
    prior_summary = f"; questions with a prior: {len(calibration.priors)}" if prior else ""
    click.echo(f"Wrote {output_path}, fitted on all rows. Temperatures: {temperature_list or 'none'}{prior_summary}")
    question_types = {example.question.type for example in results.examples}
    if unfitted_types := sorted(question_types - set(calibration.temperatures)):
        click.echo(f"Too few answers to fit {' or '.join(unfitted_types)}; the temperature remains 1.")
    if metrics_after.log_loss >= metrics_before.log_loss:
        click.echo(
            "The calibration does not lower the log loss on held-out rows; label more rows, or serve without it."
        )
    else:
        click.echo(f"To use it, pass that file to `jev-gguf serve --debias {results.debias} --calibration`.")


def _validate_debias(debias: Debias) -> None:
    if debias not in (1, "full"):
        raise click.UsageError(
            f"--debias {debias}, set here or as the server's default, applies the temperature to each rotation, "
            "which the fit does not model; calibrate and serve with --debias 1 or full"
        )
