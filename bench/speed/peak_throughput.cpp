// Prints one thread's peak multiply-adds per second, running only the multiply instruction that the kernels use.
#include <chrono>
#include <cstdio>

#include "simd.h"

int main() {
  using namespace jev;
  constexpr int ACCUMULATOR_COUNT = 12, ITERATION_COUNT = 50'000'000;
  IntVec sums[ACCUMULATOR_COUNT] = {}, x = IntVec{} + 3;
  const auto start_time = std::chrono::steady_clock::now();
  for (int iteration = 0; iteration < ITERATION_COUNT; iteration++) {
    UNROLLED for (IntVec& sum : sums) {
#if JEV_VNNI
      add_dot4(sum, x, x);
#else
      asm("vpmaddwd %1, %1, %0" : "+x"(sum) : "x"(x));
#endif
    }
  }
  UNROLLED for (IntVec& sum : sums) { asm volatile("" : : "v"(sum)); }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start_time;
  printf("%f\n", double(ITERATION_COUNT) * ACCUMULATOR_COUNT * LANES * (JEV_VNNI ? 4 : 2) / seconds.count());
}
