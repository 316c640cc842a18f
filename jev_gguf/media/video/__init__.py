"""Decode video files into correctly oriented RGB frames and their times."""
