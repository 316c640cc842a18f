import pytest

from bench.harness.workloads import WORDS
from convert.standin import write_checkpoint
from jev_gguf.conversion import convert_checkpoint


@pytest.fixture(scope="session")
def word_token_models(tmp_path_factory):
    """A random-weight model in which each benchmark word is a single token, by quantization."""
    directory = tmp_path_factory.mktemp("word-token")
    source = write_checkpoint(directory / "checkpoint", words=WORDS)
    return {quant: convert_checkpoint(source, directory / quant, quant)[0] for quant in ("f32", "q8_0", "q4_k_m")}


@pytest.fixture(scope="session")
def word_token_gemma_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("word-token-gemma")
    source = write_checkpoint(directory / "checkpoint", "tiny-gemma4", words=WORDS)
    return {f"gemma-{quant}": convert_checkpoint(source, directory / quant, quant)[0] for quant in ("f32", "q8_0")}
