import gguf
import huggingface_hub.constants
import pytest

from tests.models.hub import MockHub, read_files


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty cache, isolated from the developer's tokens and downloads."""
    monkeypatch.setenv("JEV_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "MODELSCOPE_API_TOKEN", "MODELSCOPE_PREFER_AI_SITE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "hf" / "token"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    server = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.url)
    monkeypatch.setattr("jev_gguf.models.hubs.transfer.RETRY_DELAYS_S", (0, 0, 0))
    yield server
    server.shut_down()


@pytest.fixture(scope="session")
def checkpoint_files(checkpoint):
    return read_files(checkpoint) | {"README.md": b"A model card.", "onnx/model.onnx": b"unused"}


@pytest.fixture(scope="session")
def community_directory(model_file, projector_file, write_community_gguf, tmp_path_factory):
    """The random-weight model in the layout of community OneJev files: no `jev.*` keys, and a missing MTP layer."""
    directory = tmp_path_factory.mktemp("community")
    layer_count = gguf.GGUFReader(model_file).fields["qwen35.block_count"].contents()
    header = {
        "qwen35.block_count": layer_count + 1,
        "qwen35.nextn_predict_layers": 1,
        "general.name": "Checkpoint 1200",
    }
    write_community_gguf(model_file, directory / "OneJev1.6-0.8B.Q8_0.gguf", header)
    write_community_gguf(projector_file, directory / "OneJev1.6-0.8B.mmproj-f16.gguf", {})
    return directory


@pytest.fixture(scope="session")
def published_files(community_directory):
    """The files of a community GGUF repository. Only the default quant and projector are valid GGUF files."""
    other_quants = ("Q2_K", "Q4_K_M", "IQ4_XS", "f16", "mmproj-Q8_0")
    return read_files(community_directory) | {f"OneJev1.6-0.8B.{quant}.gguf": b"unused" for quant in other_quants}
