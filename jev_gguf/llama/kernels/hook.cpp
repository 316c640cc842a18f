// Hooks the kernels into an unpatched ggml. This file is built for baseline x86-64, so it loads on any x86-64 CPU.
//
// Before running an op, ggml's CPU backend queries a list of "extra buffer types" (ggml-cpu/traits.cpp). The hook
// appends an entry that owns no buffers, so the weights stay memory-mapped and unsupported ops fall through to ggml.
#include <xmmintrin.h>

#include <vector>

#include "kernel.h"

namespace jev {

// The kernels that a graph uses. Owned by Python (`_NativeKernelScope` in library.py).
struct KernelScope {
  const Kernel* const* kernels;  // null-terminated
  LabelTokens labels;
  int64_t op_count;

  const Kernel* find_kernel(const Tensor& op) const {
    const Kernel* const* kernel = kernels;
    while (*kernel && !(*kernel)->supports(op, labels)) kernel++;
    return *kernel;
  }
};

// These three have the layouts of ggml's tensor_traits, extra_buffer_type and ggml_backend_buffer_type. They must
// stay out of the unnamed namespace, where the compiler would conclude that nothing calls their methods.
struct TensorTraits {
  virtual ~TensorTraits() = default;
  virtual bool work_size(int num_threads, Tensor* op, size_t& size) = 0;
  virtual bool compute_forward(ggml::ComputeParams* params, Tensor* op) = 0;
};

struct ExtraBufferType {
  virtual ~ExtraBufferType() = default;
  virtual bool supports_op(void* device, const Tensor* op) = 0;
  virtual TensorTraits* get_tensor_traits(const Tensor* op) = 0;
};

struct BufferType {
  void* iface[8];
  void* device;
  ExtraBufferType* context;
};

namespace {

thread_local KernelScope* active_scope = nullptr;

struct Hook final : ExtraBufferType, TensorTraits {
  ThreadGroup::Barrier barrier = nullptr;

  bool supports_op(void*, const Tensor*) override { return false; }
  TensorTraits* get_tensor_traits(const Tensor*) override { return this; }

  // ggml plans each graph on the calling thread. That thread's scope is passed to the workers in `op->padding`, so
  // models in one process can use different kernels, and other users of llama.cpp in it are unaffected.
  bool work_size(int num_threads, Tensor* op, size_t& size) override {
    const Kernel* kernel = active_scope ? active_scope->find_kernel(*op) : nullptr;
    op->padding = kernel ? active_scope : nullptr;
    if (!kernel) return false;
    active_scope->op_count++;
    size = ThreadGroup::get_work_bytes(
        num_threads, kernel->get_scratch_bytes ? kernel->get_scratch_bytes(*op, active_scope->labels, num_threads) : 0);
    return true;
  }

  bool compute_forward(ggml::ComputeParams* params, Tensor* op) override {
    const auto* scope = static_cast<const KernelScope*>(op->padding);
    if (!scope) return false;
    // A decaying recurrent state passes through subnormal values, which cost 100 cycles each on some CPUs.
    constexpr unsigned MXCSR_FTZ_DAZ = 0x8040;
    const unsigned saved_mxcsr = _mm_getcsr();
    _mm_setcsr(saved_mxcsr | MXCSR_FTZ_DAZ);
    ThreadGroup threads(*params, barrier);
    scope->find_kernel(*op)->compute(*op, scope->labels, threads);
    _mm_setcsr(saved_mxcsr);
    return true;
  }
};

}  // namespace

// Call once. The hook is never freed, since a thread may still be evaluating while the process exits.
JEV_EXPORT void jev_install_hook(std::vector<BufferType*>* extra_buffer_types, ThreadGroup::Barrier barrier) {
  auto* hook = new Hook;
  hook->barrier = barrier;
  extra_buffer_types->push_back(new BufferType{{}, nullptr, hook});
}

// Sets the scope for graphs that this thread evaluates from now on. Null selects ggml's own kernels.
JEV_EXPORT void jev_set_scope(KernelScope* scope) { active_scope = scope; }

}  // namespace jev
