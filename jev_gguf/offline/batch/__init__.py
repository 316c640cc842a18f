"""Batch inference: answers each row, optionally combines windows and flags rows for review, and writes results."""
