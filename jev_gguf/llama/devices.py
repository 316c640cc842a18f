"""The GPUs that llama.cpp can use."""

import ctypes
from collections.abc import Iterator
from typing import Any

from jev_gguf.llama import backend
from jev_gguf.llama.builds import should_use_gpu
from jev_gguf.llama.placement import GpuDevice

_DISCRETE, _INTEGRATED = 1, 2  # enum ggml_backend_dev_type
# Querying free memory creates this process's driver context on the GPU. These are low estimates of its size.
_DRIVER_CONTEXT_BYTES = {"CUDA": 256 * 2**20, "ROCm": 256 * 2**20}


class _DeviceProperties(ctypes.Structure):
    """ggml-backend.h's ggml_backend_dev_props."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        ("caps", ctypes.c_bool * 5),
    )


def iter_gpus() -> Iterator[GpuDevice]:
    """Yield each GPU once, even if two backends list it. Lazy, because querying a GPU allocates memory on it."""
    seen_ids = set()
    for device in _list_usable_devices():
        properties = _get_device_properties(device)
        if properties.device_id is None or properties.device_id not in seen_ids:
            seen_ids.add(properties.device_id)
            context_bytes = _DRIVER_CONTEXT_BYTES.get(_get_backend_name(device), 0)
            yield GpuDevice(
                properties.name.decode(),
                properties.description.decode(),
                properties.memory_free,
                properties.memory_total,
                context_bytes,
            )


def get_device_handle(name: str) -> Any:
    """Return the ggml_backend_dev_t of the GPU called `name`."""
    return backend.bind_ggml_function("ggml_backend_dev_by_name", ctypes.c_void_p, ctypes.c_char_p)(name.encode())


def get_free_vram(name: str) -> int:
    return int(_get_device_properties(get_device_handle(name)).memory_free)


def _list_usable_devices() -> list[Any]:
    """Return the discrete GPUs, or else one backend's integrated GPUs, which matches llama.cpp's own selection."""
    backend.init_backend()
    get_device = backend.bind_ggml_function("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    get_type = backend.bind_ggml_function("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)
    devices = [get_device(i) for i in range(backend.bind_ggml_function("ggml_backend_dev_count", ctypes.c_size_t)())]
    discrete = [device for device in devices if get_type(device) == _DISCRETE]
    get_description = backend.bind_ggml_function("ggml_backend_dev_description", ctypes.c_char_p, ctypes.c_void_p)
    integrated = [
        device
        for device in devices
        if get_type(device) == _INTEGRATED and should_use_gpu(get_description(device).decode())
    ]
    return discrete or [
        device for device in integrated if _get_backend_name(device) == _get_backend_name(integrated[0])
    ]


def _get_device_properties(device: Any) -> _DeviceProperties:
    properties = _DeviceProperties()
    get_properties = backend.bind_ggml_function("ggml_backend_dev_get_props", None, ctypes.c_void_p, ctypes.c_void_p)
    get_properties(device, ctypes.byref(properties))
    return properties


def _get_backend_name(device: Any) -> str:
    registry = backend.bind_ggml_function("ggml_backend_dev_backend_reg", ctypes.c_void_p, ctypes.c_void_p)(device)
    return str(backend.bind_ggml_function("ggml_backend_reg_name", ctypes.c_char_p, ctypes.c_void_p)(registry).decode())
