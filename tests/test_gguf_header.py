import random
import struct

import gguf
import pytest

from jev_gguf import ModelError
from jev_gguf.gguf_header import GGML_BLOCK_SIZES, read_header


def test_header_matches_gguf_package(model_file):
    header, reader = read_header(model_file), gguf.GGUFReader(model_file)
    assert header.architecture == "qwen35"
    assert header.fields == {name: reader.fields[name].contents() for name in header.fields}
    omitted_fields = {name for name in reader.fields if name not in header.fields and not name.startswith("GGUF.")}
    assert omitted_fields <= {f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "merges")}
    actual_tensors = {
        name: (tensor.shape, tensor.type, tensor.offset, tensor.nbytes) for name, tensor in header.tensors.items()
    }
    expected_tensors = {
        tensor.name: (tuple(tensor.shape), tensor.tensor_type, tensor.data_offset, tensor.n_bytes)
        for tensor in reader.tensors
    }
    assert actual_tensors == expected_tensors


def test_block_sizes_match_gguf_package():
    expected = {ggml_type: size for ggml_type, size in gguf.GGML_QUANT_SIZES.items() if ggml_type.name != "Q8_1"}
    assert {ggml_type: GGML_BLOCK_SIZES[ggml_type] for ggml_type in expected} == expected


def test_read_header_merges_all_shards_from_any_shard(model_file, write_community_gguf, tmp_path):
    write_community_gguf(model_file, tmp_path / "m.gguf", {}, split_max_tensors=20)
    first, second, *_ = sorted(tmp_path.glob("*.gguf"))
    header = read_header(second)
    assert header.path == first
    assert header.tensors.keys() == read_header(model_file).tensors.keys()
    second.unlink()
    with pytest.raises(ModelError, match=f"{second.name} does not exist"):
        read_header(first)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF" + struct.pack("<I", 4), "GGUF version 4"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 2**63, 2**63), "truncated"),
    ],
)
def test_read_header_rejects_invalid_file(content, message, tmp_path):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_header(tmp_path / "m.gguf")


def test_read_header_raises_model_error_on_random_corruption(model_file, tmp_path):
    header_bytes = model_file.read_bytes()[: min(tensor.offset for tensor in read_header(model_file).tensors.values())]
    rng = random.Random(0)
    for attempt in range(300):
        corrupted = bytearray(header_bytes[: rng.choice([len(header_bytes), rng.randrange(1, len(header_bytes))])])
        corrupted[rng.randrange(len(corrupted))] = rng.randrange(256)
        (path := tmp_path / f"{attempt}.gguf").write_bytes(corrupted)
        with pytest.raises(ModelError):
            read_header(path)
