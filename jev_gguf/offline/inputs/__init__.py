"""Readers that convert input files to rows of requests. They do not depend on a model."""
