"""Run llama.cpp's quantizer in a subprocess.

The call takes minutes, cannot be interrupted, reports progress only through its log, and aborts on a failed assertion.
"""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from jev_gguf.errors import ModelError

# The quantizer's `max_buf_size`. With the default of 8 GiB, an entire embedding table is converted to f32 at once.
_BUFFER_BYTES = 128 * 2**20


def quantize_model(source_path: Path, output_path: Path, file_type: int, on_progress: Callable[[float], None]) -> None:
    """Quantize a GGUF to `file_type`, a `llama_ftype`. `on_progress` receives the fraction of tensors that are done."""
    command = [sys.executable, "-P", "-m", __name__, str(source_path), str(output_path), str(file_type)]
    last_line = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as child:
        assert child.stderr is not None
        try:
            for line in child.stderr:
                if match := re.match(r"\[\s*(\d+)/\s*(\d+)\]", line):
                    on_progress(int(match[1]) / int(match[2]))
                last_line = line.strip() or last_line
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise ModelError(
            f"llama.cpp's quantizer stopped with status {child.returncode} ({last_line}); "
            "check the free disk and memory, or convert with --quant Q8_0"
        )


def _run_quantizer(source_path: str, output_path: str, file_type: str) -> int:
    import llama_cpp

    if sys.platform != "win32":
        # If the parent is killed, writing the next log line terminates this process too.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # Restore llama.cpp's default logger, which prints everything to stderr.
    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.max_buf_size = int(file_type), _BUFFER_BYTES
    # A reranker's two-row classifier determines every score, so it stays f32. An empty entry terminates the array.
    override = llama_cpp.llama_model_tensor_override
    params.tt_overrides = (override * 2)(override(rb"^cls\.output\.weight$", llama_cpp.GGML_TYPE_F32))
    return int(
        llama_cpp.llama_model_quantize(os.fsencode(source_path), os.fsencode(output_path), ctypes.pointer(params))
    )


if __name__ == "__main__":
    sys.exit(_run_quantizer(*sys.argv[1:]))
