"""The llama.cpp integration layer, and the only package that imports llama_cpp."""
