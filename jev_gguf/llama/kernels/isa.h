// The primitives that differ between instruction sets. The kernels are compiled into one library per instruction set.
#ifndef JEV_ISA_H  // not `#pragma once`: the tests replace this file with emulated_isa.h
#define JEV_ISA_H

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

namespace jev {

#if defined(__AVX512VNNI__)
constexpr int LANES = 16, REGISTERS = 32;
#define JEV_VNNI 1
#define JEV_VNNI_ENCODING ""
#elif defined(__AVXVNNI__)
constexpr int LANES = 8, REGISTERS = 16;
#define JEV_VNNI 1
#define JEV_VNNI_ENCODING "%{vex%} "
#else
constexpr int LANES = 8, REGISTERS = 16;
#define JEV_VNNI 0
#endif

using FloatVec = float __attribute__((vector_size(4 * LANES)));
using IntVec = int32_t __attribute__((vector_size(4 * LANES)));
using UintVec = uint32_t __attribute__((vector_size(4 * LANES)));  // for bit fields, and for sums that may wrap

// a * b + c, rounded once. Automatic contraction is disabled, because the compiler might fuse two tiles differently.
inline FloatVec fma(FloatVec a, FloatVec b, FloatVec c) {
#if defined(__AVX512VNNI__)
  return _mm512_fmadd_ps(a, b, c);
#else
  return _mm256_fmadd_ps(a, b, c);
#endif
}

// AVX-512 intrinsics are used with a full mask where GCC 12 warns that their unmasked form reads an undefined value.

// Converts the F16 value in the low 16 bits of each lane.
inline FloatVec low_halves_to_floats(UintVec x) {
#if defined(__AVX512VNNI__)
  return _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x)));
#else
  const auto low = __m256i(x & 0xffff);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#endif
}

// Reads 16 bytes at `offset` in each of LANES rows. words[i] receives the i-th 32-bit word, with one lane per row.
[[gnu::always_inline]] inline void transpose_words(const char* const* rows, size_t offset, UintVec words[4]) {
  const auto load_row = [&](int row) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(rows[row] + offset)); };
#if defined(__AVX512VNNI__)
  const auto load_every_fourth_row = [&](int row) {
    const __m512i two_rows = _mm512_inserti32x4(_mm512_castsi128_si512(load_row(row)), load_row(row + 4), 1);
    return _mm512_inserti32x4(_mm512_inserti32x4(two_rows, load_row(row + 8), 2), load_row(row + 12), 3);
  };
#define JEV_UNPACK(kind, a, b) _mm512_maskz_unpack##kind(-1, a, b)
#else
  const auto load_every_fourth_row = [&](int row) { return _mm256_set_m128i(load_row(row + 4), load_row(row)); };
#define JEV_UNPACK(kind, a, b) _mm256_unpack##kind(a, b)
#endif
  const auto a = load_every_fourth_row(0), b = load_every_fourth_row(1), c = load_every_fourth_row(2),
             d = load_every_fourth_row(3);
  const auto low_ab = JEV_UNPACK(lo_epi32, a, b), high_ab = JEV_UNPACK(hi_epi32, a, b);
  const auto low_cd = JEV_UNPACK(lo_epi32, c, d), high_cd = JEV_UNPACK(hi_epi32, c, d);
  words[0] = UintVec(JEV_UNPACK(lo_epi64, low_ab, low_cd));
  words[1] = UintVec(JEV_UNPACK(hi_epi64, low_ab, low_cd));
  words[2] = UintVec(JEV_UNPACK(lo_epi64, high_ab, high_cd));
  words[3] = UintVec(JEV_UNPACK(hi_epi64, high_ab, high_cd));
}

#if JEV_VNNI
// Inline assembly, because GCC copies the accumulator before and after each of these intrinsics.

// Adds the dot product of four unsigned bytes and four signed bytes to each lane of `sum`.
inline void add_dot4(IntVec& sum, IntVec unsigned_bytes, IntVec signed_bytes) {
  asm(JEV_VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
}

// Adds the dot product of two pairs of 16-bit integers to each lane of `sum`.
inline void add_dot2(IntVec& sum, IntVec a, IntVec b) {
  asm(JEV_VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
#else
inline void add_dot2(IntVec& sum, IntVec a, IntVec b) {
  // The addition is assembly so that the compiler keeps each sum in one register and the additions in order.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(__m256i(a), __m256i(b))));
}
#endif

}  // namespace jev

#endif
