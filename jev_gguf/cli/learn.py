"""`jev-gguf learn`: fits linear probes on labeled rows, and merges them into the output file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from jev_gguf.cli.batch import parse_row_options, row_options
from jev_gguf.cli.eval import label_options, source_argument
from jev_gguf.cli.flags.model import FILE


@click.command()
@source_argument
@click.option("--out", "output_path", type=FILE, default="learned.json", show_default=True, help="The output file.")
@label_options
@row_options
def command(source: Path, labels_file: Path | None, output_path: Path, **flags: Any) -> None:
    """Fit a linear probe for each question on labeled rows, for `--calibration`.

    INPUT is as for `eval`. Ten rows per option is a good start. Use the model and quantization that you will serve.
    """
    from jev_gguf.common.files import create_backup, write_text_atomically
    from jev_gguf.common.versioned_json import read_versioned_json
    from jev_gguf.offline.evaluation import report
    from jev_gguf.offline.evaluation.collect import collect_results
    from jev_gguf.offline.evaluation.labeled_input import open_labeled_input
    from jev_gguf.offline.evaluation.output_files import validate_output_path
    from jev_gguf.offline.fitting import model_selection, summary
    from jev_gguf.schema.learned import KIND, VERSION, LinearProbes

    is_remote = bool(flags["urls"])
    input_options, backend_config = parse_row_options(flags | ({} if is_remote else {"hidden_states": True}))
    validate_output_path(output_path, signature=f'"kind": "{KIND}"')
    previous_probes = None
    if output_path.exists() and output_path.stat().st_size:
        stored_json = read_versioned_json(output_path, KIND, VERSION, "move the file or choose another --out")
        previous_probes = LinearProbes.parse(stored_json, str(output_path))
    if backend_config.debias not in (None, 1):
        click.echo("A learned question uses a single option order, so --debias is ignored.", err=True)
    results = collect_results(
        open_labeled_input(source, input_options, labels_file),
        replace(backend_config, debias=1),
        order_flips=False,
        fixed_option_order=True,
    )
    if any(example.learned for example in results.examples):
        raise click.ClickException("the model already answers from a learned file; remove it from --calibration")

    fit_results = model_selection.fit_questions(results.examples)
    fitted_probes = tuple(fit_result.probe for fit_result in fit_results if fit_result.probe)
    click.echo("\n".join([report.format_headline(results), *summary.iter_summary_lines(fit_results)]))
    if results.examples[0].hidden_state is None:
        reason = (
            "A server does not send it; use --model" if is_remote else "llama.cpp provides none for this architecture"
        )
        click.echo(f"The hidden state, which is usually the most accurate feature, was not tried. {reason}.")
    if previous_probes and not fitted_probes:
        click.echo(f"Nothing was learned, so {output_path} was not modified.")
        return

    new_probes = LinearProbes(results.model, results.model_id, fitted_probes, results.vision_id)
    merged_probes = new_probes.merge_previous(previous_probes) if previous_probes else new_probes
    if merged_probes is None:
        create_backup(output_path, "contains other questions, which were learned on another model")
    write_text_atomically(output_path, (merged_probes or new_probes).dumps(source=source.name))
    if merged_probes and len(merged_probes.probes) > len(fitted_probes):
        click.echo(f"Other questions retained in {output_path}: {len(merged_probes.probes) - len(fitted_probes)}.")
    if fitted_probes:
        click.echo(
            f"Wrote {output_path}, with {len(fitted_probes)} of {len(fit_results)} questions. "
            f"To use it: --calibration {output_path}"
        )
    else:
        click.echo(f"Wrote {output_path}, which changes no answer.")
