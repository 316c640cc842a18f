"""Prefill scheduling and prefix caching, in pure Python.

Suggested reading order: prompt, limits, costs, prefixes.tree, prefixes.retention, prefixes.cache, runner, sequences,
prefixes.split_points, batches, scheduler, loop.
"""
