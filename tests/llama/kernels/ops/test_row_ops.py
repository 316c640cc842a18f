"""Row-wise ops: activations and norms."""

import numpy as np
import pytest

from jev_gguf.llama.kernels import ops

SHAPES = [(1, 1), (3, 17), (2, 3, 5, 128), (513, 100)]
EXTREMES = np.array([[0, 1e-30, 1e-4, 10, 79, 81, 89, 104, 1e4, 1e15, 1e30]], np.float32) * np.float32([[1], [-1]])
# ggml's GELU rounds its input and its output to F16.
TOLERANCES = {"sigmoid": (2e-6, 1e-30), "silu": (2e-6, 1e-30), "gelu": (2e-3, 2e-4)}


@pytest.mark.parametrize("op", TOLERANCES)
@pytest.mark.parametrize("shape", [*SHAPES, "extremes"], ids=str)
def test_activation_matches_ggml(kernel_runner, randn, op, shape):
    x = EXTREMES if shape == "extremes" else 4 * randn(*shape)
    np.testing.assert_allclose(
        kernel_runner.run_across_thread_counts(op, x), ops.run_op(op, x), *TOLERANCES[op], equal_nan=False
    )


def test_gelu_matches_formula_to_float_precision(kernel_runner, randn):
    x = 3 * randn(1000)
    exact = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x.astype(np.float64) ** 3)))
    np.testing.assert_allclose(kernel_runner("gelu", x).ravel(), exact, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_swiglu_matches_ggml(kernel_runner, randn, shape):
    gate, up = 4 * randn(2, *shape)
    expected = ops.run_op("swiglu_split", gate, up)
    np.testing.assert_allclose(
        kernel_runner.run_across_thread_counts("swiglu_split", gate, up), expected, rtol=2e-6, equal_nan=False
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_geglu_equals_gelu_times_second_input(kernel_runner, randn, shape):
    gate, up = 4 * randn(2, *shape)
    np.testing.assert_array_equal(
        kernel_runner.run_across_thread_counts("geglu_split", gate, up), kernel_runner("gelu", gate) * up
    )


@pytest.mark.parametrize("op", TOLERANCES)
def test_activation_propagates_nan(kernel_runner, op):
    assert np.isnan(kernel_runner(op, np.float32([1, np.nan, 2]))).ravel().tolist() == [False, True, False]


@pytest.mark.parametrize("op", ["norm", "rms_norm"])
@pytest.mark.parametrize("shape", [(1, 32), (2, 3, 5, 128), (513, 768)], ids=str)
@pytest.mark.parametrize("scale", [0, 1e-20, 1, 1e15])
def test_norm_matches_ggml(kernel_runner, randn, op, shape, scale):
    x = ((randn(*shape[:-1], shape[-1] + 8) + 2) * np.float32(scale))[..., 8:]
    np.testing.assert_allclose(
        kernel_runner.run_across_thread_counts(op, x, 1e-6), ops.run_op(op, x, 1e-6), atol=5e-6, equal_nan=False
    )


@pytest.mark.parametrize(("op", "extra_arguments"), [("relu", ()), ("swiglu", ()), ("geglu", ()), ("norm", (1e-6,))])
def test_unsupported_row_ops_fall_back_to_ggml(kernel_runner, randn, op, extra_arguments):
    x = randn(3, 40)
    np.testing.assert_array_equal(
        kernel_runner(op, x, *extra_arguments, expect_custom=False), ops.run_op(op, x, *extra_arguments)
    )
