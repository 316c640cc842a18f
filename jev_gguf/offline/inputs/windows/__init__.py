"""Split long texts and videos into windows."""
