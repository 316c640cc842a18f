// Quantized weights, unpacked to one byte each. All types share this form, so one GEMM handles them all:
//
//     weight = step * (byte - 128) + center
//
// with one step and one center per group of weights. A value of fewer than eight bits is left-aligned in its byte.
#pragma once

#include "panel.h"

namespace jev {

constexpr int DEFAULT_GROUP_SIZE = 32, Q6_K_GROUP_SIZE = 16;

struct BytePanel {
  UintVec quads[SLICE_SIZE / 4][PANEL_VECTORS];  // a lane has four consecutive bytes of its row
  FloatVec step[SLICE_SIZE / Q6_K_GROUP_SIZE][PANEL_VECTORS];
  FloatVec center[SLICE_SIZE / DEFAULT_GROUP_SIZE][PANEL_VECTORS];  // set only for Q4_K and Q5_K; 0 for other types
};

void unpack(Type type, const PanelRows& rows, int count, BytePanel& panel);

}  // namespace jev
