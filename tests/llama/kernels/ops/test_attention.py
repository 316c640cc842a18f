import numpy as np
import pytest

from jev_gguf.llama.kernels import ops


def make_qkv(randn, num_tokens, kv_length, heads=4, key_heads=2, size=64, value_size=None, sequences=1):
    """Return Q, K and V, token-major and viewed by head as in llama.cpp. Q is exact in F16, to which ggml rounds it."""
    q = randn(sequences, num_tokens, heads, size).astype(np.float16).astype(np.float32)
    k = randn(sequences, kv_length, key_heads, size).astype(np.float16)
    v = randn(sequences, kv_length, key_heads, value_size or size).astype(np.float16)
    return [x.transpose(0, 2, 1, 3) for x in (q, k, v)]


def make_causal_mask(num_tokens, kv_length, n_past):
    return np.where(np.tri(num_tokens, kv_length, n_past), 0, -np.inf).astype(np.float16)


def assert_matches_ggml(kernel_runner, *arguments, op="flash_attn_ext", **options):
    expected = ops.run_op(op, *arguments, **options)
    np.testing.assert_allclose(
        kernel_runner.run_across_thread_counts(op, *arguments, **options), expected, atol=3e-5, equal_nan=False
    )


@pytest.mark.parametrize(("num_tokens", "n_past"), [(1, 0), (1, 300), (2, 47), (17, 48), (83, 39), (513, 0)])
def test_causal_attention_matches_ggml(kernel_runner, randn, num_tokens, n_past):
    kv_length = num_tokens + n_past + 21
    qkv = make_qkv(randn, num_tokens, kv_length, heads=2, key_heads=1)
    assert_matches_ggml(kernel_runner, *qkv, make_causal_mask(num_tokens, kv_length, n_past), 0.125, 0.0, 0.0)


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 8, "key_heads": 2, "size": 256},
        {"heads": 8, "key_heads": 1, "size": 512},
        {"heads": 9, "key_heads": 3},
        {"heads": 3, "key_heads": 3, "size": 72},
        {"size": 100, "value_size": 37},
        {"sequences": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("masked", [True, False])
def test_attention_supports_any_head_count_and_size(kernel_runner, randn, shape, masked):
    mask = make_causal_mask(19, 70, 40) if masked else None
    assert_matches_ggml(kernel_runner, *make_qkv(randn, 19, 70, **shape), mask, 0.1, 0.0, 0.0)


def test_attention_applies_soft_cap(kernel_runner, randn):
    assert_matches_ggml(kernel_runner, *make_qkv(randn, 9, 60), make_causal_mask(9, 60, 30), 1.0, 0.0, 5.0)


def test_attention_applies_alibi(kernel_runner, randn):
    distances = (np.arange(60) - np.arange(30, 39)[:, None] + make_causal_mask(9, 60, 30)).astype(np.float16)
    assert_matches_ggml(kernel_runner, *make_qkv(randn, 9, 60, heads=6), distances, 0.125, 8.0, 0.0)


def test_attention_applies_sinks(kernel_runner, randn):
    assert_matches_ggml(
        kernel_runner, *make_qkv(randn, 9, 60), make_causal_mask(9, 60, 30), 0.125, 0.0, 0.0, sinks=3 * randn(4)
    )


def test_attention_supports_per_sequence_masks_and_cache_rows(kernel_runner, randn):
    q, (_, k, v) = make_qkv(randn, 7, 1, sequences=3)[0], make_qkv(randn, 1, 200)
    rows = np.argsort(randn(3, 200))[:, :64].astype(np.int32)
    mask = np.stack([make_causal_mask(7, 64, n_past)[None] for n_past in (0, 20, 50)])
    rows[(mask == -np.inf).all(axis=(1, 2))] = -1
    assert_matches_ggml(kernel_runner, q, k, v, mask, rows, 0.125, 0.0, 0.0, op="flash_attn_ext_rows")


def test_attention_handles_huge_scores_and_fully_masked_query(kernel_runner, randn):
    mask = make_causal_mask(9, 100, 80)
    mask[4] = -np.inf
    assert_matches_ggml(kernel_runner, *make_qkv(randn, 9, 100), mask, 1e6, 0.0, 0.0)


def test_attention_is_bit_identical_for_any_chunk_boundary(kernel_runner, randn):
    (q, k, v), mask = make_qkv(randn, 130, 256), make_causal_mask(130, 256, 0)
    mask[np.tri(130, 256, -70, dtype=bool)] = -np.inf  # a sliding window
    expected = kernel_runner("flash_attn_ext", q, k, v, mask, 0.125, 0.0, 0.0)
    for start, end in [(0, 1), (0, 47), (5, 49), (48, 96), (95, 97), (121, 130)]:
        partial_k, partial_v = k.copy(), v.copy()
        partial_k[:, :, end:] = partial_v[:, :, end:] = np.nan  # stale data from another prompt
        actual = kernel_runner(
            "flash_attn_ext", q[:, :, start:end], partial_k, partial_v, mask[start:end], 0.125, 0.0, 0.0
        )
        np.testing.assert_array_equal(actual, expected[:, start:end])


@pytest.mark.parametrize("scale", [0.125, 1.0])
def test_attention_is_bit_identical_for_any_window_offset(kernel_runner, randn, scale):
    (q, k, v), mask = make_qkv(randn, 20, 256), make_causal_mask(20, 256, 200)
    mask[np.tri(20, 256, 50, dtype=bool)] = -np.inf
    expected = kernel_runner("flash_attn_ext", q, k, v, mask, scale, 0.0, 0.0)
    for dropped in (1, 17, 51):
        shifted_inputs = k[:, :, dropped:], v[:, :, dropped:], mask[:, dropped:].copy()
        np.testing.assert_array_equal(kernel_runner("flash_attn_ext", q, *shifted_inputs, scale, 0.0, 0.0), expected)


def test_attention_falls_back_to_ggml_for_f32_cache(kernel_runner, randn):
    arguments = (*(x.astype(np.float32) for x in make_qkv(randn, 3, 8)), None, 0.125, 0.0, 0.0)
    expected = ops.run_op("flash_attn_ext", *arguments)
    np.testing.assert_array_equal(kernel_runner("flash_attn_ext", *arguments, expect_custom=False), expected)
