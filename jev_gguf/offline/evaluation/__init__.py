"""Evaluate answers against labels: metrics, thresholds and reports."""
