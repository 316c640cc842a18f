// The only export of an instruction set's library. An op is computed by the first kernel that supports it.
#include "kernel.h"

namespace jev {

JEV_EXPORT const Kernel* const jev_kernels[] = {
    &lm_head_kernel, &matmul_kernel,     &attention_kernel, &delta_net_kernel, &conv_kernel,
    &concat_kernel,  &activation_kernel, &norm_kernel,      nullptr,
};

}  // namespace jev
