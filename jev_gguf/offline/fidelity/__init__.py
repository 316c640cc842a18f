"""Measure a GGUF model's drift from a reference: a fixed corpus, recorded reference answers, and the comparison."""
