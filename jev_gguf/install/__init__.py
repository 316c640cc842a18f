"""Install a llama.cpp build for this machine. Runs before any dependency exists, so uses only the standard library."""
