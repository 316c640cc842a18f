// GATED_DELTA_NET: Qwen3.5's linear attention. Each token updates a head's state S (key size x value size) as follows:
//
//     S *= exp(g);    S += k (beta (v - S'k))';    output = S'q / sqrt(size)
//
// The columns of S are independent, so a task keeps a strip of columns in L1 and processes all tokens on it. A token's
// update, its output and the next token's S'k are fused into one pass over the strip.
#include <cmath>

#include "simd.h"

namespace jev {
namespace {

constexpr int STRIP_VECTORS = 2;
constexpr int STRIP_COLUMNS = STRIP_VECTORS * LANES;
constexpr int MAX_HEAD_SIZE = 128;

bool supports(const Tensor& op, LabelTokens) {
  if (op.op != Op::GATED_DELTA_NET) return false;
  const int64_t size = op.src[2]->ne[0];
  const bool has_scalar_gate = op.src[3]->ne[0] == 1, final_state_only = op.param<int32_t>(0) == 1;
  return has_scalar_gate && final_state_only && size % STRIP_COLUMNS == 0 && size <= MAX_HEAD_SIZE &&
         op.src[2]->ne[2] > 0;
}

void compute_strip(const Tensor& op, int64_t sequence, int64_t head, int64_t first_column) {
  const Tensor &q = *op.src[0], &k = *op.src[1], &v = *op.src[2], &g = *op.src[3], &beta = *op.src[4];
  const int64_t size = v.ne[0], num_heads = v.ne[1], num_tokens = v.ne[2], num_sequences = v.ne[3];
  // There can be fewer query and key heads than value heads; they are assigned round-robin.
  const auto get_qk_row = [&](const Tensor& x, int64_t t) {
    return x.row(head % x.ne[1], t, sequence / (num_sequences / x.ne[3]));
  };

  // ggml stores S in column-major order. Here each SIMD lane holds one column.
  FloatVec state[MAX_HEAD_SIZE][STRIP_VECTORS];
  float* const state_data = reinterpret_cast<float*>(state);
  transpose(op.src[5]->row(first_column, head, sequence), size, STRIP_COLUMNS, size, state_data, STRIP_COLUMNS);

  // S'k for the next token, before its decay. The summation order matches the loop below, so results are bit-identical
  // for any chunk boundaries.
  FloatVec state_dot_key[STRIP_VECTORS] = {};
  const float* key = get_qk_row(k, 0);
  for (int64_t i = 0; i < size; i++) {
    UNROLLED for (int u = 0; u < STRIP_VECTORS; u++) {
      state_dot_key[u] = fma(state[i][u], splat(key[i]), state_dot_key[u]);
    }
  }

  const float scale = 1 / std::sqrt(float(size));
  for (int64_t t = 0; t < num_tokens; t++) {
    const float *query = get_qk_row(q, t), *next_key = get_qk_row(k, min(t + 1, num_tokens - 1));
    const float decay = std::exp(*g.row(head, t, sequence));
    FloatVec delta[STRIP_VECTORS], output[STRIP_VECTORS] = {};
    UNROLLED for (int u = 0; u < STRIP_VECTORS; u++) {
      const FloatVec value = load(v.row(head, t, sequence) + first_column + u * LANES);
      delta[u] = fma(state_dot_key[u], splat(-decay), value) * *beta.row(head, t, sequence);
      state_dot_key[u] = FloatVec{};
    }
    UNROLLED_BY(4) for (int64_t i = 0; i < size; i++) {
      const FloatVec key_i = splat(key[i]), query_i = splat(query[i]), next_key_i = splat(next_key[i]);
      UNROLLED for (int u = 0; u < STRIP_VECTORS; u++) {
        const FloatVec updated = fma(delta[u], key_i, state[i][u] * decay);
        state[i][u] = updated;
        output[u] = fma(updated, query_i, output[u]);
        state_dot_key[u] = fma(updated, next_key_i, state_dot_key[u]);
      }
    }
    float* dst = op.row(sequence * num_tokens + t) + head * size + first_column;
    UNROLLED for (int u = 0; u < STRIP_VECTORS; u++) { store(dst + u * LANES, output[u] * scale); }
    key = next_key;
  }

  // The final states follow the outputs of all the tokens.
  float* final_state =
      op.row(num_sequences * num_tokens) + ((sequence * num_heads + head) * size + first_column) * size;
  transpose(state_data, STRIP_COLUMNS, size, STRIP_COLUMNS, final_state, size);
}

void compute(const Tensor& op, LabelTokens, ThreadGroup& threads) {
  const Tensor& v = *op.src[2];
  const int64_t num_strips = v.ne[0] / STRIP_COLUMNS, num_heads = v.ne[1];
  threads.parallel_for(v.ne[3] * num_heads * num_strips, [&](int64_t task) {
    compute_strip(op, task / num_strips / num_heads, task / num_strips % num_heads, task % num_strips * STRIP_COLUMNS);
  });
}

}  // namespace

const Kernel delta_net_kernel = {supports, compute};

}  // namespace jev
