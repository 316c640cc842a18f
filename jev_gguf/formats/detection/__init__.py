"""Detects a model's prompt format, and rejects unsupported models."""
