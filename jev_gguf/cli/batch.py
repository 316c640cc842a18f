"""`jev-gguf batch`, and the input and backend flags that `eval`, `calibrate` and `learn` share with it."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from jev_gguf.cli.flags.labels import label_column_option, parse_label_columns
from jev_gguf.cli.flags.model import (
    FILE,
    POSITIVE_INT,
    combine_options,
    encoding_option,
    make_env_option,
    model_options,
)
from jev_gguf.cli.flags.windows import parse_windowing, window_options

if TYPE_CHECKING:
    from jev_gguf.offline.backends.base import BackendConfig
    from jev_gguf.offline.batch.combine import CombineRule
    from jev_gguf.offline.batch.review import Reviewer
    from jev_gguf.offline.inputs.rows import InputOptions

row_options = combine_options(
    click.option("--questions", type=FILE, help="A JSON or YAML file of questions to answer for every row."),
    click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="NAME",
        help="The column that contains the state (the input text); repeatable.  [default: state or text]",
    ),
    click.option("--id-column", metavar="NAME", help="The column of row ids.  [default: id, or the row number]"),
    click.option(
        "--media-column",
        "media_columns",
        multiple=True,
        metavar="NAME",
        help="A column of image or video paths or URLs; repeatable.  [default: images or videos]",
    ),
    click.option(
        "--header-line", type=POSITIVE_INT, metavar="N", help="The line number of the header.  [default: detected]"
    ),
    click.option("--sheet", metavar="NAME", help="The sheet to read, if the workbook has several."),
    click.option("--as-text", is_flag=True, help="Read the text layer of PDFs, and a text file as one document."),
    encoding_option,
    make_env_option("--model", metavar="MODEL", help="The model to load, as for `serve`."),
    click.option("--url", "urls", multiple=True, metavar="URL", help="Use a running server; repeatable."),
    make_env_option("--api-key", metavar="KEY", help="The servers' API key."),
    click.option(
        "--concurrency",
        type=click.IntRange(1, 256),
        default=8,
        show_default=True,
        help="Concurrent requests per server.",
    ),
    click.option(
        "--retry-timeout",
        "--patience",
        "retry_timeout_s",
        type=click.FloatRange(min=0),
        default=120,
        show_default=True,
        metavar="SECONDS",
        help="How long to retry while no server responds.",
    ),
    model_options,
)


def parse_row_options(flags: dict[str, Any]) -> tuple[InputOptions, BackendConfig]:
    """Pop the values of `row_options` from `flags`, leaving the model flags. Return the input and backend options."""
    from jev_gguf.api.questions_file import load_questions
    from jev_gguf.offline.backends.base import BackendConfig
    from jev_gguf.offline.inputs.rows import InputOptions

    context = click.get_current_context()
    questions_file = flags.pop("questions")
    questions = load_questions(questions_file) if questions_file else None
    input_options = InputOptions(
        questions=questions,
        columns=flags.pop("columns"),
        id_column=flags.pop("id_column"),
        media_columns=flags.pop("media_columns"),
        media_allowed=bool(flags["media_root"] or flags["media_hosts"]),
        media_root=Path(flags["media_root"]) if flags["media_root"] and not flags["urls"] else None,
        keep=flags.pop("keep", ()),
        keep_text=flags.pop("keep_text", False),
        header_line=flags.pop("header_line"),
        sheet=flags.pop("sheet"),
        as_text=flags.pop("as_text"),
        windows=parse_windowing(flags),
        excluded_files=tuple(
            value for name, value in context.params.items() if isinstance(value, Path) and name != "source"
        ),
        encoding=flags.pop("encoding"),
        label_columns=parse_label_columns(flags.pop("label_columns"), list(questions or ())),
    )

    urls, api_key, concurrency, retry_timeout_s = map(flags.pop, ("urls", "api_key", "concurrency", "retry_timeout_s"))
    debias = None if context.get_parameter_source("debias") is ParameterSource.DEFAULT else flags["debias"]
    if not urls:
        from jev_gguf.offline.backends.local import open_local_backend

        model = flags.pop("model")
        return input_options, BackendConfig(lambda: open_local_backend(model, **flags), concurrency, debias)

    from jev_gguf.offline.backends.remote import RemoteBackend

    if unused_flag := find_explicit_flag(flags.keys() - {"debias"}):
        raise click.UsageError(f"{unused_flag} has no effect with --url; pass it to `jev-gguf serve`")
    return input_options, BackendConfig(
        lambda: RemoteBackend(urls, api_key=api_key, retry_timeout_s=retry_timeout_s), concurrency * len(urls), debias
    )


def find_explicit_flag(names: Collection[str]) -> str | None:
    """Return the flag of the first parameter in `names` that was set on the command line, or None."""
    context = click.get_current_context()
    explicit_names = [name for name in names if context.get_parameter_source(name) is ParameterSource.COMMANDLINE]
    return next((parameter.opts[0] for parameter in context.command.params if parameter.name in explicit_names), None)


def _create_reviewer(thresholds: str) -> Reviewer:
    """Parse the value of --thresholds: a probability, or the path of a thresholds file."""
    from jev_gguf.offline.batch.review import Reviewer, ThresholdsFile

    with suppress(ValueError):
        if 0 <= float(thresholds) <= 1:
            return Reviewer(float(thresholds))
    if not Path(thresholds).is_file():
        raise click.UsageError(
            f"--thresholds {thresholds} is neither a file nor a probability from 0 to 1, such as 0.9"
        )
    return Reviewer(ThresholdsFile.load(Path(thresholds)))


@click.command()
@click.argument("source", metavar="INPUT", type=click.Path(path_type=Path))
@click.option(
    "--out", "output_path", type=FILE, required=True, help="The output file: .xlsx, .csv, or JSONL for other suffixes."
)
@label_column_option
@click.option(
    "--thresholds",
    metavar="FILE|P",
    help="Mark rows for review, using a file from `eval --save-thresholds` or one minimum top probability.",
)
@click.option("--update", is_flag=True, help="Reuse the answers in --out; compute only new, changed or failed ones.")
@click.option("--allow-loss", is_flag=True, help="Allow --update to remove most answers, or replace any with errors.")
@click.option("--keep", multiple=True, metavar="NAME", help="A column to copy to the output; repeatable.")
@click.option("--keep-text", is_flag=True, help="Copy the text of each row or window to the output.")
@window_options
@click.option(
    "--combine", type=click.Choice(["any", "mean"]), help="Write one row for all the windows or pages of a file."
)
@row_options
def command(
    source: Path,
    output_path: Path,
    thresholds: str | None,
    update: bool,
    allow_loss: bool,
    combine: CombineRule | None,
    **flags: Any,
) -> None:
    """Answer questions for every row of a file, or every text, image, video and PDF page in a directory.

    INPUT is a JSONL file of requests or, with --questions, a CSV, Excel or JSONL file of states, a directory, or one
    document, image, video or PDF. If the run is interrupted, the same command resumes it.
    """
    from jev_gguf.offline.batch.run import run_batch

    input_options, backend_config = parse_row_options(flags)
    reviewer = None if thresholds is None else _create_reviewer(thresholds)
    row_count, error_count = run_batch(
        source,
        input_options,
        output_path,
        backend_config,
        reviewer,
        combine=combine,
        updating=update,
        allow_loss=allow_loss,
    )
    if error_count == row_count:
        raise click.ClickException(f"no row could be answered; the errors are in {output_path}")
    click.echo(
        f"{output_path} has {row_count} rows: {row_count - error_count} answered, {error_count} with an error", err=True
    )


# --cache defaults to 0 for `batch`. Rows rarely repeat a state, and concurrent rows already share their common prefix,
# so the prefix cache would only waste memory.
for _parameter in command.params:
    if isinstance(_parameter, click.Option) and _parameter.name == "cache_bytes":
        _parameter.default = 0
        _parameter.help = "Host memory for the prefix cache, which helps if rows repeat a long state.  [default: 0]"
