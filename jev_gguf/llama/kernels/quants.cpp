// Unpacking of ggml's quantized block formats. Blocks are transposed while still packed, so each instruction unpacks
// LANES rows.
#include "quants.h"

namespace jev {
namespace {

constexpr uint32_t BYTE_BROADCAST = 0x01010101;

// Moves a field of WIDTH bits in each byte from `src_bit` to `dst_bit`, and clears the other bits.
template <int WIDTH>
[[gnu::always_inline]] inline UintVec move_field(UintVec bytes, int src_bit, int dst_bit) {
  return (dst_bit > src_bit ? bytes << (dst_bit - src_bit) : bytes >> (src_bit - dst_bit)) &
         (((1u << WIDTH) - 1) << dst_bit) * BYTE_BROADCAST;
}

FloatVec extract_unsigned_byte(UintVec words, int index) { return to_floats(IntVec(words >> 8 * index & 0xff)); }
FloatVec extract_signed_byte(UintVec words, int index) { return to_floats(IntVec(words << (24 - 8 * index)) >> 24); }

// The rows that one vector of a panel holds.
class PanelLanes {
 public:
  PanelLanes(const PanelRows& rows, int vector, BytePanel& panel)
      : rows_(rows + vector * LANES), vector_(vector), panel_(panel) {}

  // Reads COUNT words of each row, starting `offset` bytes into its slice.
  template <int COUNT>
  [[gnu::always_inline]] void read(size_t offset, UintVec (&words)[COUNT]) const {
    UNROLLED for (int i = 0; i < COUNT; i += 4) { transpose_words(rows_, offset + 4 * i, words + i); }
  }

  [[gnu::always_inline]] UintVec read_word(size_t offset) const {
    UintVec words[4];
    read(offset, words);
    return words[0];
  }

  UintVec& quad(int index) const { return panel_.quads[index][vector_]; }
  FloatVec& step(int group) const { return panel_.step[group][vector_]; }
  FloatVec& center(int group) const { return panel_.center[group][vector_]; }

