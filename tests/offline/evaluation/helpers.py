"""In-process invocation of the command line."""

from click.testing import CliRunner

from jev_gguf.cli import main


def invoke_cli(command, expected_exit_code=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result
