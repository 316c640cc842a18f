// FLASH_ATTN_EXT over an F16 KV cache, computed in F32, for the language model and the vision encoder.
//
// Each SIMD lane holds one query, so the softmax needs no horizontal sums and a query's result is independent of the
// other lanes. Keys are summed in order, and a masked key adds an exact zero. Between key blocks the sums are rescaled
// only by powers of two, which is exact, so the result does not depend on where a block or a sliding window starts.
// Unlike ggml's flash attention, this kernel is therefore bit-identical for any chunk boundaries, as the serial policy
// requires.
#include <cfloat>
#include <cmath>

#include "simd.h"

namespace jev {
namespace {

using ggml::Half;

constexpr int TILE_VECTORS = 2, TILE_QUERIES = TILE_VECTORS * LANES;
constexpr int TILE_ROWS = REGISTERS * 3 / 8;  // keys, or elements of a value, in a register tile
// A task's queries share one F32 conversion of the KV cache.
constexpr int QUERIES_PER_TASK = 96, TILES_PER_TASK = QUERIES_PER_TASK / TILE_QUERIES;
constexpr int BLOCK_KEYS = 48;
static_assert(BLOCK_KEYS >= TILE_QUERIES, "a tile is transposed through a block's buffers");
constexpr Half MASKED = 0xfc00;  // minus infinity

// One float for each query of a tile.
struct QueryLanes {
  FloatVec vectors[TILE_VECTORS];

  FloatVec& operator[](int v) { return vectors[v]; }
  const FloatVec& operator[](int v) const { return vectors[v]; }
  float& lane(int query) { return reinterpret_cast<float*>(vectors)[query]; }
};

// Rows of the converted KV cache are padded, or a column would map to only a few L1 cache sets.
int64_t get_padded_size(int64_t size) { return round_up(size, 16) + 16; }

// dst[r] = initial_sum(r) + sum over i of scalars[r * row_stride + i * stride] * columns[i]. Both the QK and the PV
// matmul have this form.
template <int ROWS, class InitialSum>
[[gnu::noinline]] void multiply_tile(const float* scalars, int64_t row_stride, int64_t stride,
                                     const QueryLanes* columns, int64_t count, InitialSum initial_sum,
                                     QueryLanes* dst) {
  FloatVec sums[ROWS][TILE_VECTORS];
  UNROLLED for (int r = 0; r < ROWS; r++) {
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) { sums[r][v] = initial_sum(r, v); }
  }
  UNROLLED_BY(2) for (int64_t i = 0; i < count; i++) {
    UNROLLED for (int r = 0; r < ROWS; r++) {
      const FloatVec scalar = splat(scalars[r * row_stride + i * stride]);
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) { sums[r][v] = fma(scalar, columns[i][v], sums[r][v]); }
    }
  }
  UNROLLED for (int r = 0; r < ROWS; r++) {
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) { dst[r][v] = sums[r][v]; }
  }
}

void convert_row(const Half* src, int64_t size, float* dst) {
  const int64_t vectorized_size = size / 8 * 8;
  for (int64_t i = 0; i < vectorized_size; i += 8) _mm256_storeu_ps(dst + i, _mm256_cvtph_ps(load128(src + i)));
  for (int64_t i = vectorized_size; i < size; i++) dst[i] = to_float(src[i]);
}

void scale_row(const float* src, int64_t size, float scale, float* dst) {
  for (int64_t i = 0; i < size; i += LANES) store(dst + i, load(src + i, size - i) * scale, size - i);
}

// x * 2^n for an integer n <= 0. Flushes to 0 near the subnormal range, where arithmetic is slow.
FloatVec scale_by_exp2(FloatVec x, FloatVec n) { return n < -115 ? FloatVec{} : x * exp2_int(n); }

// e^score / 2^exponent. `exponent` does not affect the mantissa.
[[gnu::always_inline]] inline FloatVec compute_softmax_weight(FloatVec score, FloatVec exponent) {
  const FloatVec n = round_log2_exp(score), remainder = fma(n, splat(-LN_2), score);
  // `remainder` exceeds [-1, 1] only if `score` is so large that its own rounding error is greater.
  return scale_by_exp2(exp_reduced(min(splat(1), max(splat(-1), remainder))), n - exponent);
}

