from jev_gguf.cli import main

main(prog_name="jev-gguf")
