"""Writes a layout as a GGUF file in chunks of rows, so that memory use is independent of model size."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from jev_gguf.conversion.checkpoint import BF16, Array, as_float
from jev_gguf.conversion.layout import GgufLayout, Tensor
from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import compute_tensor_bytes

# Small enough that numpy's temporaries stay in the CPU's cache.
_CHUNK_ELEMENTS = 2**17


def _select_storage_type(tensor: Tensor, target_type: Type | None) -> Type:
    """Return the type to store `tensor` in. A `target_type` of None keeps the checkpoint's precision."""
    if tensor.keep_f32 or len(tensor.shape) == 1:
        return Type.F32
    if target_type is None:
        return {BF16: Type.BF16, np.dtype("<f2"): Type.F16}.get(tensor.views[0].dtype, Type.F32)
    return target_type if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[target_type][0] == 0 else Type.F16


def compute_layout_bytes(layout: GgufLayout, target_type: Type | None) -> int:
    return sum(
        compute_tensor_bytes(tensor.shape, _select_storage_type(tensor, target_type)) for tensor in layout.tensors
    )


def write_gguf(
    path: Path, layout: GgufLayout, target_type: Type | None, report_progress: Callable[[float], None]
) -> None:
    storage_types = [_select_storage_type(tensor, target_type) for tensor in layout.tensors]
    writer = gguf.GGUFWriter(path, layout.architecture)
    for key, value in layout.fields.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    for tensor, storage_type in zip(layout.tensors, storage_types, strict=True):
        tensor_bytes = compute_tensor_bytes(tensor.shape, storage_type)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor_bytes, storage_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    # Write the tensor data directly: GGUFWriter needs each complete tensor in memory, which can take gigabytes.
    total_bytes, written_bytes = compute_layout_bytes(layout, target_type), 0
    with path.open("ab") as file:
        for tensor, storage_type in zip(layout.tensors, storage_types, strict=True):
            writer.write_padding(file, file.tell())
            for chunk in _iter_chunks(tensor):
                written_bytes += file.write(_encode_chunk(tensor.name, chunk, storage_type).data)
                report_progress(written_bytes / total_bytes)
        writer.write_padding(file, file.tell())


def _iter_chunks(tensor: Tensor) -> Iterator[Array]:
    for view in tensor.views:
        rows = (tensor.transform(view) if tensor.transform else view).reshape(-1, view.shape[-1])
        rows_per_chunk = max(1, _CHUNK_ELEMENTS // rows.shape[1])
        for start in range(0, len(rows), rows_per_chunk):
            yield rows[start : start + rows_per_chunk]


def _encode_chunk(name: str, chunk: Array, storage_type: Type) -> Array:
    values = as_float(chunk)
    max_magnitude = float(np.abs(values).max())
    if not math.isfinite(max_magnitude):
        raise ModelError(f"{name} contains NaN or infinity, so the checkpoint is corrupt; download or export it again")
    if storage_type == Type.F16 and max_magnitude > float(np.finfo(np.float16).max):
        raise ModelError(f"{name} contains {max_magnitude:g}, which overflows F16; convert with --quant BF16")
    if storage_type == Type.BF16 and chunk.dtype == BF16:
        return np.ascontiguousarray(chunk)
    return np.ascontiguousarray(gguf.quantize(values, storage_type))