// A range of queries that share a KV head, attending to the entire cache. Queries are ordered by token, then by head.
class AttentionTask {
 public:
  static size_t get_scratch_bytes(const Tensor& op) {
    const int64_t key_size = op.src[1]->ne[0], value_size = op.src[2]->ne[0];
    return TILES_PER_TASK * (key_size + value_size) * sizeof(QueryLanes) +
           BLOCK_KEYS * (get_padded_size(key_size) + get_padded_size(value_size)) * sizeof(float);
  }

  AttentionTask(const Tensor& op, char* scratch, int64_t sequence, int64_t key_head, int64_t first_query, int64_t count)
      : op_(op), sequence_(sequence), key_head_(key_head), first_query_(first_query), num_queries_(count) {
    queries_ = reinterpret_cast<QueryLanes*>(scratch);
    outputs_ = queries_ + TILES_PER_TASK * key_size_;
    keys_ = reinterpret_cast<float*>(outputs_ + TILES_PER_TASK * value_size_);
    values_ = keys_ + BLOCK_KEYS * get_padded_size(key_size_);
  }

  void run() {
    load_queries();
    const int64_t num_cells = cell_rows_ ? cell_rows_->ne[0] : k_.ne[1];
    for (int64_t block = 0; block < num_cells; block += BLOCK_KEYS) {
      load_block(block, min(block + BLOCK_KEYS, num_cells));
      for (int tile = 0; tile < num_tiles_ && num_visible_; tile++) attend_tile(tile);
    }
    store_outputs();
  }

 private:
  int64_t get_token_index(int64_t query) const { return (first_query_ + query) / gqa_ratio_; }
  int64_t get_head_index(int64_t query) const { return key_head_ * gqa_ratio_ + (first_query_ + query) % gqa_ratio_; }

  // A partial last tile is padded by repeating its last query.
  void load_queries() {
    const float scale = op_.param<float>(0) / (softcap_ ? softcap_ : 1);
    for (int slot = 0; slot < num_tiles_ * TILE_QUERIES; slot++) {
      const int64_t query = min(slot, num_queries_ - 1), tile = slot / TILE_QUERIES, lane = slot % TILE_QUERIES;
      scale_row(q_.row(get_token_index(query), get_head_index(query), sequence_), key_size_, scale,
                keys_ + lane * get_padded_size(key_size_));
      if (lane == TILE_QUERIES - 1) {
        transpose(keys_, get_padded_size(key_size_), TILE_QUERIES, key_size_, &queries_[tile * key_size_].lane(0),
                  TILE_QUERIES);
      }
      if (mask_) {
        masks_[slot] =
            mask_->row<Half>(get_token_index(query), get_head_index(query) % mask_->ne[2], sequence_ % mask_->ne[3]);
      }
      slopes_[tile].lane(lane) = compute_alibi_slope(get_head_index(query));
      // A sink is a key with a learned score and no value.
      const FloatVec sink = splat(sinks_ ? sinks_->row(0)[get_head_index(query)] : 0);
      exponents_[tile].lane(lane) = sinks_ ? round_log2_exp(sink)[0] : -FLT_MAX;
      denominators_[tile].lane(lane) = sinks_ ? compute_softmax_weight(sink, round_log2_exp(sink))[0] : 0;
    }
    memset(outputs_, 0, num_tiles_ * value_size_ * sizeof(QueryLanes));
  }

  float compute_alibi_slope(int64_t head) const {
    const float max_bias = op_.param<float>(1);
    if (max_bias <= 0) return 1;
    const int64_t n_head_log2 = int64_t{1} << std::ilogb(q_.ne[2]);  // later heads get interpolated slopes
    return std::exp2(-max_bias / n_head_log2 * (head < n_head_log2 ? head + 1 : head - n_head_log2 + 0.5f));
  }

