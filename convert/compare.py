"""Check that two GGUF files contain the same model: python -m convert.compare ACTUAL REFERENCE

ACTUAL is from `jev-gguf convert`, and REFERENCE from llama.cpp's convert_hf_to_gguf.py, for the same checkpoint and
quantization type.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import gguf
import numpy as np

from jev_gguf.conversion.checkpoint import Array


def _dequantize_tensor(tensor: gguf.ReaderTensor) -> Array:
    return gguf.dequantize(tensor.data, tensor.tensor_type).reshape([int(size) for size in reversed(tensor.shape)])


def iter_tensor_differences(actual_reader: gguf.GGUFReader, reference_reader: gguf.GGUFReader) -> Iterator[str]:
    unmatched = {tensor.name: tensor for tensor in actual_reader.tensors}
    for tensor in reference_reader.tensors:
        if tensor.name not in unmatched:
            yield f"{tensor.name}: only in REFERENCE"
            continue
        actual = _dequantize_tensor(unmatched.pop(tensor.name)).squeeze()
        expected = _dequantize_tensor(tensor).squeeze()
        if actual.shape != expected.shape:
            yield f"{tensor.name}: shape {actual.shape}, expected {expected.shape}"
            continue
        # These two tensors are computed with exp and pow, whose last bits depend on the math library.
        is_computed = tensor.name.endswith((".ssm_a", "rope_freqs.weight"))
        if not np.allclose(actual, expected, rtol=1e-6 if is_computed else 0, atol=0):
            yield f"{tensor.name}: values differ by up to {np.abs(actual - expected).max():g}"
    yield from (f"{name}: only in ACTUAL" for name in unmatched)


def _read_model_fields(reader: gguf.GGUFReader) -> dict[str, Any]:
    ignored_prefixes = ("GGUF.", "general.", "jev.")
    return {key: field.contents() for key, field in reader.fields.items() if not key.startswith(ignored_prefixes)}


@click.command(help=__doc__)
@click.argument("actual", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("reference", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(actual: Path, reference: Path) -> None:
    try:
        readers = gguf.GGUFReader(actual), gguf.GGUFReader(reference)
    except (ValueError, IndexError) as error:
        raise click.ClickException(f"both files must be complete GGUF files ({error})") from error
    actual_fields, reference_fields = map(_read_model_fields, readers)
    for key in sorted(actual_fields.keys() | reference_fields.keys()):
        actual_value, reference_value = actual_fields.get(key), reference_fields.get(key)
        if actual_value != reference_value:
            click.echo(f"note: {key} is {actual_value!r:.40} in ACTUAL and {reference_value!r:.40} in REFERENCE")
    if differences := list(iter_tensor_differences(*readers)):
        click.echo("\n".join(differences))
        raise click.ClickException(f"{len(differences)} tensors differ")
    click.echo(f"All {len(readers[1].tensors)} tensors have the same values.")


if __name__ == "__main__":
    main()
