// NORM and RMS_NORM, which ggml sums one element at a time in double precision. An RMS_NORM followed by a MUL never
// reaches this kernel, because ggml fuses the two before it calls the hook.
#include <cmath>

#include "simd.h"

namespace jev {
namespace {

bool supports(const Tensor& op, LabelTokens) {
  return (op.op == Op::NORM || op.op == Op::RMS_NORM) && op.has_float_rows() && op.src[0]->has_float_rows() &&
         op.ne[0] % (2 * LANES) == 0;
}

// Returns the mean of term(x), using two independent accumulators to hide the addition latency.
template <class Term>
float compute_mean(const float* x, int64_t width, Term term) {
  FloatVec even{}, odd{};
  for (int64_t i = 0; i < width; i += 2 * LANES) {
    even += term(load(x + i));
    odd += term(load(x + i + LANES));
  }
  return sum_lanes(even + odd) / width;
}

void compute(const Tensor& op, LabelTokens, ThreadGroup& threads) {
  const int64_t width = op.ne[0];
  const float epsilon = op.param<float>(0);
  threads.parallel_for_rows(op.rows(), width, [&](int64_t row) {
    const float* x = op.src[0]->flat_row(row);
    const float center = op.op == Op::NORM ? compute_mean(x, width, [](FloatVec value) { return value; }) : 0;
    const float variance = compute_mean(x, width, [&](FloatVec value) { return (value - center) * (value - center); });
    const float scale = 1 / std::sqrt(variance + epsilon);
    float* dst = op.flat_row(row);
    for (int64_t i = 0; i < width; i += LANES) store(dst + i, (load(x + i) - center) * scale);
  });
}

}  // namespace

const Kernel norm_kernel = {supports, compute};

}  // namespace jev
