"""The supported quantizations, and their tensor types in the model and projector files."""

from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from jev_gguf.errors import ModelError

# Types that are written directly from the checkpoint.
_DIRECT_TYPES = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16, "Q8_0": Type.Q8_0}
# Mixed types, which llama.cpp's quantizer selects per tensor. The smaller IQ types need an importance matrix.
_MIXED_TYPES = ("Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q4_0", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K")


@dataclass(frozen=True)
class Quant:
    name: str

    @property
    def file_type(self) -> int:
        return int(LlamaFileType["ALL_F32" if self.name == "F32" else f"MOSTLY_{self.name}"])

    @property
    def tensor_type(self) -> Type | None:
        """The ggml type of the weights, or None if the file needs llama.cpp's quantizer."""
        return _DIRECT_TYPES.get(self.name)

    @property
    def projector(self) -> Quant:
        """The quantization of the projector file that accompanies a model with this quantization."""
        return self if self.name in ("F32", "BF16") else Quant("F16")


def parse_quant_name(quant: str) -> str:
    """Return the canonical name of `quant`. Raise ModelError if the converter does not support it."""
    name = quant.strip().upper()
    if name not in _DIRECT_TYPES and name not in _MIXED_TYPES:
        raise ModelError(f"cannot convert to {quant!r}; choose one of {', '.join([*_DIRECT_TYPES, *_MIXED_TYPES])}")
    return name
