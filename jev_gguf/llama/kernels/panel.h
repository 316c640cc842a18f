// A panel is one slice of PANEL_ROWS weight rows, transposed so that each SIMD lane holds one row. Multiplying it by a
// broadcast activation then needs no horizontal sums, and each row's scale is one lane of a vector.
#pragma once

#include "matrix.h"

namespace jev {

constexpr int PANEL_VECTORS = 2;
constexpr int PANEL_ROWS = PANEL_VECTORS * LANES;

// The address of the panel's slice in each of its rows.
using PanelRows = const char* [PANEL_ROWS];

// One token's running sums for the rows of a panel.
using PanelSums = FloatVec[PANEL_VECTORS];

// A tile reads its tokens interleaved, a pattern that hardware prefetchers miss. So each iteration of its loop
// prefetches the next BYTES bytes of the next tile's tokens.
template <size_t BYTES>
[[gnu::always_inline]] inline void prefetch_next_tile(const void* next_tile, int64_t iteration) {
  UNROLLED for (size_t offset = 0; offset < BYTES; offset += CACHE_LINE) {
    _mm_prefetch(static_cast<const char*>(next_tile) + iteration * BYTES + offset, _MM_HINT_T0);
  }
}

}  // namespace jev
