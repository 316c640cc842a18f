"""Shared benchmark code: servers, workloads, load generation and reports."""
