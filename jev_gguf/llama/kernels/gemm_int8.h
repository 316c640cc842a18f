// GEMM in 8-bit integers for quantized weights, with VNNI. The weights are exact. Activations are quantized to 8 bits
// with one scale per weight group: the same granularity as ggml for Q8_0, and finer than ggml for K-quants.
//
// vpdpbusd needs one unsigned operand, so each group's accumulator is initialized to -128 times the sum of its
// activations. The bits of ROUNDING_BIAS are also added, so the integer result can be reinterpreted as a float.
#pragma once

#include <cfloat>

#include "quants.h"

namespace jev {

template <int GROUP_SIZE, bool HAS_CENTERS>
struct Int8Gemm {
  static constexpr int TILE_TOKENS = 6;
  static constexpr int GROUPS = SLICE_SIZE / GROUP_SIZE, GROUP_QUADS = GROUP_SIZE / 4;

  struct PackedToken {
    int8_t q[GROUPS][GROUP_SIZE];
    float scale[GROUPS];
    int32_t initial_sum[GROUPS];
    float sum[GROUPS];  // of the group's activations; multiplied by the group's center
  };

  struct Panel : BytePanel {
    // ROUNDING_BIAS * step, which is exact because `step` has at most 18 significant bits.
    FloatVec bias_correction[GROUPS][PANEL_VECTORS];
  };

  static void quantize(const float* x, int count, PackedToken& token) {
    for (int first_group = 0; first_group < count / GROUP_SIZE; first_group += 8) {
      quantize_eight_groups(x + first_group * GROUP_SIZE, first_group, min(8, count / GROUP_SIZE - first_group), token);
    }
  }

  static void pack(Type type, const PanelRows& rows, int count, Panel& panel) {
    unpack(type, rows, count, panel);
    for (int g = 0; g < count / GROUP_SIZE; g++) {
      UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        panel.bias_correction[g][v] = panel.step[g][v] * ROUNDING_BIAS;
      }
    }
  }

  // Adds the product of a panel and TOKENS tokens to their sums.
  template <int TOKENS>
  [[gnu::noinline]] static void multiply_tile(const Panel& panel, const PackedToken* tokens, int count,
                                              PanelSums* sums) {
    FloatVec totals[TOKENS][PANEL_VECTORS];  // fits in registers if there are 32
    UNROLLED for (int t = 0; t < TOKENS; t++) {
      UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) { totals[t][v] = sums[t][v]; }
    }
    for (int g = 0; g < count / GROUP_SIZE; g++) {
      prefetch_next_tile<TOKENS * sizeof(PackedToken) / GROUPS>(tokens + TOKENS, g);
      IntVec dot[TOKENS][PANEL_VECTORS];
      UNROLLED for (int t = 0; t < TOKENS; t++) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) { dot[t][v] = splat_bytes(&tokens[t].initial_sum[g]); }
      }
      UNROLLED for (int k = 0; k < GROUP_QUADS; k++) {
        UNROLLED for (int t = 0; t < TOKENS; t++) {
          const IntVec x = splat_bytes(tokens[t].q[g] + 4 * k);
          UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            add_dot4(dot[t][v], IntVec(panel.quads[g * GROUP_QUADS + k][v]), x);
          }
        }
      }
      UNROLLED for (int t = 0; t < TOKENS; t++) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
          const FloatVec scaled_dot = fma(FloatVec(dot[t][v]), panel.step[g][v], -panel.bias_correction[g][v]);
          totals[t][v] = fma(scaled_dot, splat(tokens[t].scale[g]), totals[t][v]);
        }
      }
    }
    for (int g = 0; HAS_CENTERS && g < GROUPS; g++) {
      UNROLLED for (int t = 0; t < TOKENS; t++) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
          totals[t][v] = fma(panel.center[g][v], splat(tokens[t].sum[g]), totals[t][v]);
        }
      }
    }
    UNROLLED for (int t = 0; t < TOKENS; t++) {
      UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) { sums[t][v] = totals[t][v]; }
    }
  }

 private:
  // Quantizes up to eight groups at once, with one lane for each group's maximum, sum and division.
  static void quantize_eight_groups(const float* x, int first_group, int num_groups, PackedToken& token) {
    // Magnitudes are compared as integers, so a NaN is the maximum and propagates to the scale.
    const auto max_i32 = [](__m256i a, __m256i b) { return _mm256_max_epi32(a, b); };
    __m256i abs_maxima[8] = {}, sums[8] = {};
    for (int g = 0; g < num_groups; g++) {
      UNROLLED for (int i = 0; i < GROUP_SIZE; i += 8) {
        abs_maxima[g] = max_i32(abs_maxima[g], __m256i(abs8(_mm256_loadu_ps(x + g * GROUP_SIZE + i))));
      }
    }
    const __m256 scales = __m256(reduce_8x8(abs_maxima, max_i32)) / 127;
    const __m256 inverses = scales >= FLT_MIN ? 1 / scales : __m256{};

    const auto add_i32 = [](__m256i a, __m256i b) { return _mm256_add_epi32(a, b); };
    for (int g = 0; g < num_groups; g++) {
      UNROLLED for (int i = 0; i < GROUP_SIZE; i += 16) {
        const __m256i low = _mm256_cvtps_epi32(_mm256_loadu_ps(x + g * GROUP_SIZE + i) * inverses[g]);
        const __m256i high = _mm256_cvtps_epi32(_mm256_loadu_ps(x + g * GROUP_SIZE + i + 8) * inverses[g]);
        store128(token.q[first_group + g] + i, to_bytes(low, high));
        sums[g] = add_i32(sums[g], add_i32(low, high));
      }
    }
    const __m256i totals = reduce_8x8(sums, add_i32);
    _mm256_storeu_ps(token.scale + first_group, scales);
    store256(token.initial_sum + first_group,
             _mm256_sub_epi32(__m256i(_mm256_set1_ps(ROUNDING_BIAS)), _mm256_slli_epi32(totals, 7)));
    _mm256_storeu_ps(token.sum + first_group, _mm256_cvtepi32_ps(totals) * scales);
  }

  static __m128i to_bytes(__m256i low, __m256i high) {
    const __m256i shorts = _mm256_packs_epi32(low, high), order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
    return _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(shorts, shorts), order));
  }
};

}  // namespace jev
