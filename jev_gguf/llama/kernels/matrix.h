// Slicing a matmul operand's rows, and reading them as floats.
#pragma once

#include "simd.h"

namespace jev {

// Rows are multiplied one slice at a time. The size equals a K-quant block, and a packed slice fits in L1.
constexpr int SLICE_SIZE = 256;

// Returns the byte size of SLICE_SIZE elements, or 0 for an unsupported type.
constexpr size_t get_slice_bytes(Type type) {
  switch (type) {
    case Type::F32:
      return SLICE_SIZE * sizeof(float);
    case Type::F16:
    case Type::BF16:
      return SLICE_SIZE * sizeof(ggml::Half);
    case Type::Q4_0:
      return SLICE_SIZE / 32 * sizeof(ggml::BlockQ4_0);
    case Type::Q5_0:
      return SLICE_SIZE / 32 * sizeof(ggml::BlockQ5_0);
    case Type::Q8_0:
      return SLICE_SIZE / 32 * sizeof(ggml::BlockQ8_0);
    case Type::Q4_K:
      return sizeof(ggml::BlockQ4_K);
    case Type::Q5_K:
      return sizeof(ggml::BlockQ5_K);
    case Type::Q6_K:
      return sizeof(ggml::BlockQ6_K);
    default:
      return 0;
  }
}

inline size_t get_row_bytes(const Tensor& tensor) { return get_slice_bytes(tensor.type) * tensor.ne[0] / SLICE_SIZE; }

// Returns `count` elements of an F32, F16 or BF16 slice as floats, converting into `buffer` if needed. `count` must be
// a multiple of 8.
inline const float* read_slice(Type type, const char* slice, int64_t count, float buffer[SLICE_SIZE]) {
  if (type == Type::F32) return reinterpret_cast<const float*>(slice);
  if (type == Type::F16) {
    for (int64_t i = 0; i < count; i += 8) _mm256_storeu_ps(buffer + i, _mm256_cvtph_ps(load128(slice + 2 * i)));
  } else {
    for (int64_t i = 0; i < count; i += 8)
      store256(buffer + i, _mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(slice + 2 * i)), 16));
  }
  return buffer;
}

}  // namespace jev
