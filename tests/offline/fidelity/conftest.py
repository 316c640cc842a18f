import pytest

from convert.standin import write_checkpoint
from jev_gguf.conversion import convert_checkpoint
from tests.helpers import DATA_DIRECTORY


@pytest.fixture(scope="session")
def records_directory():
    """Reference answers of transformers for the random-weight models. To regenerate: docs/contributing.md."""
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def convert_model(tmp_path_factory):
    """A memoized function that returns the GGUF path of a random-weight model with this size and quant."""
    root, model_paths = tmp_path_factory.mktemp("converted"), {}

    def get_model_path(size, quant):
        if (size, quant) not in model_paths:
            checkpoint_directory = write_checkpoint(root / size, size)
            model_paths[size, quant] = convert_checkpoint(checkpoint_directory, root / f"{size}-{quant}", quant)[0]
        return model_paths[size, quant]

    return get_model_path
