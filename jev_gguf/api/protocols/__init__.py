"""One adapter for each client protocol."""
