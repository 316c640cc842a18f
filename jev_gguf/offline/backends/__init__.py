"""Inference backends for batches and evaluations: an in-process model, or remote servers."""