  // Converts the KV cells that are visible to at least one query. The others may hold stale data and are never read.
  void load_block(int64_t begin, int64_t end) {
    bool visible[BLOCK_KEYS] = {};
    has_bias_ = false;
    for (int64_t query = 0; mask_ && query < num_queries_; query++) {
      if (query && masks_[query] == masks_[query - 1]) continue;
      const Half* mask = masks_[query] + begin;
      Half mask_bits = 0;
      for (int64_t i = 0; i < end - begin; i++) {
        visible[i] |= mask[i] != MASKED;
        mask_bits |= mask[i];
      }
      has_bias_ |= mask_bits != 0;
    }
    num_visible_ = 0;
    for (int64_t cell = begin; cell < end; cell++) {
      const int64_t row = cell_rows_ ? cell_rows_->row<int32_t>(sequence_)[cell] : cell;
      if ((mask_ && !visible[cell - begin]) || row < 0) continue;
      const int64_t stream = sequence_ / (q_.ne[3] / k_.ne[3]);
      convert_row(k_.row<Half>(row, key_head_, stream), key_size_, keys_ + num_visible_ * get_padded_size(key_size_));
      convert_row(v_.row<Half>(row, key_head_, stream), value_size_,
                  values_ + num_visible_ * get_padded_size(value_size_));
      visible_cells_[num_visible_++] = cell;
    }
  }

  // One step of the online softmax: a tile of queries against the block.
  void attend_tile(int tile) {
    QueryLanes scores[BLOCK_KEYS];
    const int64_t key_stride = get_padded_size(key_size_), value_stride = get_padded_size(value_size_);
    for_each_tile<TILE_ROWS>(num_visible_, [&](int64_t key, auto size) {
      const auto zero = [](int, int) { return FloatVec{}; };
      multiply_tile<size>(keys_ + key * key_stride, key_stride, 1, queries_ + tile * key_size_, key_size_, zero,
                          scores + key);
    });
    if (softcap_) apply_softcap(scores);
    if (has_bias_) add_mask(tile, scores);

    QueryLanes rescale;  // the factor by which a new maximum score rescales the running sums
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
      FloatVec max_score = splat(-INFINITY);
      for (int key = 0; key < num_visible_; key++) max_score = max(max_score, scores[key][v]);
      const FloatVec exponent = max(exponents_[tile][v], round_log2_exp(max_score));
      rescale[v] = scale_by_exp2(splat(1), exponents_[tile][v] - exponent);
      FloatVec denominator = denominators_[tile][v] * rescale[v];
      for (int key = 0; key < num_visible_; key++) {
        scores[key][v] = compute_softmax_weight(scores[key][v], exponent);
        denominator += scores[key][v];
      }
      exponents_[tile][v] = exponent;
      denominators_[tile][v] = denominator;
    }

