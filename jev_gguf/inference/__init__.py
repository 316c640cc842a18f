"""The loaded model, and the pipeline from a request to its answers."""
