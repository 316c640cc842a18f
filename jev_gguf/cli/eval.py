"""`jev-gguf eval`, and the label flags that `calibrate` and `learn` share with it."""

import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jev_gguf.cli.batch import find_explicit_flag, parse_row_options, row_options
from jev_gguf.cli.flags.labels import label_column_option
from jev_gguf.cli.flags.model import FILE, combine_options
from jev_gguf.cli.tables import format_table

if TYPE_CHECKING:
    from jev_gguf.offline.evaluation.collect import EvalResults

source_argument = click.argument("source", metavar="INPUT", type=click.Path(path_type=Path))
label_options = combine_options(
    click.option(
        "--labels",
        "labels_file",
        type=FILE,
        help="A table of labels keyed by `batch` row id, such as scan.pdf#page=1.  [default: the labels in INPUT]",
    ),
    label_column_option,
)


@click.command()
@source_argument
@click.option(
    "--answers", "answers_path", type=FILE, help="Evaluate this output of `batch` instead of loading a model."
)
@click.option("--report", "report_path", type=FILE, help="Also write an HTML report to this file.")
@click.option(
    "--save-thresholds",
    "thresholds_path",
    type=FILE,
    help="Also write the thresholds to this file, for `batch --thresholds`.",
)
@click.option(
    "--error-rate",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.05,
    show_default=True,
    help="The maximum error rate that each question's threshold must achieve.",
)
@click.option("--no-flips", is_flag=True, help="Skip the second pass with reversed options, which halves the work.")
@click.option("--json", "as_json", is_flag=True, help="Print the metrics as JSON.")
@label_options
@row_options
def command(
    source: Path,
    labels_file: Path | None,
    answers_path: Path | None,
    report_path: Path | None,
    thresholds_path: Path | None,
    error_rate: float,
    no_flips: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure accuracy, calibration and option-order bias on labeled rows, and find a review threshold per question.

    INPUT is a JSONL file of requests, each with a `labels` object. With --questions it is a CSV or JSONL file of states
    and labels, or a directory with one subdirectory of images per label. With --labels it is any input of `batch`.
    """
    from jev_gguf.common.files import write_text_atomically
    from jev_gguf.offline.evaluation import report, thresholds
    from jev_gguf.offline.evaluation.batch_results import read_batch_results
    from jev_gguf.offline.evaluation.collect import collect_results
    from jev_gguf.offline.evaluation.labeled_input import open_labeled_input
    from jev_gguf.offline.evaluation.output_files import save_json_with_backup, validate_output_path

    input_options, backend_config = parse_row_options(flags)
    # Only model flags remain in `flags`. The media flags still apply, as they determine which columns are media.
    unused_flag = find_explicit_flag({*flags, "model", "urls"} - {"media_root", "media_hosts"})
    if answers_path and unused_flag:
        raise click.UsageError(f"{unused_flag} has no effect with --answers, which uses no model; remove it")
    if report_path and thresholds_path and report_path.resolve() == thresholds_path.resolve():
        raise click.UsageError("--report and --save-thresholds name the same file; use different paths")
    if report_path:
        validate_output_path(report_path, report.FILE_SIGNATURE)
    if thresholds_path:
        validate_output_path(thresholds_path, thresholds.FILE_SIGNATURE)
    if answers_path:
        results = read_batch_results(source, input_options, answers_path, labels_file)
    else:
        labeled_input = open_labeled_input(source, input_options, labels_file)
        results = collect_results(labeled_input, backend_config, order_flips=not no_flips)

    if as_json:
        click.echo(json.dumps(report.as_json(results, error_rate), indent=2))
    else:
        _print_report(results, error_rate)
    display_name = source.absolute().name
    if report_path:
        write_text_atomically(report_path, report.render_html(results, display_name, error_rate))
        click.echo(f"Wrote {report_path}", err=True)
    if thresholds_path:
        thresholds_file = thresholds.build_thresholds_file(results, display_name, error_rate)
        save_json_with_backup(thresholds_path, thresholds_file.dumps(), "questions")
        click.echo(f"Wrote {thresholds_path}, for `jev-gguf batch --thresholds`", err=True)


def _print_report(results: EvalResults, error_rate: float) -> None:
    from jev_gguf.offline.evaluation import report
    from jev_gguf.offline.evaluation.metrics import compute_metrics

    click.echo(report.format_headline(results))
    for name, value in report.format_metrics(compute_metrics(results.examples, error_rate)).items():
        click.echo(f"  {name:<18}{value:>8}")
    displayed_questions, num_questions = report.build_question_reports(results, error_rate)
    for question in displayed_questions:
        lines = [
            format_table(question.build_option_table(), numeric=True),
            *question.list_warnings(),
            question.format_threshold(),
        ]
        click.echo(f"\n{question.id}: {question.format_accuracy()}\n" + textwrap.indent("\n".join(lines), "  "))
    if num_questions > len(displayed_questions):
        click.echo(
            f"\nThese are the {len(displayed_questions)} most frequent of {num_questions} questions; --json lists all."
        )
