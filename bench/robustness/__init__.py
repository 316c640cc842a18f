"""Benchmarks of resource limits and sustained load."""
