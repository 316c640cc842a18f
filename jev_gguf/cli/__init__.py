"""The `jev-gguf` CLI. Each command module defines one `command`, and imports slow modules inside that function."""

import importlib
import logging
import sys

import click

from jev_gguf.errors import JevError
from jev_gguf.version import __version__

COMMANDS = (
    "serve",
    "ask",
    "batch",
    "eval",
    "calibrate",
    "learn",
    "pull",
    "models",
    "convert",
    "verify",
    "fit",
    "doctor",
    "smoke",
)


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (JevError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="jev-gguf")
def main() -> None:
    """Typed decisions (yes/no, choice, score) about text, JSON, images and video, from GGUF models."""
    log = logging.getLogger("jev_gguf")
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.setLevel(logging.INFO)
