"""A Ray Serve application: one gateway in front of the model replicas. Requires the `ray` extra."""
