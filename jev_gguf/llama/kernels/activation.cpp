// Sigmoid-based activations: SIGMOID, SILU, GELU, GEGLU and SWIGLU. ggml's sigmoid is scalar, and its GELU uses an F16
// lookup table.
#include "simd.h"

namespace jev {
namespace {

using ggml::GluOp;
using ggml::UnaryOp;

// x * sigmoid(gate). Below the range of `exp` the sigmoid is 0, however large x is.
inline FloatVec apply_sigmoid_gate(FloatVec x, FloatVec gate) { return gate < -80 ? x * 0 : x / (1 + exp(-gate)); }

// The tanh approximation, as in ggml: (1 + tanh(y)) / 2 is sigmoid(2y).
inline FloatVec gelu(FloatVec x) {
  return apply_sigmoid_gate(x, x * fma(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
}

bool supports(const Tensor& op, LabelTokens) {
  if ((op.op != Op::UNARY && op.op != Op::GLU) || !op.has_float_rows() || !op.src[0]->has_float_rows()) return false;
  if (op.op == Op::GLU) {
    const auto kind = op.param<GluOp>(0);
    return (kind == GluOp::GEGLU || kind == GluOp::SWIGLU) && op.src[1] && op.src[1]->has_float_rows();
  }
  const auto kind = op.param<UnaryOp>(0);
  return kind == UnaryOp::SIGMOID || kind == UnaryOp::SILU || kind == UnaryOp::GELU;
}

// dst = function(x, y), where y is the op's second input, or x if it has only one.
template <class Function>
void map_rows(const Tensor& op, ThreadGroup& threads, Function function) {
  const int64_t width = op.ne[0];
  threads.parallel_for_rows(op.rows(), width, [&](int64_t row) {
    const float *x = op.src[0]->flat_row(row), *y = op.src[1] ? op.src[1]->flat_row(row) : x;
    float* dst = op.flat_row(row);
    for (int64_t i = 0; i < width; i += LANES) {
      store(dst + i, function(load(x + i, width - i), load(y + i, width - i)), width - i);
    }
  });
}

void compute(const Tensor& op, LabelTokens, ThreadGroup& threads) {
  if (op.op == Op::GLU) {
    switch (op.param<GluOp>(0)) {
      case GluOp::GEGLU:
        return map_rows(op, threads, [](FloatVec x, FloatVec y) { return gelu(x) * y; });
      case GluOp::SWIGLU:
        return map_rows(op, threads, [](FloatVec x, FloatVec y) { return apply_sigmoid_gate(x, x) * y; });
    }
  }
  switch (op.param<UnaryOp>(0)) {
    case UnaryOp::SIGMOID:
      return map_rows(op, threads, [](FloatVec x, FloatVec) { return apply_sigmoid_gate(splat(1), x); });
    case UnaryOp::SILU:
      return map_rows(op, threads, [](FloatVec x, FloatVec) { return apply_sigmoid_gate(x, x); });
    case UnaryOp::GELU:
      return map_rows(op, threads, [](FloatVec x, FloatVec) { return gelu(x); });
  }
}

}  // namespace

const Kernel activation_kernel = {supports, compute};

}  // namespace jev
