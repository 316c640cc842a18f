"""The LM head's rows for the label tokens (answer tokens such as "A"), to compute only their logits."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jev_gguf.gguf_header import Header, TensorInfo
from jev_gguf.llama import backend

_F32 = 0  # enum ggml_type


class _TypeTraits(ctypes.Structure):
    """The leading fields of ggml_type_traits in ggml.h."""

    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", ctypes.c_int64),
        ("blck_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)),
    )


@dataclass(frozen=True)
class LabelHead:
    """One weight row per label. A nonzero `soft_cap` applies tanh soft-capping to the logits, as Gemma does."""

    rows: NDArray[np.float32]
    soft_cap: float = 0.0

    def compute_logits(self, hidden_state: NDArray[np.float32]) -> NDArray[np.float32]:
        # einsum avoids BLAS, whose threads would compete with ggml's.
        logits: NDArray[np.float32] = np.einsum("ij,j->i", self.rows, hidden_state)
        return self.soft_cap * np.tanh(logits / self.soft_cap) if self.soft_cap else logits


def load_label_head(header: Header, label_token_ids: Sequence[int]) -> LabelHead:
    tensor = header.tensors.get("output.weight") or header.tensors["token_embd.weight"]
    return LabelHead(_read_rows(tensor, label_token_ids), header.get("final_logit_softcapping", 0.0))


def load_reranker_head(classifier: TensorInfo, label_token_ids: Sequence[int]) -> LabelHead:
    """Load the "yes" and "no" rows of a reranker's `classifier`. One row gives the log-odds, so "no" is then zeros."""
    if math.prod(classifier.shape[1:]) > 1:
        return LabelHead(_read_rows(classifier, label_token_ids))
    return LabelHead(np.pad(_read_rows(classifier, [0]), ((0, 1), (0, 0))))


def _read_rows(tensor: TensorInfo, row_indices: Sequence[int]) -> NDArray[np.float32]:
    """Read rows of `tensor` from its GGUF file and dequantize them."""
    width = tensor.shape[0]
    row_bytes = tensor.nbytes // math.prod(tensor.shape[1:])
    get_type_traits = backend.bind_ggml_function("ggml_get_type_traits", ctypes.POINTER(_TypeTraits), ctypes.c_int)
    traits = get_type_traits(tensor.type).contents
    rows = np.empty((len(row_indices), width), dtype=np.float32)
    with tensor.path.open("rb") as file:
        for row, row_index in zip(rows, row_indices, strict=True):
            file.seek(tensor.offset + row_index * row_bytes)
            data = file.read(row_bytes)
            if tensor.type == _F32:
                row[:] = np.frombuffer(data, dtype=np.float32)
            else:
                traits.to_float(data, row.ctypes.data, width)
    return rows
