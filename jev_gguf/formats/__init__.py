"""Prompt formats: from a request to the prompts that the engine evaluates."""
