"""The settings of one loaded model. The fields are `Decider`'s keyword arguments and the CLI's model flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jev_gguf.errors import JevError

# The number of option rotations per question, or all of them. pydantic reads this alias at run time.
Debias = int | Literal["full"]
type Policy = Literal["serial", "batched"]
type KvCache = Literal["f16", "q8_0"]

# The readouts (scoring methods): `names` scores each option's name by likelihood, and `letters` its label's logit.
# `letters-v1` is `letters` with the prompt format of earlier releases, still used with the files that they created.
NAMES, LETTERS, LETTERS_V1 = "names", "letters", "letters-v1"

# The values of --format other than a path. EMBEDDED_TEMPLATE is the `systemone` template stored in a GGUF file.
EMBEDDED_TEMPLATE = "systemone"
FORMATS = ("onejev", "chat", "plain", EMBEDDED_TEMPLATE)

CHOICES = {
    "readout": (NAMES, LETTERS, LETTERS_V1),
    "projector_device": ("cpu", "gpu"),
    "kv_cache": ("f16", "q8_0"),
    "head": ("full", "labels"),
    "policy": ("serial", "batched"),
    "kernels": ("auto", "avx512-vnni", "avx-vnni", "avx2", "off"),
}
_MIN_VALUES = dict.fromkeys(("threads", "context", "sequences", "max_image_tokens", "max_queue"), 1)
_MIN_VALUES |= dict.fromkeys(("gpu_layers", "vram_bytes", "cache_bytes"), 0) | {"batch_size": 32}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A model's settings. None means automatic: the GGUF metadata, the readout check or the memory planner decides."""

    # Model files
    quant: str | None = None
    mmproj: str | Path | None = None
    revision: str | None = None
    modelscope: bool = False
    name: str | None = None

    # Prompting and scoring
    format: str | Path | None = None  # the prompt format: one of FORMATS, or the path of a format file
    readout: str | None = None
    question_first: bool = False
    calibration: str | Path | None = None
    debias: Debias = 1
    debias_margin: float | None = None
    max_image_tokens: int = 2048
    hidden_states: bool = False  # for `jev-gguf learn`: each answer includes its prompt's hidden state

    # Devices and memory
    threads: int | None = None
    kernels: str | None = None
    context: int | None = None
    gpu_layers: int | None = None
    sequences: int | None = None
    batch_size: int | None = None
    vram_bytes: int | None = None
    projector_device: Literal["cpu", "gpu"] | None = None
    kv_cache: KvCache | None = None
    cpu_experts: bool = False
    head: Literal["full", "labels"] | None = None  # compute the full LM head, or only its rows for the label tokens
    policy: Policy | None = None  # the scheduler's batching policy
    cache_bytes: int = 2**30

    # Request limits and media access
    max_queue: int = 1024
    media_root: str | Path | None = None
    media_hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, min_value in _MIN_VALUES.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < min_value):
                raise JevError(f"{name} must be an integer of at least {min_value}, not {value!r}")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise JevError(f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}")
        if isinstance(self.media_hosts, str):
            raise JevError("media_hosts must be a list of hosts, not one string")
