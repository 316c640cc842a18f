"""`jev-gguf pull`."""

import logging
from typing import Any

import click

from jev_gguf.cli.flags.model import format_option, source_options
from jev_gguf.errors import ModelError
from jev_gguf.settings import Settings

log = logging.getLogger(__name__)


@click.command("pull")
@click.argument("model", required=False)
@source_options
@format_option
@click.option("--mmproj", type=click.Choice(["none"]), help="Text only: do not require a projector.")
def command(model: str | None, **flags: Any) -> None:
    """Download or update MODEL, and print the paths of its GGUF files.

    A checkpoint is also converted to GGUF. Loading the model afterwards needs no network.
    """
    from jev_gguf.formats.detection.detect import detect_format
    from jev_gguf.gguf_header import read_header
    from jev_gguf.models import resolve_model
    from jev_gguf.models.sidecars import collect_model_names, find_sidecar_files

    settings = Settings(**flags)
    files = resolve_model(model, settings, refresh=True)
    header = read_header(files.model)
    try:
        detect_format(header, collect_model_names(header), find_sidecar_files(header), settings.format)
    except ModelError as error:  # the download succeeded, and `serve --format` may still be able to use the files
        log.warning("Fetched, but it cannot be served with these settings: %s.", error)
    click.echo(files.model)
    if files.mmproj:
        click.echo(files.mmproj)
