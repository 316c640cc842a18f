"""Select the best kernels that work on this machine. On any failure, fall back to llama.cpp's and record the reason."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from jev_gguf.llama.kernels import build, selfcheck
from jev_gguf.llama.kernels.library import KernelLibrary, KernelScope, KernelsUnavailableError, install_hook

_load_lock = threading.Lock()  # `install_hook` must run only once


@dataclass(frozen=True)
class Kernels:
    name: str  # an instruction set, or "off"
    reason: str  # why `name` was selected
    library: KernelLibrary | None = None

    def create_scope(self, label_token_ids: Sequence[int] = ()) -> AbstractContextManager[None]:
        """Return a context manager within which graphs use these kernels. Each thread needs a separate one."""
        return nullcontext() if self.library is None else KernelScope(self.library, label_token_ids)

    def __str__(self) -> str:
        return f"{self.name if self.library else 'llama.cpp built-in'} ({self.reason})"


def choose_kernels(max_instruction_set: str | None = None, directory: Path = build.LIBRARY_DIRECTORY) -> Kernels:
    """Return the first kernels in `build.INSTRUCTION_SETS`, from `max_instruction_set` on, that pass the self-check.

    `max_instruction_set` is the value of --kernels: "auto", "off", or the name of an instruction set.
    """
    if max_instruction_set == "off":
        return Kernels("off", "--kernels is off")
    names, reasons = list(build.INSTRUCTION_SETS), []
    if max_instruction_set in names:
        names, reasons = names[names.index(max_instruction_set) :], [f"--kernels is {max_instruction_set}"]
    with _load_lock:
        try:
            install_hook(directory)
        except KernelsUnavailableError as error:
            return Kernels("off", str(error))
        for name in names:
            try:
                library = KernelLibrary(directory, name)
                selfcheck.check_library(library)
            except KernelsUnavailableError as error:
                reasons.append(f"{name}: {error}")
            else:
                return Kernels(name, "; ".join(reasons) or "best available", library)
    return Kernels("off", "; ".join(reasons))
