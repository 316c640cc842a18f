"""Utilities shared by several layers."""
