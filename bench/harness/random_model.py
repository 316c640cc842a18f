"""The benchmark model: OneJev's architecture with random weights, and a GGUF copy with metadata for llama-server."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
from numpy.typing import NDArray

from bench.harness.workloads import WORDS
from convert.standin import write_checkpoint
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.formats.onejev import SYSTEM_PROMPT

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
# OneJev's prompt format as a llama-server template, so that jev-gguf and llama-server compute the same tokens.
# It supports text states and up to 26 options.
LLAMA_SERVER_TEMPLATE = (
    "<|im_start|>system\n" + SYSTEM_PROMPT + "<|im_end|>\n<|im_start|>user\n"
    "{% set letters = 'ABCDEFGHIJKLMNOPQRSTUVWXYZ' %}"
    "{{ '<state>\\n' }}{% for image in images %}{{ image }}{% endfor %}{{ state }}{{ '\\n</state>\\n\\n' }}"
    "{{ 'Rate the state: ' if type == 'score' else 'Question: ' }}{{ instructions }}{{ '\\n\\nOptions:' }}"
    "{% for o in options %}{{ '\\n' + letters[loop.index0] + '. ' }}"
    "{% if type == 'noul' and o.key == 'true' %}yes: {{ o.description or 'the statement is true / the answer is yes' }}"
    "{% elif type == 'noul' %}no: {{ o.description or 'the statement is false / the answer is no' }}"
    "{% else %}{{ 'level ' if type == 'score' else '' }}{{ o.key }}"
    "{% if o.description %}: {{ o.description }}{% endif %}{% endif %}{% endfor %}"
    "{{ '\\n\\nAnswer with one letter: ' }}"
    "{% for o in options %}{{ letters[loop.index0] + ('.' if loop.last else ', ') }}{% endfor %}"
    "{{ '<|im_end|>\\n<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}"
)


def ensure_random_model(size: str = "0.8b", quant: str = "q8_0") -> Path:
    """Return the directory of the converted random-weight model, generating it on first use."""
    output_directory = RESULTS_DIRECTORY / f"standin-{size}-{quant.lower()}"
    if not any("mmproj" not in path.name for path in output_directory.glob("*.gguf")):
        RESULTS_DIRECTORY.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=RESULTS_DIRECTORY) as directory:
            checkpoint_directory = write_checkpoint(Path(directory), size, words=WORDS)
            convert_checkpoint(checkpoint_directory, output_directory, quant, name=f"standin-{size}")
    return output_directory


def ensure_llama_server_copy(model: Path) -> Path:
    """Return a cached copy of `model` with the `decision.type` and prompt template metadata that llama-server needs."""
    output_path = RESULTS_DIRECTORY / "peer" / f"{model.stat().st_mtime_ns}-{model.name}"
    if not output_path.exists():
        output_path.parent.mkdir(parents=True, exist_ok=True)
        metadata = {"{arch}.decision.type": "openjev", "tokenizer.chat_template.systemone": LLAMA_SERVER_TEMPLATE}
        rewrite_gguf(model, output_path.with_suffix(".part"), metadata).rename(output_path)
    return output_path


def rewrite_gguf(
    source_path: Path,
    output_path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, NDArray[Any] | None] | None = None,
    **writer_options: Any,
) -> Path:
    """Copy a GGUF file, setting the entries of `metadata` and `tensors`.

    A value of None removes the entry. `{arch}` in a metadata key is replaced by the architecture name.
    """
    reader = gguf.GGUFReader(source_path)
    source_arch = reader.fields["general.architecture"].contents()
    arch = metadata.get("general.architecture", source_arch)
    metadata = {key.format(arch=arch): value for key, value in metadata.items() if key != "general.architecture"}
    writer = gguf.GGUFWriter(output_path, arch, **writer_options)
    for name, field in reader.fields.items():
        name = arch + name.removeprefix(source_arch) if name.startswith(f"{source_arch}.") else name
        if name not in metadata and name != "general.architecture" and not name.startswith("GGUF."):
            item_type = field.types[-1] if field.types[0] == gguf.GGUFValueType.ARRAY else None
            writer.add_key_value(name, field.contents(), field.types[0], item_type)
    for name, value in metadata.items():
        if value is not None:
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, value_type)
    tensors = tensors or {}
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, values in tensors.items():
        if values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output_path
