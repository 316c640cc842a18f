// GEMM in 16-bit integers, for F16 and BF16 weights: twice as many multiplications per instruction as F32.
//
// Each slice of a row or of a token has one scale, chosen so that its integers have an L2 norm of at most sqrt(2^31).
// By Cauchy-Schwarz, the dot product of two slices then cannot overflow, so an entire slice is accumulated in
// registers. The error is about 1e-4 of a typical element, similar to rounding to F16.
#pragma once

#include <cfloat>
#include <cmath>

#include "panel.h"

namespace jev {

struct Int16Gemm {
  static constexpr int TILE_TOKENS = JEV_VNNI ? REGISTERS * 3 / 8 : 4;

  // Without VNNI, multiplication is the bottleneck, and Winograd's inner product (1968) halves it:
  //     x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
  // The last two terms each depend on one operand, and are precomputed into its `offset`. Partial sums may wrap around;
  // the total is exact.
  static constexpr bool WINOGRAD = !JEV_VNNI;

  static constexpr int LOOP_ELEMENTS = 16;     // per inner loop iteration; divides the row length
  static constexpr float MAX_L2_NORM = 46300;  // sqrt(2^31), minus a margin for rounding
  static constexpr float MAX_ELEMENT = 16383;  // so that x + w fits in 16 bits

  struct PackedToken {
    int16_t q[SLICE_SIZE];
    float scale;
    int32_t offset;
  };

  struct Panel {
    IntVec pairs[SLICE_SIZE / 2][PANEL_VECTORS];  // a lane has two consecutive weights of its row
    FloatVec scale[PANEL_VECTORS];
    IntVec offset[PANEL_VECTORS];
  };

  static void quantize(const float* x, int count, PackedToken& token) {
    token.scale = compute_scale(x, count);
    to_int16(x, count, token.scale, token.q);
    token.offset = 0;
    if constexpr (WINOGRAD) {
      __m256i sum{};
      for (int i = 0; i < count; i += 16) {
        const __m256i q = load256(token.q + i);  // the shift aligns each even pair with the next, and zeroes odd pairs
        sum = _mm256_sub_epi32(sum, _mm256_madd_epi16(q, _mm256_srli_epi64(q, 32)));
      }
      token.offset = sum8(__v8su(sum));
    }
  }

  [[gnu::noinline]] static void pack(Type type, const PanelRows& rows, int count, Panel& panel) {
    for (int group = 0; group < PANEL_ROWS / 8; group++) pack_eight_rows(type, rows + 8 * group, count, {panel, group});
  }

