"""The gated delta net, and the convolution that feeds it."""

import numpy as np
import pytest

from jev_gguf.llama.kernels import ops


def make_delta_net_inputs(randn, num_tokens, heads=2, key_heads=2, sequences=1, size=128):
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in randn(2, sequences, num_tokens, key_heads, size))
    v = randn(sequences, num_tokens, heads + 1, size)[:, :, 1:]  # a view, as in llama.cpp
    gate, beta = randn(2, sequences, num_tokens, heads, 1)
    return [q, k, v, -np.abs(gate) / 10, 1 / (1 + np.exp(beta)), randn(sequences, heads, size, size)]


def assert_matches_ggml(kernel_runner, op, *arguments, atol=1e-5):
    expected = ops.run_op(op, *arguments)
    np.testing.assert_allclose(
        kernel_runner.run_across_thread_counts(op, *arguments), expected, atol=atol, equal_nan=False
    )


@pytest.mark.parametrize("num_tokens", [1, 2, 7, 83, 513])
def test_delta_net_matches_ggml(kernel_runner, randn, num_tokens):
    assert_matches_ggml(
        kernel_runner, "gated_delta_net", *make_delta_net_inputs(randn, num_tokens, heads=1, key_heads=1), 1
    )


@pytest.mark.parametrize(("heads", "key_heads", "sequences", "size"), [(6, 2, 1, 128), (3, 1, 3, 64), (5, 5, 2, 32)])
def test_delta_net_supports_grouped_heads_and_multiple_sequences(
    kernel_runner, randn, heads, key_heads, sequences, size
):
    assert_matches_ggml(
        kernel_runner, "gated_delta_net", *make_delta_net_inputs(randn, 11, heads, key_heads, sequences, size), 1
    )


@pytest.mark.parametrize(("gate", "beta", "scale"), [(0, 1, 1), (0, 0, 1), (-95, 1, 1), (-1e30, 0.5, 1), (-1, 1, 1e20)])
def test_delta_net_handles_extreme_gates_and_values(kernel_runner, randn, gate, beta, scale):
    q, k, v, gates, betas, state = make_delta_net_inputs(randn, 20)
    arguments = q, k, v * np.float32(scale), np.full_like(gates, gate), np.full_like(betas, beta), state
    assert_matches_ggml(kernel_runner, "gated_delta_net", *arguments, 1, atol=1e-5 * scale)


@pytest.mark.parametrize("boundary", [1, 8, 19])
def test_delta_net_is_bit_identical_for_any_chunk_boundary(kernel_runner, randn, boundary):
    *per_token, state = make_delta_net_inputs(randn, 20)
    expected = kernel_runner("gated_delta_net", *per_token, state, 1)[0, 0]
    first = kernel_runner("gated_delta_net", *(x[:, :boundary] for x in per_token), state, 1)[0, 0]
    second = kernel_runner(
        "gated_delta_net", *(x[:, boundary:] for x in per_token), first[boundary:].reshape(state.shape), 1
    )[0, 0]
    np.testing.assert_array_equal(np.concatenate([first[:boundary], second]), expected)


@pytest.mark.parametrize(("size", "gate_size", "num_states"), [(24, 1, 1), (256, 1, 1), (128, 128, 1), (128, 1, 2)])
def test_delta_net_falls_back_to_ggml_for_unsupported_shapes(kernel_runner, randn, size, gate_size, num_states):
    q, k, v, gate, beta, state = make_delta_net_inputs(randn, 4, size=size)
    arguments = q, k, v, gate.repeat(gate_size, axis=-1), beta, state, num_states
    expected = ops.run_op("gated_delta_net", *arguments)
    np.testing.assert_array_equal(kernel_runner("gated_delta_net", *arguments, expect_custom=False), expected)


@pytest.mark.parametrize("num_tokens", [1, 4, 5, 61, 62, 83, 513])
@pytest.mark.parametrize(("channels", "sequences"), [(64, 1), (192, 3)])
def test_convolution_matches_ggml(kernel_runner, randn, num_tokens, channels, sequences):
    assert_matches_ggml(kernel_runner, "ssm_conv", randn(sequences, channels, num_tokens + 3), randn(channels, 4))


@pytest.mark.parametrize(("channels", "taps"), [(70, 4), (64, 3)])
def test_convolution_falls_back_to_ggml_for_unsupported_shapes(kernel_runner, randn, channels, taps):
    arguments = randn(channels, 12), randn(channels, taps)
    np.testing.assert_array_equal(
        kernel_runner("ssm_conv", *arguments, expect_custom=False), ops.run_op("ssm_conv", *arguments)
    )


@pytest.mark.parametrize("num_tokens", [1, 7, 8, 9, 83, 513])
@pytest.mark.parametrize(("channels", "sequences"), [(5, 1), (67, 2), (140, 3)])
def test_concat_matches_ggml(kernel_runner, randn, num_tokens, channels, sequences):
    new_tokens = randn(sequences, num_tokens, channels + 9)[..., :channels].transpose(0, 2, 1)
    assert_matches_ggml(kernel_runner, "concat", randn(sequences, channels, 3), new_tokens, 0, atol=0)


@pytest.mark.parametrize("dimension", [0, 1])
def test_concat_falls_back_to_ggml_for_unsupported_layouts(kernel_runner, randn, dimension):
    arguments = randn(9, 9), randn(9, 9), dimension
    np.testing.assert_array_equal(
        kernel_runner("concat", *arguments, expect_custom=False), ops.run_op("concat", *arguments)
    )
