"""Run single ggml ops on NumPy arrays, to compare the custom kernels with ggml's."""

import ctypes
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jev_gguf.llama import backend

_POINTER = ctypes.c_void_p
# enum ggml_type
TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q5_0": 6, "q8_0": 8, "q4_k": 12, "q5_k": 13, "q6_k": 14, "i32": 26, "bf16": 30}
_DTYPES = {"float32": "f32", "float16": "f16", "int32": "i32"}


class Weights(NamedTuple):
    """A matrix stored as a ggml type."""

    type: str  # a key of TYPES
    width: int  # elements per row
    data: NDArray[np.uint8]  # shape (rows, bytes per row)
    name: str = ""  # the ggml tensor name


class _GgmlTensor(ctypes.Structure):
    """The leading fields of ggml_tensor."""

    _fields_ = (
        ("type", ctypes.c_int32),
        ("buffer", _POINTER),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int32),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", _POINTER * 10),
        ("view_src", _POINTER),
        ("view_offs", ctypes.c_size_t),
        ("data", _POINTER),
        ("name", ctypes.c_char * 64),
    )


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", _POINTER), ("no_alloc", ctypes.c_bool))


def quantize_matrix(values: NDArray[Any], type: str) -> Weights:
    floats = np.ascontiguousarray(values, dtype=np.float32)
    rows, width = floats.shape
    get_row_size = backend.bind_ggml_function("ggml_row_size", ctypes.c_size_t, ctypes.c_int, ctypes.c_int64)
    row_bytes = get_row_size(TYPES[type], width)
    data = np.empty((rows, row_bytes), dtype=np.uint8)
    signature = (ctypes.c_int, _POINTER, _POINTER, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _POINTER)
    quantize_rows = backend.bind_ggml_function("ggml_quantize_chunk", ctypes.c_size_t, *signature)
    quantize_rows(TYPES[type], floats.ctypes.data, data.ctypes.data, 0, rows, width, None)
    return Weights(type, width, data)


def run_op(op: str, *arguments: Any, num_threads: int = 1, sinks: NDArray[Any] | None = None) -> NDArray[np.float32]:
    """Return the result of `ggml_<op>(context, *arguments)` as a four-dimensional array.

    Arrays are passed without copying, with their strides. NumPy's last axis is ggml's dimension 0. `sinks` are the
    attention sinks for `flash_attn_ext`.
    """
    with ExitStack() as resources:
        context = backend.bind_ggml_function("ggml_init", _POINTER, _InitParams)(_InitParams(2**20, None, True))
        resources.callback(backend.bind_ggml_function("ggml_free", None, _POINTER), context)
        result = _call_ggml(op, _POINTER(context), *(_to_ggml_argument(context, value) for value in arguments))
        if sinks is not None:
            _call_ggml("flash_attn_ext_add_sinks", result, _to_ggml_argument(context, sinks))
        tensor = _GgmlTensor.from_address(result.value or 0)
        output = np.full(tensor.ne[::-1], np.nan, dtype=np.float32)
        tensor.data = output.ctypes.data

        graph = _call_ggml("new_graph", _POINTER(context))
        _call_ggml("build_forward_expand", graph, result)
        cpu = _call_ggml("backend_cpu_init")
        resources.callback(_call_ggml, "backend_free", cpu)
        _call_ggml("backend_cpu_set_n_threads", cpu, ctypes.c_int(num_threads))
        _call_ggml("backend_graph_compute", cpu, graph)
        return output


def _call_ggml(name: str, *arguments: Any) -> ctypes.c_void_p:
    return _POINTER(backend.bind_ggml_function(f"ggml_{name}", _POINTER, *map(type, arguments))(*arguments))


def _to_ggml_argument(context: int, value: Any) -> Any:
    if isinstance(value, Weights):
        pointer, tensor = _create_tensor(context, value.type, (len(value.data), value.width))
        tensor.data, tensor.name = value.data.ctypes.data, value.name.encode()
        return pointer
    if isinstance(value, np.ndarray):
        pointer, tensor = _create_tensor(context, _DTYPES[value.dtype.name], value.shape)
        tensor.data = value.ctypes.data
        tensor.nb[: value.ndim] = value.strides[::-1]
        return pointer
    if isinstance(value, float):
        return ctypes.c_float(value)
    return _POINTER() if value is None else ctypes.c_int64(value)


def _create_tensor(context: int, type: str, shape: tuple[int, ...]) -> tuple[ctypes.c_void_p, _GgmlTensor]:
    sizes = (ctypes.c_int64 * len(shape))(*shape[::-1])
    new_tensor = backend.bind_ggml_function("ggml_new_tensor", _POINTER, _POINTER, ctypes.c_int, ctypes.c_int, _POINTER)
    address = new_tensor(context, TYPES[type], len(shape), sizes)
    return _POINTER(address), _GgmlTensor.from_address(address)
