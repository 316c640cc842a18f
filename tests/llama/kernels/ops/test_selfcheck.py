from jev_gguf.llama.kernels import selfcheck


def test_self_check_passes_for_every_instruction_set(kernel_runner):
    """A failure would make users silently fall back to a slower instruction set."""
    selfcheck.check_library(kernel_runner.library)
