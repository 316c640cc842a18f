"""The GGUF metadata and tensors that llama.cpp expects, with one module per model family."""
