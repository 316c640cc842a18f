"""The llama.cpp build loaded in this process: initialization, log capture, function binding and the core count."""

import ctypes
import functools
import logging
import os
import re
from collections import deque
from pathlib import Path
from typing import Any

import llama_cpp
import psutil
from llama_cpp.llama_cpp import _lib as libllama

from jev_gguf.common.cgroups import read_cpu_limit
from jev_gguf.errors import ModelError

log = logging.getLogger("jev_gguf.llama")

_WARNING_LEVEL, _ERROR_LEVEL = 3, 4  # enum ggml_log_level
# Warnings about settings that jev-gguf chooses deliberately, or that only affect text generation.
_IGNORED_WARNINGS = re.compile(
    r"n_ctx_seq|n_ctx_per_seq|tensor overrides to CPU|special_eo[gstm]|control-looking|unused tensor|"
    r"model default pooling_type|EOG list|padding V cache|"
    r"image.min.tokens|minimum 1024 image tokens|problems with accuracy|issues/16842|full-size SWA|^\W*$"
)
_log_lines: deque[str] = deque(maxlen=2000)
_error_lines: deque[str] = deque(maxlen=8)


def _handle_log_message(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").rstrip()
    _log_lines.append(line)
    if level == _ERROR_LEVEL:
        _error_lines.append(line)
    if level == _WARNING_LEVEL and not _IGNORED_WARNINGS.search(line):
        _warn_once(line)
    else:
        log.debug("%s", line)


@functools.lru_cache(256)
def _warn_once(line: str) -> None:
    """Log `line` as a warning. The cache deduplicates warnings that llama.cpp repeats for every batch."""
    log.warning("llama.cpp: %s", line)


log_callback = llama_cpp.llama_log_callback(_handle_log_message)


@functools.cache
def init_backend() -> None:
    llama_cpp.llama_log_set(log_callback, ctypes.c_void_p())
    builtin_backend_count = bind_ggml_function("ggml_backend_reg_count", ctypes.c_size_t)()
    llama_cpp.llama_backend_init()
    # llama.cpp's executables always load GGML_BACKEND_PATH, but libllama does so only if no backend is built in.
    path = os.environ.get("GGML_BACKEND_PATH")
    if builtin_backend_count and path:
        load_backend = bind_ggml_function("ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)
        if not load_backend(os.fsencode(path)):
            raise ModelError(f"cannot load the backend at GGML_BACKEND_PATH={path} ({pop_errors()}); unset it")


def get_recent_log() -> list[str]:
    return list(_log_lines)


def pop_errors() -> str:
    """Clear the errors that llama.cpp has logged since the last call, and return the first two on one line."""
    lines = [_error_lines.popleft() for _ in range(len(_error_lines))]
    return "; ".join(" ".join(line.split()) for line in lines[:2]) or "llama.cpp logged no error"


def has_oom_error() -> bool:
    """Return whether the pending errors (see `pop_errors`) include an allocation failure."""
    return any("alloc" in line or "out of memory" in line for line in list(_error_lines))


def make_load_error(path: Path) -> Exception:
    """Build the exception for a failed load of `path`: a MemoryError if a smaller placement may succeed."""
    if has_oom_error():
        return MemoryError(pop_errors())
    reason = "the file is corrupt, or this llama.cpp build does not support its layout"
    return ModelError(f"llama.cpp cannot load {path} ({pop_errors()}); {reason}")


def bind_ggml_function(name: str, restype: Any, *argtypes: Any) -> Any:
    """Bind the ggml function `name`, which llama-cpp-python does not expose."""
    return ctypes.CFUNCTYPE(restype, *argtypes)((name, _find_library(name)))


def bind_gil_holding_function(name: str, restype: Any, *argtypes: Any) -> Any:
    """Bind the llama.cpp function `name` so that calls do not release the GIL. It must return immediately.

    Reacquiring the GIL from a busy HTTP thread can take 100 times as long as such a call.
    """
    return ctypes.PYFUNCTYPE(restype, *argtypes)((name, libllama))


def _find_library(symbol: str) -> Any:
    # The wheel ships each library under several names, which load as separate copies. Use those that libllama links.
    if hasattr(libllama, symbol):
        return libllama
    # Windows does not search a library's dependencies for a symbol.
    sibling_libraries = (
        ctypes.CDLL(str(Path(libllama._name).with_name(file_name))) for file_name in ("ggml.dll", "ggml-base.dll")
    )
    return next(library for library in sibling_libraries if hasattr(library, symbol))


def list_backends() -> list[str]:
    init_backend()
    get_backend = bind_ggml_function("ggml_backend_reg_get", ctypes.c_void_p, ctypes.c_size_t)
    get_backend_name = bind_ggml_function("ggml_backend_reg_name", ctypes.c_char_p, ctypes.c_void_p)
    backend_count = bind_ggml_function("ggml_backend_reg_count", ctypes.c_size_t)()
    return [get_backend_name(get_backend(index)).decode() for index in range(backend_count)]


def get_system_info() -> str:
    init_backend()
    return str(llama_cpp.llama_print_system_info().decode())


def count_physical_cores() -> int:
    """Count cores within the affinity mask and cgroup quota. ggml threads spin, so oversubscription is very slow."""
    core_count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        core_count = min(core_count, len(os.sched_getaffinity(0)))
    cpu_limit = read_cpu_limit()
    return core_count if cpu_limit is None else min(core_count, cpu_limit)
