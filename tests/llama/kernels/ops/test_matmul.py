import gguf
import numpy as np
import pytest

from jev_gguf.llama.kernels import ops

QUANTS = ["q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "q6_k"]
TYPES = [*QUANTS, "f16", "bf16"]
# Seven standard deviations of each format's rounding error, relative to a typical output.
INT8_TOLERANCE, INT16_TOLERANCE, BF16_TOLERANCE = 7 * 0.007, 7 * 0.00035, 7 * 0.002


def compute_exact_product(weights, inputs):
    """Return the float64 product, and each output's Cauchy-Schwarz upper bound."""
    matrix = gguf.dequantize(weights.data, gguf.GGMLQuantizationType(ops.TYPES[weights.type])).astype(np.float64)
    inputs = inputs.astype(np.float64)
    return inputs @ matrix.T, np.linalg.norm(inputs, axis=-1)[..., None] * np.linalg.norm(matrix, axis=-1)


def get_tolerance(kernel_runner, type):
    return INT8_TOLERANCE if type in QUANTS and "vnni" in kernel_runner.name else INT16_TOLERANCE


def assert_matches_ggml(kernel_runner, weights, inputs):
    actual = kernel_runner.run_across_thread_counts("mul_mat", weights, inputs)
    exact, upper_bound = compute_exact_product(weights, inputs)
    typical_magnitude = upper_bound / np.sqrt(weights.width)
    custom_tolerance = get_tolerance(kernel_runner, weights.type)
    ggml_tolerance = {"f16": INT16_TOLERANCE, "bf16": BF16_TOLERANCE}.get(weights.type, INT8_TOLERANCE)
    assert (np.abs(actual - exact) <= custom_tolerance * typical_magnitude).all()
    ggml_output = ops.run_op("mul_mat", weights, inputs)
    assert (np.abs(actual - ggml_output) <= (custom_tolerance + ggml_tolerance) * typical_magnitude).all()


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize(("num_rows", "num_tokens"), [(1, 1), (7, 2), (16, 13), (33, 83), (70, 5), (17, 513)])
def test_matmul_matches_ggml(kernel_runner, randn, type, num_rows, num_tokens):
    assert_matches_ggml(kernel_runner, ops.quantize_matrix(randn(num_rows, 512), type), randn(num_tokens, 512))


@pytest.mark.parametrize(
    ("type", "width"),
    [("q8_0", 32), ("q8_0", 576), ("q8_0", 3584), ("q4_0", 32), ("q5_0", 960), ("f16", 16), ("f16", 4304)],
)
def test_matmul_supports_partial_slices(kernel_runner, randn, type, width):
    assert_matches_ggml(kernel_runner, ops.quantize_matrix(randn(37, width), type), randn(9, width))


def test_matmul_supports_strided_multi_sequence_inputs(kernel_runner, randn):
    assert_matches_ggml(
        kernel_runner,
        ops.quantize_matrix(randn(40, 256), "q8_0"),
        randn(2, 11, 3, 300)[..., 4:260].transpose(0, 2, 1, 3),
    )


def test_matmul_supports_f16_patch_embedding_inputs(kernel_runner, randn):
    assert_matches_ggml(kernel_runner, ops.quantize_matrix(randn(45, 768), "f16"), randn(20, 768).astype(np.float16))


@pytest.mark.parametrize("type", TYPES)
def test_matmul_is_bit_identical_for_any_batch_and_row_offset(kernel_runner, randn, type):
    weights, inputs = ops.quantize_matrix(randn(50, 512), type), randn(40, 512)
    expected = kernel_runner("mul_mat", weights, inputs)[0, 0]
    for count in range(1, 26):
        shifted_weights = weights._replace(data=weights.data[count:])
        actual = kernel_runner("mul_mat", shifted_weights, inputs[count // 2 :][:count])[0, 0]
        np.testing.assert_array_equal(actual, expected[count // 2 :][:count, count:])


@pytest.mark.parametrize("type", TYPES)
def test_matmul_does_not_overflow_or_underflow_on_extreme_values(kernel_runner, randn, type):
    signs, spike = np.sign(randn(512)), np.eye(1, 512, 77)[0]
    # Equal magnitudes with equal signs give the largest integer sums, and one outlier the largest element.
    patterns = np.array([np.ones(512), -np.ones(512), signs, spike, -spike, randn(512) + 1e4 * spike, np.zeros(512)])
    weights = ops.quantize_matrix(np.concatenate([patterns, patterns / 1000]), type)
    inputs = np.concatenate([patterns * scale for scale in (1, 1e-25, 1e-16, 1e16, 1e25)]).astype(np.float32)
    exact, upper_bound = compute_exact_product(weights, inputs)
    error = np.abs(kernel_runner("mul_mat", weights, inputs) - exact)
    assert (error <= get_tolerance(kernel_runner, type) / 7 * upper_bound).all()


def test_matmul_supports_q8_0_minus_128_and_negative_scale(kernel_runner):
    block = np.concatenate([np.array([-0.5], np.float16).view(np.uint8), np.full(32, -128, np.int8).view(np.uint8)])
    weights = ops.Weights("q8_0", 256, np.tile(block, (3, 8)))
    inputs = np.array([[1.0] * 256, [-2.0] * 256], np.float32)
    np.testing.assert_allclose(
        kernel_runner("mul_mat", weights, inputs), ops.run_op("mul_mat", weights, inputs), rtol=1e-3
    )


@pytest.mark.parametrize("type", QUANTS)
def test_matmul_dequantizes_every_weight_correctly(kernel_runner, randn, type):
    weights = ops.quantize_matrix(randn(35, 512) + randn(35, 1), type)
    exact, _ = compute_exact_product(weights, np.eye(512))
    # A one-hot input quantizes exactly, so the int8 path has only float rounding error.
    tolerance = 1e-6 if "vnni" in kernel_runner.name else INT16_TOLERANCE
    actual = kernel_runner("mul_mat", weights, np.eye(512, dtype=np.float32))[0, 0]
    assert (np.abs(actual - exact) <= tolerance * np.abs(exact).max(axis=0)).all()


@pytest.mark.parametrize("type", QUANTS)
def test_quantized_matmul_is_at_least_as_accurate_as_ggml(kernel_runner, randn, type):
    weights = ops.quantize_matrix(randn(64, 1024), type)
    inputs = randn(64, 1024) ** 3  # heavy-tailed, like real activations
    exact, _ = compute_exact_product(weights, inputs)
    custom_error, ggml_error = (np.std(run("mul_mat", weights, inputs) - exact) for run in (kernel_runner, ops.run_op))
    # With VNNI, types with 32-element blocks quantize their inputs as ggml does, except for the scale's last bits.
    assert custom_error <= ggml_error * (1.01 if type.endswith("_0") and "vnni" in kernel_runner.name else 0.7)


@pytest.mark.parametrize("type", ["q8_0", "q4_k", "q6_k", "f16"])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_matmul_confines_non_finite_input_to_its_token(kernel_runner, randn, type, non_finite):
    inputs = randn(3, 512)
    inputs[1, 260] = non_finite
    finite = np.isfinite(kernel_runner("mul_mat", ops.quantize_matrix(randn(20, 512), type), inputs)[0, 0])
    assert finite[[0, 2]].all()
    assert not finite[1].any()


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("name", ["output.weight", "token_embd.weight"])
def test_lm_head_label_logits_are_bit_identical_to_full_matmul(kernel_runner, randn, type, name):
    head, hidden = ops.quantize_matrix(randn(301, 256), type)._replace(name=name), randn(3, 256)
    labels = [300, 0, 17, 17, *range(40, 140, 3)]
    expected = np.zeros((1, 1, 3, 301), np.float32)
    expected[..., labels] = kernel_runner("mul_mat", head, hidden)[..., labels]
    np.testing.assert_array_equal(
        kernel_runner.run_across_thread_counts("mul_mat", head, hidden, label_token_ids=labels), expected
    )


@pytest.mark.parametrize(("name", "labels"), [("blk.0.attn_output.weight", [1]), ("output.weight", [1, 40])])
def test_lm_head_computes_all_rows_for_other_tensors_or_invalid_labels(kernel_runner, randn, name, labels):
    weights, inputs = ops.quantize_matrix(randn(40, 256), "q8_0")._replace(name=name), randn(2, 256)
    np.testing.assert_array_equal(
        kernel_runner("mul_mat", weights, inputs, label_token_ids=labels), kernel_runner("mul_mat", weights, inputs)
    )


@pytest.mark.parametrize(("shape", "type"), [((8, 64), np.float32), ((8, 72), np.float16), ((2, 8, 64), np.float16)])
def test_matmul_falls_back_to_ggml_for_unsupported_weights(kernel_runner, randn, shape, type):
    matrix, inputs = randn(*shape).astype(type), randn(2, 5, shape[-1])
    np.testing.assert_array_equal(
        kernel_runner("mul_mat", matrix, inputs, expect_custom=False), ops.run_op("mul_mat", matrix, inputs)
    )