  // Adds the product of a panel and TOKENS tokens to their sums.
  template <int TOKENS>
  [[gnu::noinline]] static void multiply_tile(const Panel& panel, const PackedToken* tokens, int count,
                                              PanelSums* sums) {
    IntVec dot[TOKENS][PANEL_VECTORS];
    UNROLLED for (int t = 0; t < TOKENS; t++) {
      UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        dot[t][v] = WINOGRAD ? IntVec(UintVec(panel.offset[v]) + uint32_t(tokens[t].offset)) : IntVec{};
      }
    }
    for (int64_t iteration = 0; iteration < count / LOOP_ELEMENTS; iteration++) {
      prefetch_next_tile<TOKENS * LOOP_ELEMENTS * sizeof(int16_t)>(tokens + TOKENS, iteration);
      UNROLLED for (int step = 0; step < LOOP_ELEMENTS; step += WINOGRAD ? 4 : 2) {
        const auto* w = panel.pairs + iteration * (LOOP_ELEMENTS / 2) + step / 2;
        UNROLLED for (int t = 0; t < TOKENS; t++) {
          const int16_t* x = tokens[t].q + iteration * LOOP_ELEMENTS + step;
          UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            if constexpr (WINOGRAD) {
              add_dot2(dot[t][v], add_pairs(splat_bytes(x), w[1][v]), add_pairs(splat_bytes(x + 2), w[0][v]));
            } else {
              add_dot2(dot[t][v], splat_bytes(x), w[0][v]);
            }
          }
        }
      }
    }
    UNROLLED for (int t = 0; t < TOKENS; t++) {
      UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        sums[t][v] = fma(to_floats(dot[t][v]), panel.scale[v] * tokens[t].scale, sums[t][v]);
      }
    }
  }

 protected:
  static IntVec add_pairs(IntVec a, IntVec b) {
    using Shorts = uint16_t __attribute__((vector_size(sizeof(IntVec))));
    return IntVec(Shorts(a) + Shorts(b));
  }

  // Returns the scale for `count` floats; `count` is a multiple of 16. A NaN or an infinity propagates to the scale.
  static float compute_scale(const float* x, int count) {
    __m256 abs_maxima[2] = {}, squares[2] = {};
    for (int i = 0; i < count; i += 16) {
      UNROLLED for (int half = 0; half < 2; half++) {
        const __m256 value = _mm256_loadu_ps(x + i + 8 * half);
        abs_maxima[half] = _mm256_max_ps(abs_maxima[half], abs8(value));
        squares[half] = _mm256_fmadd_ps(value, value, squares[half]);
      }
    }
    const float abs_max = max8(_mm256_max_ps(abs_maxima[0], abs_maxima[1]));
    float scale = std::sqrt(sum8(squares[0] + squares[1])) / MAX_L2_NORM;
    const bool squares_out_of_range = abs_max < 1e-15f || abs_max > 1e15f;
    if (squares_out_of_range && !std::isnan(scale)) scale = abs_max * (std::sqrt(float(SLICE_SIZE)) / MAX_L2_NORM);
    return scale < abs_max / MAX_ELEMENT ? abs_max / MAX_ELEMENT : scale;
  }

  static void to_int16(const float* x, int count, float scale, int16_t* q) {
    const float inverse = scale >= FLT_MIN ? 1 / scale : 0;
    for (int i = 0; i < count; i += 16) {
      const __m256i low = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i) * inverse);
      const __m256i high = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i + 8) * inverse);
      store256(q + i, _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8));
    }
  }

  // Writes eight rows into the corresponding eight lanes of a panel.
  struct PanelWriter {
    Panel& panel;
    int group;
    __m256i offset{};

    // Weights 4 * quad to 4 * quad + 3 of each row.
    void write_quad(int64_t quad, __m256i first_pair, __m256i second_pair) {
      store256(get_lane_group(panel.pairs[2 * quad], group), first_pair);
      store256(get_lane_group(panel.pairs[2 * quad + 1], group), second_pair);
      if constexpr (WINOGRAD) offset = _mm256_sub_epi32(offset, _mm256_madd_epi16(first_pair, second_pair));
    }

    void finish(__m256 scale) {
      store256(get_lane_group(panel.scale, group), __m256i(scale));
      store256(get_lane_group(panel.offset, group), offset);
    }
  };

  [[gnu::always_inline]] static void pack_eight_rows(Type type, const char* const* rows, int count,
                                                     PanelWriter writer) {
    alignas(CACHE_LINE) float buffers[8][SLICE_SIZE];
    alignas(CACHE_LINE) int16_t q[8][SLICE_SIZE];
    float scales[8];
    // Three separate loops hide the latency of each row's square root and division.
    for (int r = 0; r < 8; r++) read_slice(type, rows[r], count, buffers[r]);
    for (int r = 0; r < 8; r++) scales[r] = compute_scale(buffers[r], count);
    for (int r = 0; r < 8; r++) to_int16(buffers[r], count, scales[r], q[r]);
    for (int64_t i = 0; i < count; i += 16) {
      __m256i pairs[8];
      transpose8([&](int r) { return q[r] + i; }, pairs);
      UNROLLED for (int k = 0; k < 4; k++) { writer.write_quad(i / 4 + k, pairs[2 * k], pairs[2 * k + 1]); }
    }
    writer.finish(_mm256_loadu_ps(scales));
  }
};

}  // namespace jev