    for_each_tile<TILE_ROWS>(value_size_, [&](int64_t i, auto size) {
      QueryLanes* outputs = outputs_ + tile * value_size_ + i;
      const auto get_rescaled_output = [&](int r, int v) { return outputs[r][v] * rescale[v]; };
      multiply_tile<size>(values_ + i, 1, value_stride, scores, num_visible_, get_rescaled_output, outputs);
    });
  }

  // softcap * tanh(score)
  void apply_softcap(QueryLanes* scores) const {
    for (int key = 0; key < num_visible_; key++) {
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        scores[key][v] = softcap_ * (1 - 2 / (1 + exp(2 * scores[key][v])));
      }
    }
  }

  void add_mask(int tile, QueryLanes* scores) const {
    const Half* const* masks = masks_ + tile * TILE_QUERIES;
    for (int key = 0; key < num_visible_; key++) {
      Half halves[TILE_QUERIES];
      for (int lane = 0; lane < TILE_QUERIES; lane++) halves[lane] = masks[lane][visible_cells_[key]];
      QueryLanes bias;
      convert_row(halves, TILE_QUERIES, &bias.lane(0));
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        scores[key][v] = fma(bias[v], slopes_[tile][v], scores[key][v]);
      }
    }
  }

  void store_outputs() {
    const int64_t stride = get_padded_size(value_size_);
    for (int64_t query = 0; query < num_queries_; query++) {
      const int64_t tile = query / TILE_QUERIES, lane = query % TILE_QUERIES;
      const float denominator = denominators_[tile].lane(lane), inverse = denominator == 0 ? 0 : 1 / denominator;
      if (lane == 0) {
        transpose(&outputs_[tile * value_size_].lane(0), TILE_QUERIES, value_size_, TILE_QUERIES, values_, stride);
      }
      scale_row(values_ + lane * stride, value_size_, inverse,
                op_.row(get_head_index(query), get_token_index(query), sequence_));
    }
  }

  const Tensor &op_, &q_ = *op_.src[0], &k_ = *op_.src[1], &v_ = *op_.src[2];
  const Tensor *mask_ = op_.src[3], *sinks_ = op_.src[4];
  const Tensor* cell_rows_ = op_.src[5];  // per sequence, the KV cache row of each mask column
  const float softcap_ = op_.param<float>(2);
  const int64_t key_size_ = k_.ne[0], value_size_ = v_.ne[0], gqa_ratio_ = q_.ne[2] / k_.ne[2];
  const int64_t sequence_, key_head_, first_query_, num_queries_;
  const int num_tiles_ = ceil_div(num_queries_, TILE_QUERIES);

  QueryLanes *queries_, *outputs_;        // [tile][element], in the scratch space
  QueryLanes exponents_[TILES_PER_TASK];  // each query's denominator and outputs are in units of 2^exponent
  QueryLanes denominators_[TILES_PER_TASK], slopes_[TILES_PER_TASK];
  const Half* masks_[QUERIES_PER_TASK];

  // The current block
  float *keys_, *values_;  // [visible key][element], in the scratch space
  int64_t visible_cells_[BLOCK_KEYS];
  int num_visible_ = 0;
  bool has_bias_ = false;  // whether the block's mask has a nonzero entry
};

bool has_half_rows(const Tensor& x) { return x.type == Type::F16 && x.nb[0] == sizeof(Half); }

bool supports(const Tensor& op, LabelTokens) {
  if (op.op != Op::FLASH_ATTN_EXT) return false;
  const Tensor &q = *op.src[0], &k = *op.src[1], &v = *op.src[2];
  return q.has_float_rows() && has_half_rows(k) && has_half_rows(v) && k.ne[2] == v.ne[2] && k.ne[3] == v.ne[3];
}

size_t get_scratch_bytes(const Tensor& op, LabelTokens, int num_threads) {
  return num_threads * AttentionTask::get_scratch_bytes(op);
}

void compute(const Tensor& op, LabelTokens, ThreadGroup& threads) {
  const Tensor& q = *op.src[0];
  const int64_t num_key_heads = op.src[1]->ne[2], num_queries = q.ne[1] * (q.ne[2] / num_key_heads);
  // Use the largest tasks that still give each thread several.
  const int64_t total_tiles = ceil_div(num_queries, TILE_QUERIES) * num_key_heads * q.ne[3];
  const int64_t queries_per_task = TILE_QUERIES * min(TILES_PER_TASK, ceil_div(total_tiles, 6 * threads.size));
  const int64_t tasks_per_head = ceil_div(num_queries, queries_per_task);
  char* scratch = threads.get_scratch() + threads.index * AttentionTask::get_scratch_bytes(op);
  threads.parallel_for(q.ne[3] * num_key_heads * tasks_per_head, [&](int64_t task) {
    const int64_t first_query = task % tasks_per_head * queries_per_task;
    AttentionTask(op, scratch, task / tasks_per_head / num_key_heads, task / tasks_per_head % num_key_heads,
                  first_query, min(queries_per_task, num_queries - first_query))
        .run();
  });
}

}  // namespace

const Kernel attention_kernel = {supports, compute, get_scratch_bytes};

}  // namespace jev
