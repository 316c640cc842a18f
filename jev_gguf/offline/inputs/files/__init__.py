"""Inputs in which each row is a file or a page of a file."""
