// A portable replacement for isa.h, so that a CPU without VNNI can test the VNNI kernels at their native vector width.
#define JEV_ISA_H
#define JEV_VNNI 1

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace jev {

constexpr int LANES = EMULATED_LANES, REGISTERS = 2 * LANES;

using FloatVec = float __attribute__((vector_size(4 * LANES), aligned(4 * LANES)));
using IntVec = int32_t __attribute__((vector_size(4 * LANES), aligned(4 * LANES)));
using UintVec = uint32_t __attribute__((vector_size(4 * LANES), aligned(4 * LANES)));

[[gnu::noinline]] inline FloatVec fma(FloatVec a, FloatVec b, FloatVec c) {
  for (int lane = 0; lane < LANES; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

[[gnu::noinline]] inline FloatVec low_halves_to_floats(UintVec x) {
  FloatVec floats{};
  for (int lane = 0; lane < LANES; lane++) floats[lane] = _cvtsh_ss(x[lane] & 0xffff);
  return floats;
}

[[gnu::noinline]] inline void transpose_words(const char* const* rows, size_t offset, UintVec words[4]) {
  uint32_t columns[4][LANES];
  for (int i = 0; i < 4; i++) {
    for (int lane = 0; lane < LANES; lane++) memcpy(&columns[i][lane], rows[lane] + offset + 4 * i, 4);
  }
  memcpy(words, columns, sizeof columns);
}

[[gnu::noinline]] inline void add_dot4(IntVec& sum, IntVec unsigned_bytes, IntVec signed_bytes) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (unsigned_bytes >> shift & 255) * (((signed_bytes >> shift & 255) ^ 128) - 128);
  }
}

[[gnu::noinline]] inline void add_dot2(IntVec& sum, IntVec a, IntVec b) {
  const auto low = [](IntVec x) { return ((x & 65535) ^ 32768) - 32768; };
  sum += low(a) * low(b) + (a >> 16) * (b >> 16);
}

}  // namespace jev
