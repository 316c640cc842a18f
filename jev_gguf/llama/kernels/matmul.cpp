// MUL_MAT with a weight matrix, which dominates prefill time.
//
// The inputs are quantized to integers once. Each task then takes PANEL_ROWS weight rows and, for each slice, packs the
// panel into L1 and multiplies it by every token. Weights are packed on the fly and never stored, so the model stays
// memory-mapped and needs no extra memory.
#include "matmul.h"

#include "gemm_int16.h"
#if JEV_VNNI
#include "gemm_int8.h"
#else
#include "gemm_widened.h"
#endif

namespace jev {
namespace {

// More tokens than this are split among tasks, so that a task's inputs and sums stay in the caches.
constexpr int MAX_TOKENS_PER_TASK = 480;

// Prefetches the next task's weights into L2 incrementally, while this task computes.
class Prefetcher {
 public:
  Prefetcher(const char* begin, int64_t bytes, int64_t steps)
      : next_(begin), end_(begin + bytes), lines_per_step_(ceil_div(bytes, steps * CACHE_LINE)) {}

  void step() {
    for (int64_t i = 0; i < lines_per_step_ && next_ < end_; i++, next_ += CACHE_LINE) _mm_prefetch(next_, _MM_HINT_T1);
  }

 private:
  const char *next_, *end_;
  int64_t lines_per_step_;
};

template <class Gemm>
class Matmul {
  using PackedToken = typename Gemm::PackedToken;

 public:
  static size_t get_scratch_bytes(const Tensor& inputs) {
    return ceil_div(inputs.ne[0], SLICE_SIZE) * inputs.rows() * sizeof(PackedToken);
  }

  Matmul(const Tensor& weights, const Tensor& inputs, float* dst, char* scratch)
      : weights_(weights), inputs_(inputs), dst_(dst), quantized_inputs_(reinterpret_cast<PackedToken*>(scratch)) {}

  void run(ThreadGroup& threads) const {
    threads.parallel_for_rows(num_tokens_, depth_, [&](int64_t token) { quantize_input(token); });

    const int64_t num_panels = ceil_div(num_rows_, PANEL_ROWS);
    const int64_t tokens_per_task =
        round_up(ceil_div(num_tokens_, ceil_div(num_tokens_, MAX_TOKENS_PER_TASK)), Gemm::TILE_TOKENS);
    static_assert(MAX_TOKENS_PER_TASK % Gemm::TILE_TOKENS == 0,
                  "tokens_per_task must not round up past MAX_TOKENS_PER_TASK");
    threads.parallel_for(num_panels * ceil_div(num_tokens_, tokens_per_task), [&](int64_t task) {
      const int64_t first_token = task / num_panels * tokens_per_task;
      compute(task % num_panels * PANEL_ROWS, first_token, min(tokens_per_task, num_tokens_ - first_token));
    });
  }

 private:
  int get_slice_size(int64_t slice) const { return min(SLICE_SIZE, depth_ - slice * SLICE_SIZE); }
  PackedToken* get_quantized_input(int64_t slice, int64_t token) const {
    return quantized_inputs_ + slice * num_tokens_ + token;
  }

  void quantize_input(int64_t token) const {
    alignas(CACHE_LINE) float buffer[SLICE_SIZE];
    const char* row = inputs_.flat_row<char>(token);
    for (int64_t slice = 0; slice < num_slices_; slice++) {
      const float* x =
          read_slice(inputs_.type, row + slice * get_slice_bytes(inputs_.type), get_slice_size(slice), buffer);
      Gemm::quantize(x, get_slice_size(slice), *get_quantized_input(slice, token));
    }
  }

