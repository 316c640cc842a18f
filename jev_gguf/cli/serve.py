"""`jev-gguf serve`."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from jev_gguf.api.launch import bind_socket, serve_model
from jev_gguf.cli.flags.model import DEFAULTS, FILE, POSITIVE_INT, make_env_option, model_options
from jev_gguf.workers.devices import CPU, parse_devices, set_visible_devices


def parse_origin(text: str) -> str:
    """Normalize an origin to the form that a browser sends, since origins are compared exactly."""
    if text == "*":
        return text
    parts = urlsplit(text.lower())
    if not parts.scheme or not parts.netloc or parts.path.strip("/") or "*" in text:
        raise click.BadParameter(
            f"{text!r} is not an origin; write it like https://example.com or http://localhost:5173"
        )
    default_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.removesuffix(default_port)}"


@click.command()
@click.argument("model", required=False, envvar="JEV_MODEL")
@click.option("--model", "-m", "model_flag", metavar="MODEL", help="An alternative to the MODEL argument.")
@make_env_option("--host", default="127.0.0.1", show_default=True)
@make_env_option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True)
@make_env_option(
    "--api-key", help="Require this Bearer key. Prefer JEV_API_KEY, which is not visible in the process list."
)
@make_env_option(
    "--allow-origin", "origins", type=parse_origin, multiple=True, metavar="URL|*", help="Allow CORS from this origin."
)
@make_env_option(
    "--max-queue",
    type=POSITIVE_INT,
    default=DEFAULTS.max_queue,
    show_default=True,
    help="Requests beyond this queue length get HTTP 429.",
)
@make_env_option("--devices", metavar="LIST", help="GPUs by nvidia-smi index, or cpu. Starts one worker per device.")
@make_env_option(
    "--questions", "questions_file", type=FILE, help="A file of questions that requests can reference by id."
)
@model_options
def command(
    model: str | None,
    model_flag: str | None,
    host: str,
    port: int,
    api_key: str | None,
    origins: tuple[str, ...],
    devices: str | None,
    questions_file: Path | None,
    **flags: Any,
) -> None:
    """Serve a model over HTTP.

    MODEL is a name such as OneJev1.6:4b, a hub repository, a GGUF file or a directory.
    """
    if model_flag and click.get_current_context().get_parameter_source("model") is ParameterSource.COMMANDLINE:
        raise click.UsageError("Pass MODEL or --model, not both.")
    model = model_flag or model
    questions = {}
    if questions_file:
        from jev_gguf.api.questions_file import load_questions

        questions = load_questions(questions_file)
    listener = bind_socket(host, port)
    device_list = parse_devices(devices)
    if len(device_list) > 1:
        from jev_gguf.workers.pool import run_pool

        run_pool(listener, device_list, model, api_key, flags, questions, origins)
    else:
        set_visible_devices(devices)
        if device_list == [CPU]:
            flags["gpu_layers"] = 0
        serve_model(listener, model, api_key, flags, questions, origins)
