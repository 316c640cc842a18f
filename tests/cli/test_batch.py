import pytest
from click.testing import CliRunner

from jev_gguf.cli import main
from tests.helpers import find_free_port


@pytest.mark.parametrize("flag", ["--retry-timeout", "--patience"])
def test_batch_accepts_both_spellings_of_retry_timeout(tmp_path, flag):
    (input_path := tmp_path / "in.jsonl").write_text('{"state": "a", "questions": {"q": {"type": "noul"}}}')
    arguments = [input_path, "--out", tmp_path / "out.jsonl", "--url", f"127.0.0.1:{find_free_port()}", flag, 0.25]
    result = CliRunner().invoke(main, ["batch", *map(str, arguments)])
    assert result.exit_code == 1
    assert "no server responded within --retry-timeout=0.25 s" in result.stderr


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "all"])
def test_batch_rejects_invalid_debias(value):
    result = CliRunner().invoke(main, ["batch", "in.jsonl", "--out", "out.jsonl", "--debias", value])
    assert result.exit_code == 2
    assert f"'--debias': must be an integer of at least 1, or 'full', not {value!r}" in result.stderr
