// dst[token][row] = dot(weights[row], inputs[token]). Also used by the LM head kernel.
#pragma once

#include "matrix.h"

namespace jev {

bool supports_matmul(const Tensor& op);
size_t get_matmul_scratch_bytes(const Tensor& weights, const Tensor& inputs);
void compute_matmul(const Tensor& weights, const Tensor& inputs, float* dst, char* scratch, ThreadGroup& threads);

}  // namespace jev
