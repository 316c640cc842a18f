"""Accuracy and numerical drift benchmarks."""
