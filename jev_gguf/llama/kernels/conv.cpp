// SSM_CONV: a depthwise causal convolution over time, with four taps.
//
// The input has one row per channel and the output one row per token. A task transposes a few channels into L1, so that
// each SIMD lane holds one channel and the taps are four vector multiplications.
#include "simd.h"

namespace jev {
namespace {

constexpr int TAPS = 4;
constexpr int CHANNELS_PER_TASK = 64, VECTORS_PER_TASK = CHANNELS_PER_TASK / LANES;
constexpr int TOKENS_PER_STEP = 61;  // 16 KiB, including the three preceding tokens

bool supports(const Tensor& op, LabelTokens) {
  return op.op == Op::SSM_CONV && op.src[0]->has_float_rows() && op.src[1]->has_float_rows() &&
         op.src[1]->ne[0] == TAPS && op.ne[0] % CHANNELS_PER_TASK == 0;
}

void convolve(const Tensor& op, int64_t sequence, int64_t first_channel) {
  const Tensor &input = *op.src[0], &weights = *op.src[1];
  FloatVec taps[TAPS][VECTORS_PER_TASK], window[TOKENS_PER_STEP + TAPS - 1][VECTORS_PER_TASK];
  transpose(weights.row(first_channel), weights.nb[1] / sizeof(float), CHANNELS_PER_TASK, TAPS,
            reinterpret_cast<float*>(taps), CHANNELS_PER_TASK);
  for (int64_t first_token = 0; first_token < op.ne[1]; first_token += TOKENS_PER_STEP) {
    const int64_t num_tokens = min(TOKENS_PER_STEP, op.ne[1] - first_token);
    transpose(input.row(first_channel, sequence) + first_token, input.nb[1] / sizeof(float), CHANNELS_PER_TASK,
              num_tokens + TAPS - 1, reinterpret_cast<float*>(window), CHANNELS_PER_TASK);
    for (int64_t t = 0; t < num_tokens; t++) {
      float* dst = op.row(first_token + t, sequence) + first_channel;
      UNROLLED for (int v = 0; v < VECTORS_PER_TASK; v++) {
        FloatVec sum{};
        UNROLLED for (int tap = 0; tap < TAPS; tap++) { sum = fma(window[t + tap][v], taps[tap][v], sum); }
        store(dst + v * LANES, sum);
      }
    }
  }
}

void compute(const Tensor& op, LabelTokens, ThreadGroup& threads) {
  const int64_t num_groups = op.ne[0] / CHANNELS_PER_TASK;
  threads.parallel_for(op.ne[2] * num_groups,
                       [&](int64_t task) { convolve(op, task / num_groups, task % num_groups * CHANNELS_PER_TASK); });
}

}  // namespace

const Kernel conv_kernel = {supports, compute};

}  // namespace jev