 private:
  const char* const* rows_;
  int vector_;
  BytePanel& panel_;
};

void unpack_q8_0(PanelLanes lanes, int count) {
  using Block = ggml::BlockQ8_0;
  for (int block = 0; block < count / DEFAULT_GROUP_SIZE; block++) {
    const size_t start = block * sizeof(Block);
    lanes.step(block) = low_halves_to_floats(lanes.read_word(start));
    UintVec qs[8];
    lanes.read(start + offsetof(Block, qs), qs);
    UNROLLED for (int k = 0; k < 8; k++) { lanes.quad(8 * block + k) = qs[k] ^ 0x80 * BYTE_BROADCAST; }
  }
}

// Q4_0 and Q5_0. The low nibbles are the first 16 weights.
template <class Block, int BITS>
void unpack_nibbles(PanelLanes lanes, int count) {
  for (int block = 0; block < count / DEFAULT_GROUP_SIZE; block++) {
    const size_t start = block * sizeof(Block);
    lanes.step(block) = low_halves_to_floats(lanes.read_word(start)) * (1.0f / (1 << (8 - BITS)));
    UintVec qs[4], qh{};
    lanes.read(start + offsetof(Block, qs), qs);
    if constexpr (BITS == 5) qh = lanes.read_word(start + offsetof(Block, qh));
    UNROLLED for (int k = 0; k < 8; k++) {
      constexpr uint32_t TO_TOP_BITS = 0x10204080;  // multiplying by it moves bit i to the top of byte i
      const UintVec fifth_bits = (qh >> 4 * k & 15) * TO_TOP_BITS & 0x80 * BYTE_BROADCAST;
      lanes.quad(8 * block + k) = move_field<4>(qs[k % 4], k / 4 * 4, 8 - BITS) | fifth_bits;
    }
  }
}

// Q4_K and Q5_K. Each 32 bytes hold one group in their low nibbles and the next in their high ones.
template <class Block, int BITS>
void unpack_with_minimums(PanelLanes lanes) {
  UintVec header[4];  // d and dmin, then the scales
  lanes.read(0, header);
  const FloatVec d = low_halves_to_floats(header[0]), dmin = low_halves_to_floats(header[0] >> 16);
  // The first four scales and minimums are the low six bits of one byte each. Each of the others is a nibble plus the
  // top two bits of one of those bytes.
  const UintVec scales[2] = {move_field<6>(header[1], 0, 0),
                             move_field<4>(header[3], 0, 0) | move_field<2>(header[1], 6, 4)};
  const UintVec minimums[2] = {move_field<6>(header[2], 0, 0),
                               move_field<4>(header[3], 4, 0) | move_field<2>(header[2], 6, 4)};
  UNROLLED for (int group = 0; group < 8; group++) {
    const FloatVec step = d * extract_unsigned_byte(scales[group / 4], group % 4) * (1.0f / (1 << (8 - BITS)));
    lanes.step(group) = step;
    lanes.center(group) = fma(step, splat(128), -dmin * extract_unsigned_byte(minimums[group / 4], group % 4));
  }

  UintVec qh[8] = {};
  if constexpr (BITS == 5) lanes.read(offsetof(Block, qh), qh);
  for (int pair = 0; pair < 4; pair++) {
    UintVec qs[8];
    lanes.read(offsetof(Block, qs) + 32 * pair, qs);
    UNROLLED for (int k = 0; k < 16; k++) {
      const UintVec fifth_bits = move_field<1>(qh[k % 8] >> 2 * pair, k / 8, 7);
      lanes.quad(16 * pair + k) = move_field<4>(qs[k % 8], k / 8 * 4, 8 - BITS) | fifth_bits;
    }
  }
}

// Each half of a block has four quarters of 32 weights, which share 64 bytes of nibbles and 32 bytes of bit pairs.
void unpack_q6_k(PanelLanes lanes) {
  using Block = ggml::BlockQ6_K;
  UintVec scales[4], last_words[4];
  lanes.read(offsetof(Block, scales), scales);
  lanes.read(sizeof(Block) - 16, last_words);
  const FloatVec d = low_halves_to_floats(last_words[3] >> 16) * 0.25f;
  UNROLLED for (int group = 0; group < 16; group++) {
    lanes.step(group) = d * extract_signed_byte(scales[group / 4], group % 4);
  }

  for (int half = 0; half < 2; half++) {
    UintVec qh[8];
    lanes.read(offsetof(Block, qh) + 32 * half, qh);
    UNROLLED for (int odd = 0; odd < 2; odd++) {
      UintVec ql[8];
      lanes.read(offsetof(Block, ql) + 64 * half + 32 * odd, ql);
      UNROLLED for (int k = 0; k < 16; k++) {
        const int quarter = k / 8 * 2 + odd;
        lanes.quad(32 * half + 8 * quarter + k % 8) =
            move_field<4>(ql[k % 8], k / 8 * 4, 2) | move_field<2>(qh[k % 8], 2 * quarter, 6);
      }
    }
  }
}

void unpack_lanes(Type type, PanelLanes lanes, int count) {
  switch (type) {
    case Type::Q4_0:
      return unpack_nibbles<ggml::BlockQ4_0, 4>(lanes, count);
    case Type::Q5_0:
      return unpack_nibbles<ggml::BlockQ5_0, 5>(lanes, count);
    case Type::Q4_K:
      return unpack_with_minimums<ggml::BlockQ4_K, 4>(lanes);
    case Type::Q5_K:
      return unpack_with_minimums<ggml::BlockQ5_K, 5>(lanes);
    case Type::Q6_K:
      return unpack_q6_k(lanes);
    default:
      return unpack_q8_0(lanes, count);
  }
}

}  // namespace

void unpack(Type type, const PanelRows& rows, int count, BytePanel& panel) {
  for (int vector = 0; vector < PANEL_VECTORS; vector++) unpack_lanes(type, {rows, vector, panel}, count);
}

}  // namespace jev
