"""Expansion of images into a prompt's media chunks, and their dispatch to the vision encoders."""

import functools
import hashlib
import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import llama_cpp

from jev_gguf.engine.encoder_queue import EncoderQueue
from jev_gguf.engine.fairness import Priority
from jev_gguf.engine.prompt import Embeddings, MediaChunk, TokenIds
from jev_gguf.errors import OverloadedError
from jev_gguf.llama.vision_encoder import Pixels, Tile, VisionEncoder


class VisionProcessor:
    """Dispatches images round-robin to identical `encoders`, which the caller must close after closing this object.

    With `on_gpu`, the host is idle during encoding, so it preprocesses the next image meanwhile. With `untiled`, every
    image has been resized to one square tile.
    """

    def __init__(
        self, encoders: Sequence[VisionEncoder], model: Any, cache_bytes: int, *, on_gpu: bool, untiled: bool
    ) -> None:
        self._encoders = list(encoders)
        self._round_robin = itertools.count()
        self._lock = threading.Lock()  # guards `_encoders` and `encode_count`
        self._untiled = untiled
        self.encode_count = 0
        self.embedding_size: int = llama_cpp.llama_model_n_embd_inp(model)
        self.causal = encoders[0].causal
        self._queue = EncoderQueue(cache_bytes, num_threads=2 * len(encoders) if on_gpu else 1)
        self.cache = self._queue.cache
        self._get_layout = functools.lru_cache(64)(self._compute_layout)

    def close(self) -> None:
        self._queue.close()

    def count_tokens(self, size: tuple[int, int], num_frames: int = 1) -> int:
        """Count the tokens of an image of `size` (width, height)."""
        return sum(part.size for part in self._get_layout(size, num_frames))

    def build_prompt_parts(self, frames: Sequence[Pixels], priority: Priority) -> list[TokenIds | MediaChunk]:
        """Return the media chunks of one image or one pair of frames, with the model's delimiter tokens.

        All images of a request share one `priority`, and are encoded in the engine's priority order.
        """
        height, width, _ = frames[0].shape
        content_hash = hashlib.sha256(f"{width} {height} {len(frames)}".encode())
        for frame in frames:
            content_hash.update(frame.data)
        parts: list[TokenIds | MediaChunk] = []
        for part in self._get_layout((width, height), len(frames)):
            if isinstance(part, Tile):
                digest = hashlib.sha256(content_hash.digest() + part.index.to_bytes(4)).digest()
                encode = functools.partial(self._submit_tile, digest, frames, part, priority)
                parts.append(
                    MediaChunk(digest, part.size, part.num_positions, part.mrope_positions, part.causal, encode)
                )
            else:
                parts.append(part)
        return parts

    def _compute_layout(self, size: tuple[int, int], num_frames: int) -> list[TokenIds | Tile]:
        parts = self._encoders[0].compute_layout(size, num_frames)
        # For SmolVLM, mtmd emits a one-tile image twice: [text, tile, text, overview, text]. transformers emits only
        # the overview and its delimiters, so do the same.
        if self._untiled and len(parts) == 5 and not isinstance(parts[2], Tile):
            return [parts[2][-2:], *parts[3:]]
        return parts

    def _submit_tile(
        self, digest: bytes, frames: Sequence[Pixels], tile: Tile, priority: Priority, cache_scope: bytes = b""
    ) -> Future[Embeddings]:
        encode = functools.partial(self._encode_tile, frames, tile.index)
        return self._queue.submit(cache_scope + digest, encode, tile.size, priority)

    def _encode_tile(self, frames: Sequence[Pixels], index: int) -> Embeddings:
        with self._lock:
            encoder = self._encoders[next(self._round_robin) % len(self._encoders)]
        try:
            embeddings = encoder.encode(frames, index)
        except OverloadedError:
            # An encoder that runs out of memory has freed its mtmd context. Retry with another encoder, if any.
            with self._lock:
                if self._encoders == [encoder]:
                    raise
                self._encoders = [candidate for candidate in self._encoders if candidate is not encoder]
            return self._encode_tile(frames, index)
        with self._lock:
            self.encode_count += 1
        return embeddings
