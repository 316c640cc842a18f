"""One instance of the vision encoder: an mtmd context, which converts pixels to embeddings."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from jev_gguf.engine.prompt import Embeddings, TokenIds
from jev_gguf.errors import JevError, MediaError, OverloadedError
from jev_gguf.llama import backend, devices
from jev_gguf.llama.kernels.dispatch import Kernels
from jev_gguf.llama.threads import release_openmp_threads

type Pixels = NDArray[np.uint8]  # shape (height, width, 3), RGB
_WARM_UP_IMAGE_SIZE = (64, 64)


@dataclass(frozen=True)
class Tile:
    """One of mtmd's image chunks: an entire image or a slice of it. See `MediaChunk` for the other fields."""

    index: int  # in mtmd's list of input chunks
    size: int  # in tokens
    num_positions: int
    mrope_positions: NDArray[np.int32] | None
    causal: bool


@dataclass(frozen=True)
class VisionEncoderOptions:
    device_name: str | None  # None means the CPU
    min_free_bytes: int  # for the weights, and the compute buffer of the smallest image
    num_threads: int
    presized: bool  # images are already at their final size, so mtmd must not resize them


class VisionEncoder:
    """Encodes images. Thread-safe: one thread can preprocess an image on the host while another's is on the device."""

    def __init__(self, path: Path, model: Any, kernels: Kernels, options: VisionEncoderOptions) -> None:
        mtmd.mtmd_helper_log_set(backend.log_callback, ctypes.c_void_p())
        self._path, self._model, self._options = path, model, options
        self._context: Any = None
        self._context_lock = threading.Lock()  # held while replacing the context, or preprocessing an image with it
        self._device_lock = threading.Lock()  # held while encoding; acquired before `_context_lock`
        self._kernel_scope = kernels.create_scope()
        self._embedding_size: int = llama_cpp.llama_model_n_embd_inp(model)
        self._create_context()
        self.causal = not mtmd.mtmd_decode_use_non_causal(self._context, None)

    def _create_context(self) -> None:
        options = self._options
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = options.device_name is not None
        params.n_threads = options.num_threads
        params.print_timings = params.warmup = False
        if options.presized:
            params.image_min_tokens, params.image_max_tokens = 1, 2**16
        if options.device_name is not None:
            params.device = devices.get_device_handle(options.device_name)
            # mtmd crashes if it cannot allocate its weights or the compute buffer for its first image.
            if devices.get_free_vram(options.device_name) < options.min_free_bytes:
                raise MemoryError(
                    f"the vision encoder needs {options.min_free_bytes} bytes of free VRAM on {options.device_name}"
                )
        self._context = mtmd.mtmd_init_from_file(bytes(self._path), self._model, params)
        if not self._context:
            raise backend.make_load_error(self._path)
        if options.device_name is not None:
            self.warm_up(_WARM_UP_IMAGE_SIZE)  # after this, mtmd reports a failed allocation instead of crashing

    def close(self) -> None:
        mtmd.mtmd_free(self._context)
        self._context = None

    def warm_up(self, size: tuple[int, int]) -> None:
        """Encode a blank image to preallocate the memory that an image of `size` needs. Raises MemoryError."""
        with self._tokenize_frames(size, [np.zeros((size[1], size[0], 3), np.uint8)]) as chunks, self._kernel_scope:
            tiles = [
                chunk for chunk in chunks if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT
            ]
            failed = mtmd.mtmd_encode_chunk(self._context, max(tiles, key=mtmd.mtmd_input_chunk_get_n_tokens))
        if failed:
            self.close()
            raise backend.make_load_error(self._path)

    def compute_layout(self, size: tuple[int, int], num_frames: int) -> list[TokenIds | Tile]:
        """Return the delimiter tokens and tiles that an image of `size` (width, height) expands to."""
        with self._lock_context(), self._tokenize_frames(size, [None] * num_frames) as chunks:
            return [self._convert_chunk(index, chunk) for index, chunk in enumerate(chunks)]

    def encode(self, frames: Sequence[Pixels], index: int) -> Embeddings:
        """Encode the tile at `index` in the list that `compute_layout` returns."""
        size = frames[0].shape[1], frames[0].shape[0]
        with ExitStack() as stack:
            with self._lock_context():
                tile = stack.enter_context(self._tokenize_frames(size, frames))[index]
            stack.enter_context(self._device_lock)
            with self._lock_context():  # a failure on the previous image may have closed the context
                context = self._context
            with self._kernel_scope:
                failed = mtmd.mtmd_encode_chunk(context, tile)
            release_openmp_threads()
            if failed:
                # After a failed allocation ggml treats its freed buffers as valid, so the context must be recreated.
                with self._context_lock:
                    self.close()
                raise _make_encode_error(size)
            output: Any = mtmd.mtmd_get_output_embd(context)
            num_tokens = mtmd.mtmd_input_chunk_get_n_tokens(tile)
            return np.ctypeslib.as_array(output, (num_tokens, self._embedding_size)).copy()

    @contextmanager
    def _lock_context(self) -> Iterator[None]:
        """Hold `_context_lock`, and reopen the context if it was closed after a failure."""
        with self._context_lock:
            try:
                if self._context is None:
                    self._create_context()
            except MemoryError as error:
                raise OverloadedError(f"not enough memory to load the vision encoder ({error}); retry later") from None
            yield

    def _convert_chunk(self, index: int, chunk: Any) -> TokenIds | Tile:
        size = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            tokens: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(ctypes.c_size_t()))
            return np.array(tokens[:size], dtype=np.int64)
        mrope_positions = None
        if mtmd.mtmd_decode_use_mrope(self._context):
            txyz = np.empty((size, 4), dtype=np.int32)
            image: Any = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
            start: Any = 0
            mtmd.mtmd_helper_image_get_decoder_pos(
                image, start, txyz.ctypes.data_as(ctypes.POINTER(mtmd.mtmd_decoder_pos))
            )
            mrope_positions = txyz.T[[0, 2, 1, 3]]  # a batch expects (time, row, column)
        causal = not mtmd.mtmd_decode_use_non_causal(self._context, chunk)
        return Tile(index, size, mtmd.mtmd_input_chunk_get_n_pos(chunk), mrope_positions, causal)

    @contextmanager
    def _tokenize_frames(self, size: tuple[int, int], frames: Sequence[Pixels | None]) -> Iterator[list[Any]]:
        """Yield mtmd's input chunks for an image. If the `frames` are None, only the layout is computed."""
        with ExitStack() as stack:
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * len(frames))()
            for i, frame in enumerate(frames):
                data: Any = None if frame is None else frame.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
                bitmap: Any = mtmd.mtmd_bitmap_init(*size, data)
                stack.callback(mtmd.mtmd_bitmap_free, bitmap)
                mtmd.mtmd_bitmap_set_mergeable(bitmap, len(frames) > 1)
                mtmd.mtmd_bitmap_set_is_video(bitmap, len(frames) > 1)
                bitmaps[i] = bitmap
            chunks: Any = mtmd.mtmd_input_chunks_init()
            stack.callback(mtmd.mtmd_input_chunks_free, chunks)
            markers = mtmd.mtmd_default_marker() * len(frames)
            text = mtmd.mtmd_input_text(markers, len(markers), False, True)
            if mtmd.mtmd_tokenize(self._context, chunks, ctypes.pointer(text), bitmaps, len(frames)):
                raise _make_encode_error(size)
            yield [mtmd.mtmd_input_chunks_get(chunks, i) for i in range(mtmd.mtmd_input_chunks_size(chunks))]


def _make_encode_error(size: tuple[int, int]) -> JevError:
    is_oom, description = backend.has_oom_error(), f"a {size[0]}x{size[1]} image ({backend.pop_errors()})"
    if is_oom:
        return OverloadedError(f"not enough memory to encode {description}; retry, or lower --max-image-tokens")
    return MediaError(f"the vision encoder failed on {description}; send a smaller image, or lower --max-image-tokens")
