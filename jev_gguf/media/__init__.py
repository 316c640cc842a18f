"""Decode images and videos into correctly oriented RGB frames at the model's input size."""
