"""Batch construction for one forward pass: token budget, row selection, padded shape, and the runner's chunks."""
