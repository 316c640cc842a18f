"""`jev-gguf ask`: answers a question about one input, with a local model or a running server."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from jev_gguf.cli.batch import find_explicit_flag
from jev_gguf.cli.flags.model import encoding_option, make_env_option, model_options

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
BAR_WIDTH = 30
_QUERY_FLAGS = ("debias", "debias_margin", "readout")  # model flags that are sent as URL query parameters with --url


@click.command()
@click.argument("question", required=False)
@make_env_option("--model", "-m", help="The model to load, as for `serve`.  [default: OneJev 1.6 0.8B]")
@click.option("--url", metavar="URL", help="Send the request to a running server instead of loading a model.")
@make_env_option("--api-key", metavar="KEY", help="The server's API key.")
@click.option(
    "--id", "question_ids", multiple=True, help="With --url, the id of a question defined on the server; repeatable."
)
@click.option("--state", "-s", help="The input text; - reads it from standard input.")
@click.option("--image", "-i", "images", multiple=True, type=EXISTING_FILE, help="An input image; repeatable.")
@click.option("--video", "videos", multiple=True, type=EXISTING_FILE, help="An input video file; repeatable.")
@click.option("--option", "-o", "options", multiple=True, help="An option of a choice question; repeatable.")
@click.option("--level", "-l", "levels", multiple=True, help="A level of a score question, lowest first; repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print the /v1/systemone response.")
@encoding_option
@model_options
def command(
    question: str | None,
    url: str | None,
    api_key: str | None,
    question_ids: tuple[str, ...],
    state: str | None,
    images: tuple[Path, ...],
    videos: tuple[Path, ...],
    options: tuple[str, ...],
    levels: tuple[str, ...],
    as_json: bool,
    encoding: str | None,
    **flags: Any,
) -> None:
    """Answer one question. Without --option or --level, it is a yes/no question.

    With --url and no QUESTION, answer the questions defined on the server: those selected by --id, or all of them.

    \b
    jev-gguf ask "What is this about?" -s "I was charged twice." -o billing -o delivery
    """
    if url and (unused_flag := find_explicit_flag(flags.keys() - _QUERY_FLAGS)):
        raise click.UsageError(f"{unused_flag} has no effect with --url; pass it to `jev-gguf serve`")
    if question is None and (not url or options or levels):
        raise click.UsageError("QUESTION is required, except with --url and without --option or --level.")
    if question is not None and question_ids:
        raise click.UsageError("Pass QUESTION or --id, not both.")
    questions = {} if question is None else _build_questions(question, options, levels)
    if state == "-":
        state = _read_stdin(encoding)
    result: Mapping[str, Any]
    if url:
        from jev_gguf.media.video.sampler import DEFAULT_FRAME_COUNT
        from jev_gguf.offline.backends.remote import post_decision

        body: dict[str, Any] = {"state": state, "images": [path.read_bytes() for path in images]}
        body["videos"] = [{"data": path, "num_frames": DEFAULT_FRAME_COUNT} for path in videos]
        if questions or question_ids:
            body["questions"] = questions or list(question_ids)
        get_source = click.get_current_context().get_parameter_source
        query = {name: str(flags[name]) for name in _QUERY_FLAGS if get_source(name) is not ParameterSource.DEFAULT}
        result = post_decision(url, api_key, body, query)
    else:
        from jev_gguf.decider.decider import Decider

        with Decider(**flags) as decider:
            result = decider.decide(state, questions, images=list(images), videos=list(videos))
    for warning in result.get("x_warnings", ()):
        click.echo(warning, err=True)
    if as_json:
        click.echo(json.dumps(result, indent=2, ensure_ascii=False))
    elif questions:
        click.echo(_format_bar_chart(result["answers"]["answer"]))
    else:
        charts = (f"{question_id}\n{_format_bar_chart(answer)}" for question_id, answer in result["answers"].items())
        click.echo("\n\n".join(charts))


def _build_questions(question: str, options: tuple[str, ...], levels: tuple[str, ...]) -> dict[str, Any]:
    from jev_gguf.schema.request import parse_questions

    if options and levels:
        raise click.UsageError("Pass --option for a choice or --level for a score, not both.")
    question_type = "choice" if options else "score" if levels else "noul"  # "noul" is the API's yes/no type
    questions = {
        "answer": {"type": question_type, "instructions": question, "criteria": list(options or levels) or None}
    }
    parse_questions(questions)  # validate before loading the model
    return questions


def _read_stdin(encoding: str | None) -> str:
    from jev_gguf.common.encoding import detect_encoding

    data = sys.stdin.buffer.read()
    try:
        return data.decode(encoding or detect_encoding(data.splitlines(keepends=True)))
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        error_message = f"standard input, line {line_number}: the text is not {error.encoding.upper()}"
        raise click.ClickException(f"{error_message}; set --encoding") from None


def _format_bar_chart(answer: Mapping[str, Any]) -> str:
    if answer["type"] == "noul":
        rows = [("yes", answer["noul"]), ("no", 1 - answer["noul"])]
    elif answer["type"] == "choice":
        rows = list(answer["probabilities"].items())
    else:
        rows = [
            (f"{level} {answer['legend'][level]}", probability)
            for level, probability in answer["probabilities"].items()
        ]
    name_width = max(len(name) for name, _ in rows)
    max_probability = max(probability for _, probability in rows)
    filled_char, empty_char = "█░" if (sys.stdout.encoding or "").lower().startswith("utf") else "#."
    lines = []
    for name, probability in rows:
        bar = (filled_char * round(probability * BAR_WIDTH)).ljust(BAR_WIDTH, empty_char)
        lines.append(
            click.style(f"{name:<{name_width}}  {bar} {probability:6.1%}", bold=probability == max_probability)
        )
    if summary := [f"{field} {answer[field]:.2f}" for field in ("score", "confidence") if field in answer]:
        lines.append(", ".join(summary))
    return "\n".join(lines)
