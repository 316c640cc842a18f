"""Run a build's largest kernels once, so that the first request does not wait for the driver to JIT-compile them.

For a GPU that is newer than the build, a wheel has only PTX. NVIDIA's driver compiles each kernel module at first use,
and caches the result in the user's ~/.nv/ComputeCache.
"""

import ctypes
import subprocess
import sys
from pathlib import Path

from jev_gguf.install.pip import print_status
from jev_gguf.install.probe import DISCRETE_GPU, INTEGRATED_GPU, GgmlParams, NativeLibraries, run_module_subprocess

_F32, _F16, _Q8_0, _Q4_K, _Q6_K = 0, 1, 8, 12, 14  # enum ggml_type
_ROW_LENGTH, _TOKEN_COUNT = 256, 64
_TIMEOUT_S = 600


def warm_up_kernels(package_directory: Path) -> None:
    print_status("The driver must compile llama.cpp's kernels for your GPU. This happens once, and can take a minute.")
    try:
        run_module_subprocess(__name__, package_directory, _TIMEOUT_S).check_returncode()
    except subprocess.SubprocessError:  # another program may be using all the VRAM
        print_status("The driver did not finish, so the first request will be slow.")


def run_kernels(libraries: NativeLibraries, device: int) -> None:
    """Run matmuls for the common weight types, and flash attention, on zeroed tensors."""
    call, pointer = libraries.call, ctypes.c_void_p
    context = call("ggml_init", pointer, GgmlParams(2**20, no_alloc=True))

    def create_tensor(tensor_type: int, row_count: int, head_count: int = 1) -> int:
        return int(call("ggml_new_tensor_3d", pointer, context, tensor_type, _ROW_LENGTH, row_count, head_count))

    # A multi-token batch and a single token use different kernels.
    outputs = []
    for weight_type in (_F16, _Q8_0, _Q4_K, _Q6_K):
        for token_count in (_TOKEN_COUNT, 1):
            weights, activations = create_tensor(weight_type, _ROW_LENGTH), create_tensor(_F32, token_count)
            outputs.append(call("ggml_mul_mat", pointer, context, weights, activations))
    queries = create_tensor(_F32, _TOKEN_COUNT, head_count=8)
    keys = create_tensor(_F16, _ROW_LENGTH, head_count=2)
    mask = create_tensor(_F16, _TOKEN_COUNT)
    scale, zero = ctypes.c_float(1), ctypes.c_float(0)
    outputs.append(call("ggml_flash_attn_ext", pointer, context, queries, keys, keys, mask, scale, zero, zero))

    graph = call("ggml_new_graph", pointer, context)
    for output in outputs:
        call("ggml_build_forward_expand", None, graph, output)
    backend = call("ggml_backend_dev_init", pointer, device, None)
    buffer = call("ggml_backend_alloc_ctx_tensors", pointer, context, backend)
    call("ggml_backend_buffer_clear", None, buffer, 0)
    if status := call("ggml_backend_graph_compute", ctypes.c_int, backend, graph):
        raise RuntimeError(f"ggml_backend_graph_compute returned status {status}")


if __name__ == "__main__":
    native_libraries = NativeLibraries(Path(sys.argv[1]))
    native_libraries.call("llama_backend_init", None)
    for gpu_device in native_libraries.list_devices(DISCRETE_GPU) or native_libraries.list_devices(INTEGRATED_GPU):
        run_kernels(native_libraries, gpu_device)
