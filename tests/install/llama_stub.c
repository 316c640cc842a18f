// A stub of libllama for tests that need a GPU, a crash or a llama.cpp fork. The test defines the macros.
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

const char *ggml_version(void) { return VERSION; }
const char *ggml_commit(void) { return COMMIT; }
size_t ggml_backend_dev_count(void) { return GPU_COUNT + 1; }
size_t ggml_backend_dev_get(size_t index) { return index + 1; }
int ggml_backend_dev_type(size_t device) { return device > 1 ? GPU_TYPE : 0; }
const char *ggml_backend_dev_description(void) { return GPU_NAME; }

#ifdef CRASH
int ggml_graph_compute_with_ctx(void) { return raise(SIGILL); }
#else
int ggml_graph_compute_with_ctx(void) { return 0; }
#endif

size_t ggml_backend_dev_init(size_t device) { return device; }
int ggml_backend_graph_compute(size_t backend) {
    FILE *log = fopen(getenv("COMPUTE_LOG"), "a");
    if (!log) return -1;
    fprintf(log, "%zu\n", backend);
    return fclose(log);
}

#define DEFINE_STUB(name) void *name(void) { return (void *)1; }
DEFINE_STUB(llama_backend_init)
DEFINE_STUB(ggml_init)
DEFINE_STUB(ggml_new_tensor_2d)
DEFINE_STUB(ggml_set_zero)
DEFINE_STUB(ggml_new_graph)
DEFINE_STUB(ggml_mul_mat)
DEFINE_STUB(ggml_build_forward_expand)
DEFINE_STUB(ggml_new_tensor_3d)
DEFINE_STUB(ggml_flash_attn_ext)
DEFINE_STUB(ggml_backend_alloc_ctx_tensors)
DEFINE_STUB(ggml_backend_buffer_clear)
