"""The --label-column flag."""

from collections.abc import Sequence

import click

label_column_option = click.option(
    "--label-column",
    "label_columns",
    multiple=True,
    metavar="[QUESTION=]NAME",
    help="The column of a question's labels, which is not sent to the model; repeatable.  [default: the question's id]",
)


def parse_label_columns(values: Sequence[str], question_ids: Sequence[str]) -> dict[str, str]:
    """Parse the --label-column `values` into column names by question id."""
    from jev_gguf.common.names import normalize_name

    columns: dict[str, str] = {}
    for value in values:
        question_id, name = _split_label_column(value, question_ids)
        if not name.strip():
            raise click.UsageError(f"--label-column {value} names no column")
        if question_id in columns:
            raise click.UsageError(f"--label-column is specified twice for {question_id!r}; remove one")
        if normalize_name(name) in map(normalize_name, columns.values()):
            raise click.UsageError(f"--label-column assigns {name!r} to two questions; use one column per question")
        columns[question_id] = name
    return columns


def _split_label_column(value: str, question_ids: Sequence[str]) -> tuple[str, str]:
    """Split QUESTION=NAME. Either part may contain "=", so split after the longest matching question id."""
    if not question_ids:
        raise click.UsageError("--label-column needs --questions; without it, name columns after the questions")
    if matching_ids := [question_id for question_id in question_ids if value.startswith(f"{question_id}=")]:
        question_id = max(matching_ids, key=len)
        return question_id, value.removeprefix(f"{question_id}=")
    if len(question_ids) > 1:
        raise click.UsageError(
            f"--label-column {value} names none of the questions ({', '.join(question_ids[:12])}); "
            f"write it like --label-column {question_ids[0]}=NAME"
        )
    return question_ids[0], value
