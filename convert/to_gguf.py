"""`jev-gguf convert` as a script: python -m convert.to_gguf SOURCE --out DIR --quant Q"""

import sys

from jev_gguf.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]], prog_name="jev-gguf")
