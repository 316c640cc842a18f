"""`jev-gguf convert`: converts a checkpoint to GGUF files."""

from pathlib import Path
from typing import Any

import click

from jev_gguf.cli.flags.model import format_option, source_options
from jev_gguf.settings import Settings


@click.command("convert")
@click.argument("source")
@click.option(
    "--out", "output_directory", required=True, type=click.Path(path_type=Path), metavar="DIR", help="Output directory."
)
@source_options
@format_option
@click.option("--mmproj", type=click.Choice(["none"]), help="Text only: write no projector.")
def command(source: str, output_directory: Path, **flags: Any) -> None:
    """Convert a checkpoint to a GGUF model and its projector.

    SOURCE is a checkpoint directory or a hub name, of the Qwen3.5, Qwen3, Gemma 4, SmolVLM or Llama family.
    The default quantization is Q8_0, or F16 for SmolVLM-256M-Instruct. Prints the output paths. Never
    overwrites a file.
    """
    from jev_gguf.models import export_model

    for path in export_model(source, output_directory, Settings(**flags)):
        if path:
            click.echo(path)
