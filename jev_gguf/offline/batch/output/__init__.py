"""A batch's output file, and the sidecar files that support resuming and updating it."""
