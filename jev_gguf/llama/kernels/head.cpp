// The LM head, restricted to the label tokens: a few hundred rows out of up to 250,000.
//
// The labels' rows are gathered and passed to the regular matmul, so their logits are bit-identical to those of the
// full head. All other logits are 0.
#include "matmul.h"

namespace jev {
namespace {

bool supports(const Tensor& op, LabelTokens labels) {
  if (!labels.count || !supports_matmul(op)) return false;
  const char* name = op.src[0]->name;  // a tied head is the embedding matrix
  if (strcmp(name, "output.weight") != 0 && strcmp(name, "token_embd.weight") != 0) return false;
  for (int64_t i = 0; i < labels.count; i++) {
    if (labels.ids[i] < 0 || labels.ids[i] >= op.ne[0]) return false;
  }
  return true;
}

// Scratch layout: the gathered rows, their logits, then the matmul's scratch space.
size_t get_gathered_bytes(const Tensor& op, LabelTokens labels) {
  return round_up(labels.count * get_row_bytes(*op.src[0]), CACHE_LINE);
}

size_t get_logits_bytes(const Tensor& op, LabelTokens labels) {
  return round_up(op.rows() * labels.count * sizeof(float), CACHE_LINE);
}

size_t get_scratch_bytes(const Tensor& op, LabelTokens labels, int) {
  return get_gathered_bytes(op, labels) + get_logits_bytes(op, labels) +
         get_matmul_scratch_bytes(*op.src[0], *op.src[1]);
}

void compute(const Tensor& op, LabelTokens labels, ThreadGroup& threads) {
  const Tensor& head = *op.src[0];
  Tensor gathered = head;
  gathered.data = threads.get_scratch();
  gathered.ne[1] = labels.count;
  gathered.nb[1] = get_row_bytes(head);
  char* logits_scratch = threads.get_scratch() + get_gathered_bytes(op, labels);
  float* logits = reinterpret_cast<float*>(logits_scratch);

  threads.parallel_for_rows(labels.count, head.ne[0], [&](int64_t i) {
    memcpy(gathered.row<char>(i), head.row<char>(labels.ids[i]), gathered.nb[1]);
  });
  compute_matmul(gathered, *op.src[1], logits, logits_scratch + get_logits_bytes(op, labels), threads);
  threads.parallel_for(op.rows(), [&](int64_t token) {
    float* dst = op.flat_row(token);
    memset(dst, 0, op.ne[0] * sizeof(float));
    for (int64_t i = 0; i < labels.count; i++) dst[labels.ids[i]] = logits[token * labels.count + i];
  });
}

}  // namespace

const Kernel lm_head_kernel = {supports, compute, get_scratch_bytes};

}  // namespace jev
