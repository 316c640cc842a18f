"""Structured output for all protocols: compiles a JSON schema to questions, and renders answers as a valid value."""
