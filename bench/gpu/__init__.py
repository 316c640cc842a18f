"""GPU checks and benchmarks, and an RPC device that runs the GPU code path on a CPU."""
