import json
import subprocess

import pytest
from click.testing import CliRunner

from jev_gguf.cli import main
from tests.helpers import COMMAND, EDGE_CASE_DIRECTORY, find_free_port, run_cli

STATE = "посылка опоздала"


@pytest.mark.slow
def test_ask_decodes_stdin_in_any_encoding(model_dir):
    def run_ask_command(*flags, data=b""):
        command = [*COMMAND, "ask", "Late?", "--json", "--threads", "1", "-m", model_dir, *flags]
        return json.loads(subprocess.run(command, input=data, capture_output=True, check=True).stdout)

    expected = run_ask_command("-s", STATE)
    assert run_ask_command("-s", "-", data=STATE.encode("utf-16")) == expected
    assert run_ask_command("-s", "-", "--encoding", "koi8-r", data=STATE.encode("koi8-r")) == expected


def test_ask_rejects_unknown_encoding():
    assert "'rot13' is not a text encoding" in run_cli("ask", "Late?", "--encoding", "rot13").stderr


def test_ask_url_matches_local_model(server, decider):
    image, video = EDGE_CASE_DIRECTORY / "disc.png", EDGE_CASE_DIRECTORY / "disc.avi"
    flags = ["-s", STATE, "-i", image, "--video", video, "-o", "a", "-o", "b", "--debias", 2, "--json"]
    result = CliRunner().invoke(main, ["ask", "Which?", "--url", f"{server.url}/v1", *map(str, flags)])
    questions = {"answer": {"type": "choice", "instructions": "Which?", "criteria": ["a", "b"]}}
    expected = decider.decide(STATE, questions, images=[image], videos=[video], debias=2)
    assert json.loads(result.stdout)["answers"] == expected["answers"]


@pytest.mark.parametrize(
    ("arguments", "error_message"),
    [
        ("Late? --url {url} --threads 2", "--threads has no effect with --url"),
        ("Late? --url {url} --model other", "--model has no effect with --url"),
        ("Late? --url {url} --readout names", "readout: must be letters"),
        ("Late? --url {url} --id late", "not both"),
        ("Late? --url {url}/elsewhere", "HTTP 404"),
        ("Late? --url 127.0.0.1:{unused_port}", "is unreachable"),
        ("--url {url} --id late", "serve --questions"),
        ("--id late", "QUESTION is required"),
    ],
)
def test_ask_url_reports_invalid_usage(server, arguments, error_message):
    result = CliRunner().invoke(main, ["ask", *arguments.format(url=server.url, unused_port=find_free_port()).split()])
    assert result.exit_code
    assert error_message in result.stderr
