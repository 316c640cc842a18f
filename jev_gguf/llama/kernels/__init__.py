"""Custom CPU kernels, which replace some of ggml's inside llama.cpp. See docs/contributing.md."""
