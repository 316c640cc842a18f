"""Loading a GGUF's weights onto the devices that a `Placement` specifies."""

import ctypes
from typing import Any

import llama_cpp

from jev_gguf.common.progress import track_task
from jev_gguf.gguf_header import Header
from jev_gguf.llama import backend, devices
from jev_gguf.llama.placement import Placement

_LM_HEAD_PATTERN = rb"^(output|token_embd)\.weight$"
_EXPERTS_PATTERN = rb"\.ffn_(up|down|gate|gate_up)_exps"
_NO_MATCH_PATTERN = rb"^$"


class _BufferTypeOverride(ctypes.Structure):
    """llama.h's llama_model_tensor_buft_override."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def load_weights(header: Header, placement: Placement) -> Any:
    """Return a llama_model. Raises MemoryError if a smaller placement may succeed."""
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = placement.gpu_layers
    # Repacked weights are copied out of the mapped file, and their kernels' rounding depends on the batch size.
    params.use_extra_bufts = placement.policy == "batched" and not _has_amx()
    cpu_buffer_type = backend.bind_ggml_function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
    # Any override, even _NO_MATCH_PATTERN, disables pipeline parallelism, which allocates four attention masks on each
    # GPU and gains nothing here, since a batch is a single micro-batch.
    on_host = {
        _LM_HEAD_PATTERN: placement.label_head,
        _EXPERTS_PATTERN: placement.cpu_experts,
        _NO_MATCH_PATTERN: len(placement.tensor_split) > 1,
    }
    patterns = [pattern for pattern, enabled in on_host.items() if enabled]
    overrides = (_BufferTypeOverride * (len(patterns) + 1))(
        *(_BufferTypeOverride(pattern, cpu_buffer_type) for pattern in patterns)
    )
    if patterns:
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    tensor_split = placement.tensor_split if placement.gpu_layers else {}
    handles = (ctypes.c_void_p * (len(tensor_split) + 1))(*map(devices.get_device_handle, tensor_split))
    params.devices = ctypes.addressof(handles)
    params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*tensor_split.values())
    if placement.pinned:
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    with track_task("Loading the model") as report_progress:
        callback = llama_cpp.llama_progress_callback(lambda fraction, _: report_progress(fraction) or True)
        if placement.gpu_layers:  # on the CPU the file is only mapped, which is faster than the callbacks would be
            params.progress_callback = callback
        model = llama_cpp.llama_model_load_from_file(bytes(header.path), params)
    if not model:
        raise backend.make_load_error(header.path)
    return model


def _has_amx() -> bool:
    """Return whether ggml uses Intel AMX, whose matmul reads out of bounds for a hybrid model's multi-sequence batch.

    ggml_backend_amx_mul_mat (amx/mmq.cpp) offsets the weights by the sequence index, although all share one matrix.
    It runs only with `use_extra_bufts`.
    """
    return "AMX_INT8 = 1" in backend.get_system_info()


def is_recurrent(model: Any) -> bool:
    """Return whether any layer is recurrent, which includes hybrid models."""
    return bool(llama_cpp.llama_model_is_hybrid(model) or llama_cpp.llama_model_is_recurrent(model))


def supports_seq_rm(model: Any) -> bool:
    """Return whether a sequence can be truncated. A sliding window may have dropped cells that a prefix needs."""
    return not is_recurrent(model) and not llama_cpp.llama_model_n_swa(model)


def free_weights(model: Any) -> None:
    llama_cpp.llama_model_free(model)
