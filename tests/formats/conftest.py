import itertools

import pytest

from bench.harness.random_model import rewrite_gguf
from jev_gguf import Decider


@pytest.fixture
def load_with_metadata(llama_dir, tmp_path):
    """Returns a function that loads the random-weight Llama model with GGUF metadata overrides."""
    counter, deciders = itertools.count(), []

    def load_decider(metadata, **settings):
        path = rewrite_gguf(next(llama_dir.glob("*.gguf")), tmp_path / f"{next(counter)}.gguf", metadata)
        deciders.append(Decider(path, threads=1, **{"readout": "letters"} | settings))
        return deciders[-1]

    yield load_decider
    for decider in deciders:
        decider.close()
