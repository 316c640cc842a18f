"""A load-time check of a few milliseconds: unless every kernel matches ggml on a small op, the library is rejected."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jev_gguf.llama.kernels import ops
from jev_gguf.llama.kernels.library import KernelLibrary, KernelScope, KernelsUnavailableError

# Maximum error relative to the largest output. ggml's 8-bit activations give 0.01, and a broken kernel about 1.
TOLERANCE = 0.04
_NUM_WEIGHT_ROWS = 22


def check_library(library: KernelLibrary) -> None:
    for kernel_name, op, arguments in _iter_test_cases():
        expected = ops.run_op(op, *arguments)
        scope = KernelScope(library, label_token_ids=range(_NUM_WEIGHT_ROWS))
        with scope:
            actual = ops.run_op(op, *arguments)
        is_within_tolerance = np.abs(actual - expected).max() <= TOLERANCE * np.abs(expected).max()  # false for NaN
        if not (scope.op_count and is_within_tolerance):
            raise KernelsUnavailableError(f"the {kernel_name} kernel failed the self-check")


def _iter_test_cases() -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    def generate_noise(*shape: int) -> NDArray[np.float32]:
        """Return values in [-1, 1] with no short period. Importing numpy.random would take longer than the check."""
        values: NDArray[np.float64] = np.sin(np.arange(1, np.prod(shape) + 1) ** 2 * 0.7)
        return values.astype(np.float32).reshape(shape)

    num_tokens = 13  # covers both a full tile and a partial one
    inputs = generate_noise(_NUM_WEIGHT_ROWS, 256)
    for type in ("q8_0", "f16", "bf16", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"):
        yield f"{type.upper()} matmul", "mul_mat", (ops.quantize_matrix(inputs[::-1], type), inputs[:num_tokens])
    yield "LM head", "mul_mat", (ops.quantize_matrix(inputs, "q8_0")._replace(name="output.weight"), inputs[:1])

    queries, (keys, values) = generate_noise(2, num_tokens, 64), generate_noise(2, 1, 50, 64).astype(np.float16)
    causal_mask = np.where(np.tri(num_tokens, 50, 50 - num_tokens), 0, -np.inf).astype(np.float16)
    yield "attention", "flash_attn_ext", (queries, keys, values, causal_mask, 0.5, 0.0, 0.0)

    q, k, v = generate_noise(3, 1, 3, 1, 128) / 8
    gate, beta = np.abs(generate_noise(2, 1, 3, 1, 1))
    yield "gated delta net", "gated_delta_net", (q, k, v, -gate, beta, generate_noise(1, 1, 128, 128), 1)
    yield "concatenation", "concat", (generate_noise(256, 3), inputs.T, 0)
    yield "convolution", "ssm_conv", (generate_noise(64, num_tokens + 3), generate_noise(64, 4))
    yield "activation", "swiglu_split", (4 * inputs, inputs)
    yield "normalization", "norm", (inputs, 1e-6)
