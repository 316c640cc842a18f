"""Memory estimation, and the choice of GPU offload and context parameters that fit."""
