// CONCAT for the convolution's input: each channel's convolution state, followed by a transposed view of the new
// tokens. ggml copies that one element at a time, with a cache miss for each.
#include "simd.h"

namespace jev {
namespace {

constexpr int CHANNELS_PER_TASK = 64;

bool supports(const Tensor& op, LabelTokens) {
  if (op.op != Op::CONCAT || op.param<int32_t>(0) != 0 || op.ne[3] != 1) return false;
  const Tensor& new_tokens = *op.src[1];
  return op.src[0]->has_float_rows() && new_tokens.type == Type::F32 && new_tokens.nb[1] == sizeof(float);
}

void compute(const Tensor& op, LabelTokens, ThreadGroup& threads) {
  const Tensor &conv_state = *op.src[0], &new_tokens = *op.src[1];
  const int64_t num_groups = ceil_div(op.ne[1], CHANNELS_PER_TASK);
  threads.parallel_for(op.ne[2] * num_groups, [&](int64_t task) {
    const int64_t sequence = task / num_groups, first_channel = task % num_groups * CHANNELS_PER_TASK;
    const int64_t num_channels = min(CHANNELS_PER_TASK, op.ne[1] - first_channel);
    for (int64_t channel = first_channel; channel < first_channel + num_channels; channel++) {
      memcpy(op.row(channel, sequence), conv_state.row(channel, sequence), conv_state.ne[0] * sizeof(float));
    }
    transpose(new_tokens.row(first_channel, sequence), new_tokens.nb[0] / sizeof(float), new_tokens.ne[0], num_channels,
              op.row(first_channel, sequence) + conv_state.ne[0], op.ne[0]);
  });
}

}  // namespace

const Kernel concat_kernel = {supports, compute};

}  // namespace jev
