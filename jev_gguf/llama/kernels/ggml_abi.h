// The ggml struct layouts and enum values that the kernels use, as of the pinned llama-cpp-python.
//
// They are duplicated here so that the package builds without llama.cpp installed. The loader rejects any other
// version, and test_abi.py checks this file against the installed ggml.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ggml {

enum class Type : int32_t {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q5_0 = 6,
  Q8_0 = 8,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  I32 = 26,
  BF16 = 30
};

enum class Op : int32_t {
  NONE = 0,
  CONCAT = 21,
  NORM = 23,
  RMS_NORM = 24,
  MUL_MAT = 28,
  RESHAPE = 35,
  FLASH_ATTN_EXT = 71,
  SSM_CONV = 73,
  GATED_DELTA_NET = 83,
  UNARY = 89,
  GLU = 98,
};

enum class UnaryOp : int32_t { SIGMOID = 7, GELU = 8, SILU = 10 };
enum class GluOp : int32_t { GEGLU = 1, SWIGLU = 2 };

// ggml_tensor. Dimension 0 is the innermost, so a matrix has ne[1] rows of ne[0] elements.
struct Tensor {
  Type type;
  void* buffer;
  int64_t ne[4];  // elements
  size_t nb[4];   // strides, in bytes
  Op op;
  int32_t op_params[16];
  int32_t flags;
  Tensor* src[10];
  Tensor* view_src;
  size_t view_offs;
  void* data;
  char name[64];
  void* extra;          // set on weights that ggml has repacked into another layout
  const void* padding;  // ggml zeroes these eight bytes and never reads them; see hook.cpp

  template <class T>
  T param(int index) const {
    T value;
    memcpy(&value, &op_params[index], sizeof value);
    return value;
  }

  template <class T = float>
  T* row(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
    return reinterpret_cast<T*>(static_cast<char*>(data) + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]);
  }

  // The number of rows with dimensions 1 to 3 flattened.
  int64_t rows() const { return ne[1] * ne[2] * ne[3]; }

  template <class T = float>
  T* flat_row(int64_t index) const {
    return index < ne[1] ? row<T>(index) : row<T>(index % ne[1], index / ne[1] % ne[2], index / ne[1] / ne[2]);
  }

  bool has_float_rows() const { return type == Type::F32 && nb[0] == sizeof(float); }
};

// The leading fields of ggml_compute_params: one thread's parameters for an op.
struct ComputeParams {
  int ith, nth;
  size_t wsize;
  void* wdata;  // the work buffer, shared by the threads
  void* threadpool;
};

using Half = uint16_t;

// weight = d * (q - 8)
struct BlockQ4_0 {
  Half d;
  uint8_t qs[16];
};

// weight = d * (q - 16)
struct BlockQ5_0 {
  Half d;
  uint8_t qh[4];
  uint8_t qs[16];
};

// weight = d * qs
struct BlockQ8_0 {
  Half d;
  int8_t qs[32];
};

// Eight groups of 32. weight = d * scale * q - dmin * min, with a 6-bit scale and min for each group.
struct BlockQ4_K {
  Half d, dmin;
  uint8_t scales[12];
  uint8_t qs[128];
};

struct BlockQ5_K {
  Half d, dmin;
  uint8_t scales[12];
  uint8_t qh[32];
  uint8_t qs[128];
};

// Sixteen groups of 16. weight = d * scale * (q - 32)
struct BlockQ6_K {
  uint8_t ql[128];
  uint8_t qh[64];
  int8_t scales[16];
  Half d;
};

}  // namespace ggml