  void compute(int64_t first_row, int64_t first_token, int64_t num_tokens) const {
    typename Gemm::Panel panel;
    PanelSums sums[MAX_TOKENS_PER_TASK];
    memset(sums, 0, num_tokens * sizeof(PanelSums));
    const int64_t num_rows = min(PANEL_ROWS, num_rows_ - first_row),
                  num_next_rows = min(PANEL_ROWS, num_rows_ - first_row - num_rows);
    Prefetcher prefetcher(weights_.row<char>(first_row + num_rows), num_next_rows * weights_.nb[1],
                          num_slices_ * ceil_div(num_tokens, Gemm::TILE_TOKENS));

    for (int64_t slice = 0; slice < num_slices_; slice++) {
      PanelRows sources;  // a partial last panel is padded by repeating its last row
      for (int r = 0; r < PANEL_ROWS; r++) {
        sources[r] = weights_.row<char>(first_row + min(r, num_rows - 1)) + slice * get_slice_bytes(weights_.type);
      }
      const int count = get_slice_size(slice);
      Gemm::pack(weights_.type, sources, count, panel);
      const PackedToken* inputs = get_quantized_input(slice, first_token);
      for_each_tile<Gemm::TILE_TOKENS>(num_tokens, [&](int64_t t, auto size) {
        prefetcher.step();
        Gemm::template multiply_tile<size>(panel, inputs + t, count, sums + t);
        // Storing each token's outputs misses the cache. Stores issued now complete while the next tile computes.
        if (slice == num_slices_ - 1) store_outputs(sums + t, first_token + t, size, first_row);
      });
    }
  }

  void store_outputs(const PanelSums* sums, int64_t first_token, int64_t num_tokens, int64_t first_row) const {
    for (int64_t t = 0; t < num_tokens; t++) {
      UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        const int64_t row = first_row + v * LANES;
        store(dst_ + (first_token + t) * num_rows_ + row, sums[t][v], num_rows_ - row);
      }
    }
  }

  const Tensor &weights_, &inputs_;
  float* const dst_;
  PackedToken* const quantized_inputs_;  // [slice][token]
  const int64_t num_rows_ = weights_.ne[1], depth_ = weights_.ne[0], num_tokens_ = inputs_.rows();
  const int64_t num_slices_ = ceil_div(depth_, SLICE_SIZE);
};

#if JEV_VNNI
template <int GROUP_SIZE, bool HAS_CENTERS>
using QuantizedGemm = Int8Gemm<GROUP_SIZE, HAS_CENTERS>;
#else
template <int GROUP_SIZE, bool HAS_CENTERS>
using QuantizedGemm = WidenedGemm<GROUP_SIZE, HAS_CENTERS>;
#endif

// Calls function(gemm) with the GEMM implementation for weights of this `type`.
template <class Function>
auto dispatch_gemm(Type type, Function function) {
  if (type == Type::F16 || type == Type::BF16) return function(Int16Gemm{});
  if (type == Type::Q6_K) return function(QuantizedGemm<Q6_K_GROUP_SIZE, false>{});
  if (type == Type::Q4_K || type == Type::Q5_K) return function(QuantizedGemm<DEFAULT_GROUP_SIZE, true>{});
  return function(QuantizedGemm<DEFAULT_GROUP_SIZE, false>{});
}

}  // namespace

bool supports_matmul(const Tensor& op) {
  if (op.op != Op::MUL_MAT) return false;
  const Tensor &weights = *op.src[0], &inputs = *op.src[1];
  // F32 weights stay with ggml, since they were chosen for precision. So do views: one may be of the KV cache, whose
  // unused cells would affect a slice's scale.
  const bool weights_supported = get_slice_bytes(weights.type) && weights.type != Type::F32 && !weights.extra &&
                                 (weights.op == Op::NONE || weights.op == Op::RESHAPE) &&
                                 weights.rows() == weights.ne[1];
  const bool inputs_supported =
      inputs.has_float_rows() || (inputs.type == Type::F16 && inputs.nb[0] == sizeof(ggml::Half));
  return weights_supported && inputs_supported && weights.ne[0] > 0 && weights.ne[0] % 16 == 0;
}

size_t get_matmul_scratch_bytes(const Tensor& weights, const Tensor& inputs) {
  return dispatch_gemm(weights.type, [&](auto gemm) { return Matmul<decltype(gemm)>::get_scratch_bytes(inputs); });
}

void compute_matmul(const Tensor& weights, const Tensor& inputs, float* dst, char* scratch, ThreadGroup& threads) {
  dispatch_gemm(weights.type, [&](auto gemm) { Matmul<decltype(gemm)>(weights, inputs, dst, scratch).run(threads); });
}

const Kernel matmul_kernel = {
    [](const Tensor& op, LabelTokens) { return supports_matmul(op); },
    [](const Tensor& op, LabelTokens, ThreadGroup& threads) {
      compute_matmul(*op.src[0], *op.src[1], op.row(0), threads.get_scratch(), threads);
    },
    [](const Tensor& op, LabelTokens, int) { return get_matmul_scratch_bytes(*op.src[0], *op.src[1]); },
};

}  // namespace jev
