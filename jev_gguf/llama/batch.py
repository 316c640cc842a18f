"""Conversion of chunks to llama.cpp's two batch types.

llama_batch consists of arrays, so a text batch needs no per-token Python code, but it cannot mix tokens and embeddings.
llama_batch_ext can mix them, at the cost of one or two calls per token.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from jev_gguf.engine.prompt import Chunk, MediaInput
from jev_gguf.llama import backend

# The architectures for which llm_arch_supports_mixed_batch returns false, excluding draft models.
NO_MIXED_BATCH_ARCHITECTURES = frozenset(
    ("cogvlm", "deepseek4", "deepseek41", "graniteswitch", "limite", "inkling2", "inkling2_loop")
)
_BOOL, _INT, _POINTER = ctypes.c_bool, ctypes.c_int32, ctypes.c_void_p


class TokenBatch:
    """A text-only llama_batch. `output_indices` are the indices of the tokens that need logits."""

    def __init__(self, chunks: Sequence[Chunk], output_indices: Sequence[int]) -> None:
        sizes = [chunk.size for chunk in chunks]
        token_ids = np.concatenate([_pad_token_ids(chunk) for chunk in chunks])
        positions = np.concatenate([chunk.position + np.arange(chunk.size, dtype=np.int32) for chunk in chunks])
        output_flags = np.zeros(len(token_ids), dtype=np.int8)
        output_flags[list(output_indices)] = 1
        # For each token, llama_batch takes the length of its sequence id list and a pointer to that list.
        sequence_counts = np.ones(len(token_ids), dtype=np.int32)
        sequence_ids = np.array([chunk.sequence_id for chunk in chunks], dtype=np.int32)
        sequence_id_pointers = np.repeat(
            sequence_ids.ctypes.data + sequence_ids.itemsize * np.arange(len(chunks), dtype=np.uintp), sizes
        )
        # The batch has only pointers to these arrays, so they must be kept alive.
        self._arrays = (token_ids, positions, output_flags, sequence_counts, sequence_ids, sequence_id_pointers)

        self._batch = llama_cpp.llama_batch(
            n_tokens=len(token_ids),
            token=as_pointer(token_ids),
            pos=as_pointer(positions),
            n_seq_id=as_pointer(sequence_counts),
            seq_id=sequence_id_pointers.ctypes.data_as(ctypes.POINTER(ctypes.POINTER(llama_cpp.llama_seq_id))),
            logits=as_pointer(output_flags),
        )

    def decode(self, context: Any) -> int:
        return int(llama_cpp.llama_decode(context, self._batch))


class MixedBatch:
    """A llama_batch_ext, filled one token at a time. It belongs to one context, and `decode` clears it."""

    def __init__(self, context: Any) -> None:
        self._batch: Any = llama_cpp.llama_batch_ext_init(context)
        bind_function = backend.bind_gil_holding_function
        self._add_token = bind_function("llama_batch_ext_add_token", _INT, _POINTER, _INT, _INT)
        self._add_embedding = bind_function("llama_batch_ext_add_embd", _INT, _POINTER, _INT, llama_cpp.llama_embd)
        self._add_sequence = bind_function("llama_batch_ext_add_seq", _BOOL, _POINTER, _INT, _INT)
        self._set_position = bind_function("llama_batch_ext_set_pos", _BOOL, _POINTER, _INT, _POINTER)
        self._set_output = bind_function("llama_batch_ext_set_output_logits", _BOOL, _POINTER, _INT, _BOOL)

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)

    def decode(self, context: Any) -> int:
        status: int = llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        llama_cpp.llama_batch_ext_clear(self._batch)
        return status

    def add_chunk(self, chunk: Chunk) -> None:
        token_ids, num_added, position = _pad_token_ids(chunk), 0, chunk.position
        for media_input in chunk.media_inputs:
            text_token_ids = token_ids[num_added : max(num_added, media_input.offset)]
            self._add_text(chunk.sequence_id, text_token_ids, position)
            position += len(text_token_ids)
            num_added = min(media_input.offset + media_input.media_chunk.size, len(chunk.token_ids))
            token_slice = slice(max(0, -media_input.offset), num_added - media_input.offset)
            self._add_media(chunk.sequence_id, media_input, token_slice, position)
            position += media_input.media_chunk.num_positions
        self._add_text(chunk.sequence_id, token_ids[num_added:], position)

    def add_token(self, sequence_ids: Sequence[int], token_id: int, position: int) -> int:
        """Add a token that belongs to all of `sequence_ids`, and return its index in the batch."""
        index = _validate_batch_index(self._add_token(self._batch, sequence_ids[0], token_id))
        for sequence_id in sequence_ids[1:]:
            self._add_sequence(self._batch, index, sequence_id)
        self._set_position(self._batch, index, ctypes.byref(_INT(position)))
        return index

    def set_output(self, index: int) -> None:
        self._set_output(self._batch, index, True)

    def _add_text(self, sequence_id: int, token_ids: NDArray[np.int32], position: int) -> None:
        positions = np.arange(position, position + len(token_ids), dtype=np.int32)
        for token_id, position_address in zip(token_ids.tolist(), _get_row_addresses(positions), strict=True):
            index = _validate_batch_index(self._add_token(self._batch, sequence_id, token_id))
            self._set_position(self._batch, index, position_address)

    def _add_media(self, sequence_id: int, media_input: MediaInput, token_slice: slice, position: int) -> None:
        """Add `token_slice` of the media chunk that starts at `position`."""
        media_chunk, embeddings = media_input.media_chunk, np.ascontiguousarray(media_input.embeddings[token_slice])
        offsets = (
            np.arange(media_chunk.size)[:, None]
            if media_chunk.mrope_positions is None
            else media_chunk.mrope_positions.T
        )
        positions = np.ascontiguousarray(position + offsets[token_slice], dtype=np.int32)
        row = llama_cpp.llama_embd(None, 1, embeddings.shape[1])
        row_data = _POINTER.from_buffer(row)  # its first field
        row_addresses, position_addresses = _get_row_addresses(embeddings), _get_row_addresses(positions)
        for row_address, position_address in zip(row_addresses, position_addresses, strict=True):
            row_data.value = row_address
            index = _validate_batch_index(self._add_embedding(self._batch, sequence_id, row))
            self._set_position(self._batch, index, position_address)


def as_pointer(array: NDArray[Any]) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(np.ctypeslib.as_ctypes_type(array.dtype)))


def _get_row_addresses(array: NDArray[Any]) -> range:
    """Return the address of each row of a contiguous `array`, which the caller must keep alive."""
    row_bytes = array.itemsize * math.prod(array.shape[1:])
    return range(array.ctypes.data, array.ctypes.data + array.nbytes, row_bytes)


def _pad_token_ids(chunk: Chunk) -> NDArray[np.int32]:
    """Return the chunk's token ids followed by its padding. The values for image tokens are meaningless."""
    token_ids = np.zeros(chunk.size, dtype=np.int32)
    token_ids[: len(chunk.token_ids)] = chunk.token_ids
    return token_ids


def _validate_batch_index(index: int) -> int:
    if index < 0:
        raise RuntimeError(f"adding a token to a llama_batch_ext returned {index}: {backend.pop_errors()}")
    return index
