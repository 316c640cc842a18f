"""Inputs whose rows have named columns: CSV, workbooks and JSONL."""
