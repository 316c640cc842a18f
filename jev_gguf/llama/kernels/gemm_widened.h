// GEMM for quantized weights without VNNI. The weights are widened for Int16Gemm, which is then as fast as an 8-bit
// GEMM and more accurate. They are never converted to floats, which would cost as much as multiplying by 30 tokens.
#pragma once

#include "gemm_int16.h"
#include "quants.h"

namespace jev {

template <int GROUP_SIZE, bool HAS_CENTERS>
struct WidenedGemm : Int16Gemm {
  [[gnu::noinline]] static void pack(Type type, const PanelRows& rows, int count, Panel& panel) {
    BytePanel bytes;
    unpack(type, rows, count, bytes);
    for (int v = 0; v < PANEL_VECTORS; v++) widen(bytes, v, count / GROUP_SIZE, {panel, v});
  }

 private:
  static void widen(const BytePanel& bytes, int v, int num_groups, PanelWriter writer) {
    // Bound the L2 norm as if each weight were its group's maximum, which also keeps elements below MAX_ELEMENT.
    __m256 squares{};
    for (int g = 0; g < num_groups; g++) {
      __m256 abs_max = abs8(bytes.step[g][v]) * 128;
      if constexpr (HAS_CENTERS) abs_max += abs8(bytes.center[g][v]);
      squares = fma(abs_max, abs_max, squares);
    }
    const __m256 scale = _mm256_sqrt_ps(squares * float(GROUP_SIZE)) / MAX_L2_NORM;
    const __m256 inverse = 1 / max(scale, splat(1e-20f));

    // Two of a lane's four bytes, each moved to the top of a 16-bit integer. vpmulhrsw then gives byte * ratio / 128.
    const __m256i first_pair =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(-1, 0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13));
    const __m256i second_pair =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(-1, 2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15));
    for (int g = 0; g < num_groups; g++) {
      const __m256i ratio = duplicate_low_halves(_mm256_cvtps_epi32(bytes.step[g][v] * inverse * 128));
      __m256i center{};
      if constexpr (HAS_CENTERS) center = duplicate_low_halves(_mm256_cvtps_epi32(bytes.center[g][v] * inverse));
      UNROLLED for (int k = 0; k < GROUP_SIZE / 4; k++) {
        const int quad = g * (GROUP_SIZE / 4) + k;
        const auto signed_bytes = __m256i(bytes.quads[quad][v] ^ 0x80808080);
        const auto widen_pair = [&](__m256i pair) {
          return _mm256_add_epi16(_mm256_mulhrs_epi16(_mm256_shuffle_epi8(signed_bytes, pair), ratio), center);
        };
        writer.write_quad(quad, widen_pair(first_pair), widen_pair(second_pair));
      }
    }
    writer.finish(scale);
  }
};

}  // namespace jev
