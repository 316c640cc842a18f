"""Load the compiled kernels and hook them into llama.cpp's ggml."""

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from jev_gguf.llama import backend
from jev_gguf.llama.builds import REQUIREMENT
from jev_gguf.llama.kernels import build

_POINTER = ctypes.c_void_p
_EXTRA_BUFFER_TYPES_SYMBOL = "_Z39ggml_backend_cpu_get_extra_buffer_typesv"  # a mangled C++ function name


class KernelsUnavailableError(Exception):
    """The kernels cannot run on this machine. `choose_kernels` catches this and tries the next instruction set."""


class _NativeKernelScope(ctypes.Structure):
    """`KernelScope` in hook.cpp."""

    _fields_ = (
        ("kernels", _POINTER),
        ("label_token_ids", ctypes.POINTER(ctypes.c_int32)),
        ("label_count", ctypes.c_int64),
        ("op_count", ctypes.c_int64),
    )


class KernelScope:
    """A context manager within which graphs evaluated by this thread use `library`. Other threads are unaffected.

    With `label_token_ids`, the LM head computes only those tokens' logits, and outputs 0 for all others.
    """

    def __init__(self, library: KernelLibrary, label_token_ids: Sequence[int] = ()) -> None:
        self._set_scope = library.hook.jev_set_scope
        self._native = _NativeKernelScope(
            library.kernel_table, (ctypes.c_int32 * len(label_token_ids))(*label_token_ids), len(label_token_ids)
        )

    @property
    def op_count(self) -> int:
        """The number of ops that the custom kernels have computed in this scope."""
        return int(self._native.op_count)

    def __enter__(self) -> None:
        self._set_scope(ctypes.byref(self._native))

    def __exit__(self, *_: object) -> None:
        self._set_scope(None)


class KernelLibrary:
    """The kernels of one instruction set."""

    def __init__(self, directory: Path, name: str) -> None:
        self.hook = install_hook(directory)
        if not getattr(self.hook, f"jev_cpu_supports_{name.replace('-', '_')}")():
            raise KernelsUnavailableError("this processor lacks the instruction set")
        self.kernel_table = ctypes.addressof(_POINTER.in_dll(_load_library(directory, name), "jev_kernels"))


@functools.cache
def install_hook(directory: Path) -> ctypes.CDLL:
    """Load the hook library and register it as an extra buffer type, which lets it intercept ggml's CPU ops."""
    if not build.is_supported_platform():
        raise KernelsUnavailableError("the custom kernels require Linux on x86-64")
    # The kernels read ggml's structs directly, so they could crash with any other llama.cpp version.
    installed_version = f"llama-cpp-python=={llama_cpp.__version__}"
    if installed_version != REQUIREMENT:
        raise KernelsUnavailableError(f"the custom kernels require {REQUIREMENT}, but {installed_version} is installed")
    if "LLAMA_CPP_LIB_PATH" in os.environ:
        raise KernelsUnavailableError("LLAMA_CPP_LIB_PATH is set, so the version of llama.cpp is unknown")
    hook = _load_library(directory, build.HOOK_LIBRARY)
    for name in build.INSTRUCTION_SETS:
        getattr(hook, f"jev_cpu_supports_{name.replace('-', '_')}").restype = ctypes.c_bool
    backend.init_backend()
    try:
        extra_buffer_types = backend.bind_ggml_function(_EXTRA_BUFFER_TYPES_SYMBOL, _POINTER)()
        barrier = backend.bind_ggml_function("ggml_barrier", None, _POINTER)
    except AttributeError, OSError:
        raise KernelsUnavailableError(
            "this build of llama.cpp does not export its list of extra buffer types"
        ) from None
    _freeze_buffer_types()
    hook.jev_install_hook(_POINTER(extra_buffer_types), barrier)
    return hook


def _freeze_buffer_types() -> None:
    """Make llama.cpp cache the buffer type list for weights before the hook, which has no buffers, is appended."""
    registry = backend.bind_ggml_function("ggml_backend_cpu_reg", _POINTER)()
    get_proc_address = backend.bind_ggml_function(
        "ggml_backend_reg_get_proc_address", _POINTER, _POINTER, ctypes.c_char_p
    )
    device = backend.bind_ggml_function("ggml_backend_reg_dev_get", _POINTER, _POINTER, ctypes.c_size_t)(registry, 0)
    ctypes.CFUNCTYPE(_POINTER, _POINTER)(get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts"))(device)


def _load_library(directory: Path, name: str) -> ctypes.CDLL:
    path = build.get_library_path(directory, name)
    if not path.exists():
        failure_path = build.get_failure_path(directory, name)
        reason = (
            failure_path.read_text(encoding="utf-8").splitlines()[0]
            if failure_path.exists()
            else f"{path.name} is missing"
        )
        raise KernelsUnavailableError(f"not built, because {reason}; reinstall jev-gguf with GCC 11 or later, or Clang")
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelsUnavailableError(f"the library does not load ({error})") from None
