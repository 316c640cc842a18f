import json
import shutil

import pytest

from convert.standin import write_checkpoint


class EditableCheckpoint:
    """A per-test, mutable copy of a checkpoint."""

    def __init__(self, directory):
        self.directory = directory

    def edit_json(self, name, mutate):
        content = json.loads((self.directory / name).read_text())
        mutate(content)
        (self.directory / name).write_text(json.dumps(content))

    def edit_tensors(self, mutate, metadata=None):
        """`mutate` receives a dict that maps each tensor name to (dtype, shape, bytes)."""
        tensors = {}
        for path in self.directory.glob("*.safetensors"):
            data = path.read_bytes()
            data_offset = 8 + int.from_bytes(data[:8], "little")
            for name, entry in json.loads(data[8:data_offset]).items():
                if name != "__metadata__":
                    begin, end = entry["data_offsets"]
                    tensors[name] = entry["dtype"], entry["shape"], data[data_offset + begin : data_offset + end]
            path.unlink()
        (self.directory / "model.safetensors.index.json").unlink(missing_ok=True)
        mutate(tensors)
        entries, offset = {"__metadata__": metadata or {}}, 0
        for name, (dtype, shape, data) in tensors.items():
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + len(data)]}
            offset += len(data)
        header = json.dumps(entries).encode()
        body = b"".join(data for _, _, data in tensors.values())
        (self.directory / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + body)


@pytest.fixture(scope="session")
def get_checkpoint(tmp_path_factory):
    """Returns the directory of the random-weight checkpoint of a size, which is written on first use."""
    root = tmp_path_factory.mktemp("random_checkpoints")
    return lambda size: root / size if (root / size).exists() else write_checkpoint(root / size, size)


@pytest.fixture
def copy_checkpoint(get_checkpoint, tmp_path):
    return lambda size="tiny": EditableCheckpoint(shutil.copytree(get_checkpoint(size), tmp_path / size))
