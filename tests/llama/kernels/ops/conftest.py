import os
import zlib
from pathlib import Path

import numpy as np
import pytest

from jev_gguf.llama.kernels import build, ops
from jev_gguf.llama.kernels.library import KernelLibrary, KernelScope, KernelsUnavailableError

if root := os.environ.get("KERNEL_BUILDS"):  # from sanitize.py
    BUILDS = {directory.name: (directory, "avx2") for directory in sorted(Path(root).iterdir()) if directory.is_dir()}
else:
    BUILDS = {name: (build.LIBRARY_DIRECTORY, name) for name in build.INSTRUCTION_SETS}


class KernelRunner:
    """Like `ops.run_op`, but uses the custom kernels of one instruction set."""

    def __init__(self, name, library):
        self.name = name
        self.library = library

    def __call__(self, op, *arguments, label_token_ids=(), expect_custom=True, **options):
        scope = KernelScope(self.library, label_token_ids)
        with scope:
            result = ops.run_op(op, *arguments, **options)
        assert scope.op_count == expect_custom
        return result

    def run_across_thread_counts(self, op, *arguments, **options):
        first, *other_results = (
            self(op, *arguments, num_threads=num_threads, **options) for num_threads in (1, 2, 3, 4)
        )
        for result in other_results:
            np.testing.assert_array_equal(result, first)
        return first


@pytest.fixture(scope="session", params=BUILDS)
def kernel_runner(request):
    # Bypass the self-check, which would turn a broken kernel into a skipped test.
    try:
        return KernelRunner(request.param, KernelLibrary(*BUILDS[request.param]))
    except KernelsUnavailableError as error:
        if build.is_supported_platform() and "processor lacks" not in str(error):
            raise
        pytest.skip(f"{request.param}: {error}")


@pytest.fixture
def randn(request):
    """A generator of standard normal arrays, seeded by the test's name."""
    generator = np.random.default_rng(zlib.crc32(request.node.name.encode()))
    return lambda *shape: generator.standard_normal(shape, dtype=np.float32)
