"""`python -m jev_gguf.install`: the equivalent of `jev-gguf doctor --fix` in a clone, before jev-gguf is installed."""

import sys

from jev_gguf.errors import JevError
from jev_gguf.install.setup import install_llama_cpp

try:
    install_llama_cpp()
except (JevError, OSError) as error:
    sys.exit(f"Error: {error}")
except KeyboardInterrupt:
    sys.exit(130)
