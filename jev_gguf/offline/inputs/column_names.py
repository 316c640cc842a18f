"""Normalized names of the columns and JSONL fields that contain the state or media by default."""

STATE_NAMES = ("state", "text")
MEDIA_NAMES = ("images", "image", "videos", "video", "files")
