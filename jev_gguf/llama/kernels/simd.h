// SIMD helpers. Arithmetic uses the full vector width (`FloatVec`, `IntVec`). Data movement always uses 256 bits.
#pragma once

#include <immintrin.h>

#include <initializer_list>
#include <type_traits>

#include "isa.h"
#include "kernel.h"

// For loops over a register tile: an array stays in registers only if every index is a constant.
#define UNROLLED UNROLLED_BY(16)
#define UNROLLED_BY(n) JEV_PRAGMA(GCC unroll n)
#define JEV_PRAGMA(text) _Pragma(#text)

namespace jev {

inline FloatVec splat(float x) { return x - FloatVec{}; }
inline FloatVec max(FloatVec a, FloatVec b) { return a > b ? a : b; }
inline FloatVec min(FloatVec a, FloatVec b) { return a < b ? a : b; }
inline FloatVec to_floats(IntVec x) { return __builtin_convertvector(x, FloatVec); }
inline float to_float(ggml::Half x) { return _cvtsh_ss(x); }

// Broadcasts the four bytes at `address` to every lane.
inline IntVec splat_bytes(const void* address) {
  int32_t x;
  memcpy(&x, address, sizeof x);
  return x - IntVec{};
}

// If `count` < LANES, only `count` floats are accessed, and the other lanes are loaded as zero.
inline FloatVec load(const float* src, int64_t count = LANES) {
  FloatVec x;
  if (__builtin_expect(count >= LANES, true)) {
    memcpy(&x, src, sizeof x);
    return x;
  }
  FloatVec partial{};
  for (int i = 0; i < count; i++) partial[i] = src[i];
  return partial;
}

inline void store(float* dst, FloatVec x, int64_t count = LANES) {
  if (__builtin_expect(count >= LANES, true)) {
    memcpy(dst, &x, sizeof x);
    return;
  }
  for (int i = 0; i < count; i++) dst[i] = x[i];
}

inline __m128i load128(const void* src) { return _mm_loadu_si128(static_cast<const __m128i*>(src)); }
inline __m256i load256(const void* src) { return _mm256_loadu_si256(static_cast<const __m256i*>(src)); }
inline void store128(void* dst, __m128i x) { _mm_storeu_si128(static_cast<__m128i*>(dst), x); }
inline void store256(void* dst, __m256i x) { _mm256_storeu_si256(static_cast<__m256i*>(dst), x); }

// Returns the address of lanes 8 * group to 8 * group + 7 of `vector`.
template <class Vector>
void* get_lane_group(Vector& vector, int group) {
  return reinterpret_cast<char*>(&vector) + 32 * group;
}

template <class Vector, class Combine>
auto reduce8(Vector x, Combine combine) {
  x = combine(x, Vector(_mm256_permute2f128_ps(__m256(x), __m256(x), 1)));
  x = combine(x, Vector(_mm256_permute_ps(__m256(x), 0x4e)));
  return combine(x, Vector(_mm256_permute_ps(__m256(x), 0xb1)))[0];
}

template <class Vector>
auto sum8(Vector x) {
  return reduce8(x, [](Vector a, Vector b) { return a + b; });
}

inline float max8(__m256 x) {
  return reduce8(x, [](__m256 a, __m256 b) { return _mm256_max_ps(a, b); });
}

// Lane i of the result is the horizontal reduction of x[i].
template <class Combine>
[[gnu::always_inline]] inline __m256i reduce_8x8(const __m256i (&x)[8], Combine combine) {
  __m256i pair_results[4], quad_results[2];
  UNROLLED for (int i = 0; i < 4; i++) {
    pair_results[i] =
        combine(_mm256_unpacklo_epi32(x[2 * i], x[2 * i + 1]), _mm256_unpackhi_epi32(x[2 * i], x[2 * i + 1]));
  }
  UNROLLED for (int i = 0; i < 2; i++) {
    const __m256i a = pair_results[2 * i], b = pair_results[2 * i + 1];
    quad_results[i] = combine(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
  }
  return combine(_mm256_permute2x128_si256(quad_results[0], quad_results[1], 0x20),
                 _mm256_permute2x128_si256(quad_results[0], quad_results[1], 0x31));
}

inline __m256 abs8(__m256 x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }

// Copies the low 16 bits of each lane into its high 16 bits.
inline __m256i duplicate_low_halves(__m256i x) { return _mm256_blend_epi16(x, _mm256_slli_epi32(x, 16), 0xaa); }

inline float sum_lanes(FloatVec x) {
  __m256 sum = __m256(load256(&x));
  for (int group = 1; group < LANES / 8; group++) sum += __m256(load256(get_lane_group(x, group)));
  return sum8(sum);
}

constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147182f;
constexpr float ROUNDING_BIAS = 0x1.8p23f;  // adding it rounds a float to an integer in the low mantissa bits

// 2^n, for an integer n within the exponent range of a float.
inline FloatVec exp2_int(FloatVec n) { return FloatVec(((IntVec(n + ROUNDING_BIAS) + 127) & 0xff) << 23); }

// round(log2(e^x)): the integer n for which 2^n is nearest to e^x.
inline FloatVec round_log2_exp(FloatVec x) { return fma(x, splat(LOG2_E), splat(ROUNDING_BIAS)) - ROUNDING_BIAS; }

// e^r, for a range-reduced argument |r| <= ln(2) / 2.
inline FloatVec exp_reduced(FloatVec r) {
  FloatVec series = splat(1.0f / 720);
  UNROLLED for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(coefficient));
  }
  return series;
}

