"""Requests, answers and limits. Nothing here uses a model."""
