"""Decode image files into correctly oriented RGB pixels."""
