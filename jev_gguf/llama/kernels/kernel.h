// The kernel interface, and work distribution among threads.
//
// Every kernel is batch-invariant: an output's operations and their order depend only on that output's inputs, never on
// the batch, the offset in a tile or the thread. This makes results bit-reproducible.
#pragma once

#include <atomic>
#include <new>

#include "ggml_abi.h"

#define JEV_EXPORT extern "C" __attribute__((visibility("default")))

namespace jev {

using ggml::Op;
using ggml::Tensor;
using ggml::Type;

constexpr size_t CACHE_LINE = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

// The tokens whose logits will be read. If `count` is 0, all logits are read.
struct LabelTokens {
  const int32_t* ids;
  int64_t count;
};

// One thread's handle to the group of threads that compute an op.
class ThreadGroup {
  struct alignas(CACHE_LINE) Queue {
    std::atomic<int64_t> next;
    int64_t end;
  };

 public:
  using Barrier = void (*)(void* threadpool);

  // Work buffer layout: two queues per thread, then the kernel's scratch space.
  static size_t get_work_bytes(int num_threads, size_t scratch_bytes) {
    return CACHE_LINE + 2 * num_threads * sizeof(Queue) + scratch_bytes;
  }

  ThreadGroup(const ggml::ComputeParams& params, Barrier barrier)
      : index(params.ith),
        size(params.nth),
        threadpool_(params.threadpool),
        barrier_(barrier),
        queues_(reinterpret_cast<Queue*>(round_up(reinterpret_cast<intptr_t>(params.wdata), CACHE_LINE))) {}

  // Aligned to a cache line, and shared by the threads.
  char* get_scratch() const { return reinterpret_cast<char*>(queues_ + 2 * size); }

  // Calls function(task) once for each task in [0, count), after all threads have finished the previous parallel_for.
  //
  // Each thread starts on its own contiguous range, so it reads memory sequentially and can prefetch for task + 1. It
  // then steals tasks from the other ranges, so a slow or descheduled thread delays the others by at most one task.
  template <class Function>
  void parallel_for(int64_t count, Function function) {
    Queue* queues = queues_ + call_count_++ % 2 * size;  // a slow thread may still be reading the other set
    new (&queues[index]) Queue{{count * index / size}, count * (index + 1) / size};
    barrier_(threadpool_);
    for (int offset = 0; offset < size; offset++) {
      Queue& queue = queues[(index + offset) % size];
      while (queue.next.load(std::memory_order_relaxed) < queue.end) {
        const int64_t task = queue.next.fetch_add(1, std::memory_order_relaxed);
        if (task < queue.end) function(task);
      }
    }
  }

  // parallel_for over rows of `width` cheap elements, grouped into tasks of a few thousand elements.
  template <class Function>
  void parallel_for_rows(int64_t num_rows, int64_t width, Function function) {
    const int64_t rows_per_task = ceil_div(8192, width);
    parallel_for(ceil_div(num_rows, rows_per_task), [&](int64_t task) {
      for (int64_t row = task * rows_per_task; row < min(num_rows, (task + 1) * rows_per_task); row++) function(row);
    });
  }

  const int index, size;

 private:
  void* threadpool_;
  Barrier barrier_;
  Queue* queues_;
  int call_count_ = 0;
};

struct Kernel {
  bool (*supports)(const Tensor& op, LabelTokens labels);
  void (*compute)(const Tensor& op, LabelTokens labels, ThreadGroup& threads);  // called on every thread
  size_t (*get_scratch_bytes)(const Tensor& op, LabelTokens labels, int num_threads) = nullptr;
};

extern const Kernel lm_head_kernel, matmul_kernel, attention_kernel, delta_net_kernel, conv_kernel, concat_kernel,
    activation_kernel, norm_kernel;

}  // namespace jev
