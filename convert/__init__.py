"""Scripts that write random-weight checkpoints, record reference answers and compare with other implementations."""
