"""Run the op tests under AddressSanitizer and UBSan, on kernels compiled with warnings as errors.

Instruction sets that this processor lacks are also tested, by emulating their primitives.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jev_gguf.llama.kernels import build
from jev_gguf.llama.kernels.dispatch import choose_kernels

TEST_DIRECTORY = Path(__file__).parent
SANITIZER_FLAGS = ["-Werror", "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
LANES = {"avx512-vnni": 16, "avx-vnni": 8}


def compile_instruction_set(root, name):
    """Compile `name` into a subdirectory of `root`. The library is named avx2, so the loader requires only AVX2."""
    if choose_kernels(name).name == name:
        directory, flags = root / name, build.INSTRUCTION_SETS[name]
    else:
        header_path = TEST_DIRECTORY / "emulated_isa.h"
        emulation_flags = ["-include", str(header_path), f"-DEMULATED_LANES={LANES[name]}", "-Wno-psabi"]
        directory, flags = root / f"emulated-{name}", [*build.INSTRUCTION_SETS["avx2"], *emulation_flags]
    directory.mkdir()
    build.compile_library(directory, "avx2", [*flags, *SANITIZER_FLAGS])
    shutil.copy(build.get_library_path(root, build.HOOK_LIBRARY), directory)


def main():
    if choose_kernels("avx2").library is None:
        return f"The kernels do not run here: {choose_kernels().reason}"
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as pool:
        root = Path(directory)
        build.compile_library(root, build.HOOK_LIBRARY, SANITIZER_FLAGS)
        list(pool.map(lambda name: compile_instruction_set(root, name), build.INSTRUCTION_SETS))
        # Python is not built with the sanitizer, so the sanitizer's runtime must be preloaded.
        compiler_query = [*build.get_compiler_command(), "-print-file-name=libasan.so"]
        runtime_path = subprocess.check_output(compiler_query, text=True).strip()
        environment = {"LD_PRELOAD": runtime_path, "ASAN_OPTIONS": "detect_leaks=0", "KERNEL_BUILDS": directory}
        command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", TEST_DIRECTORY / "ops", *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | environment).returncode


if __name__ == "__main__":
    sys.exit(main())
