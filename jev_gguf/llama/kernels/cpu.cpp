// Detects the instruction sets that the CPU and operating system support. Built for baseline x86-64, like the hook.
#include <cpuid.h>

#include "kernel.h"

namespace {

// Some compilers' __builtin_cpu_supports does not recognize F16C or AVX-VNNI.
bool has_eax_bit(unsigned leaf, unsigned subleaf, int bit) {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx) && eax >> bit & 1;
}

bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

}  // namespace

JEV_EXPORT bool jev_cpu_supports_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
}

JEV_EXPORT bool jev_cpu_supports_avx_vnni() { return jev_cpu_supports_avx2() && has_eax_bit(7, 1, 4); }

JEV_EXPORT bool jev_cpu_supports_avx512_vnni() {
  return jev_cpu_supports_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vnni");
}