// e^x, accurate to about 2 ULP. It is exactly 1 at 0, exactly 0 below -80, and saturates at x = 80.
inline FloatVec exp(FloatVec x) {
  const FloatVec limit = splat(80), clamped = min(limit, max(-limit, x));  // in this order a NaN passes through
  const FloatVec n = round_log2_exp(clamped);
  const FloatVec r = fma(n, splat(1.90465430e-9f), fma(n, splat(-LN_2), clamped));  // x - n ln 2, in two parts
  return x < -limit ? FloatVec{} : exp_reduced(r) * exp2_int(n);
}

// Transposes 8 x 8 words of 32 bits. row(i) is the address of input row i, and column[j] gets word j of every row.
template <class Row>
[[gnu::always_inline]] inline void transpose8(Row row, __m256i column[8]) {
  UNROLLED for (int half = 0; half < 2; half++) {
    __m256i x[4];  // loading two rows into a register does the step across 128-bit lanes without a shuffle
    UNROLLED for (int i = 0; i < 4; i++) {
      const __m128i low = load128(reinterpret_cast<const char*>(row(i)) + 16 * half);
      const __m128i high = load128(reinterpret_cast<const char*>(row(i + 4)) + 16 * half);
      x[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
    }
    const __m256i low01 = _mm256_unpacklo_epi32(x[0], x[1]), high01 = _mm256_unpackhi_epi32(x[0], x[1]);
    const __m256i low23 = _mm256_unpacklo_epi32(x[2], x[3]), high23 = _mm256_unpackhi_epi32(x[2], x[3]);
    column[4 * half + 0] = _mm256_unpacklo_epi64(low01, low23);
    column[4 * half + 1] = _mm256_unpackhi_epi64(low01, low23);
    column[4 * half + 2] = _mm256_unpacklo_epi64(high01, high23);
    column[4 * half + 3] = _mm256_unpackhi_epi64(high01, high23);
  }
}

// dst[j * dst_stride + i] = src[i * src_stride + j], for a matrix of any size.
inline void transpose(const float* src, int64_t src_stride, int64_t num_rows, int64_t num_columns, float* dst,
                      int64_t dst_stride) {
  if (num_rows < 8 || num_columns < 8) {
    for (int64_t i = 0; i < num_rows; i++) {
      for (int64_t j = 0; j < num_columns; j++) dst[j * dst_stride + i] = src[i * src_stride + j];
    }
    return;
  }
  for (int64_t next_row = 0; next_row < num_rows; next_row += 8) {
    for (int64_t next_column = 0; next_column < num_columns; next_column += 8) {
      const int64_t i = min(next_row, num_rows - 8), j = min(next_column, num_columns - 8);  // the last blocks overlap
      __m256i column[8];
      transpose8([&](int r) { return src + (i + r) * src_stride + j; }, column);
      UNROLLED for (int c = 0; c < 8; c++) { store256(dst + (j + c) * dst_stride + i, column[c]); }
    }
  }
}

// Calls tile(first, size) over `count` items, with tiles of SIZE and at most one smaller. `size` is a compile-time
// constant.
template <int SIZE, class Tile>
[[gnu::always_inline]] inline void for_each_tile(int64_t count, Tile tile, int64_t first = 0) {
  for (; first + SIZE <= count; first += SIZE) tile(first, std::integral_constant<int, SIZE>{});
  if constexpr (SIZE > 1) {
    if (first < count) for_each_tile<SIZE - 1>(count, tile, first);
  }
}

}  // namespace jev
