"""Typed decisions from GGUF models. The names in `__all__` are the public API; submodules are internal."""

from typing import TYPE_CHECKING

from jev_gguf.errors import JevError, ModelError, RequestError
from jev_gguf.schema.results import AnswerDict, ResultDict
from jev_gguf.version import __version__ as __version__

if TYPE_CHECKING:
    from jev_gguf.decider.decider import Decider

__all__ = ["AnswerDict", "Decider", "JevError", "ModelError", "RequestError", "ResultDict"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that the command line starts without numpy.
    if name == "Decider":
        from jev_gguf.decider.decider import Decider

        return Decider
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
