"""`jev-gguf smoke`."""

import click

from jev_gguf.cli.flags.model import make_env_option


@click.command()
@click.argument("url")
@make_env_option("--api-key", help="The server's API key, if it requires one.")
@click.option("--timeout", "timeout_s", type=float, default=300, show_default=True, help="Seconds per check.")
def command(url: str, api_key: str | None, timeout_s: float) -> None:
    """Check a running server: each question type, media, an invalid request, and timings.

    URL is the base URL, without /v1. It may include a path prefix, such as llama-swap's /upstream/NAME.
    """
    from jev_gguf.cli.smoke_client import run_checks

    failure_count = 0
    for result in run_checks(url, api_key, timeout_s):
        failure_count += result.status == "FAIL"
        status = click.style(f"{result.status:<4}", fg={"ok": "green", "FAIL": "red"}.get(result.status))
        click.echo(f"{status}  {result.name:<8} {result.seconds * 1000:7.0f} ms  {result.detail}")
    if failure_count:
        raise click.ClickException(f"{failure_count} of the checks failed")
