"""Decodes a request's media: plans the work, reserves memory, and decodes one image at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np

from jev_gguf.common.futures import CancellationToken
from jev_gguf.common.memory_budget import MemoryBudget, Reservation
from jev_gguf.engine.prompt import PromptPart
from jev_gguf.media.processor import MediaPlan, MediaProcessor
from jev_gguf.schema import limits
from jev_gguf.schema.request import FrameList, Location, Media

MediaParts = list[list[PromptPart]]  # the prompt parts of each image or video
_DRY_RUN_MIN_PIXELS = 2**23


class MediaDecoder:
    """Decodes on a dedicated thread pool, so that images never delay a text request."""

    def __init__(self, processor: MediaProcessor) -> None:
        self.budget = MemoryBudget(limits.MAX_WAITING_IMAGE_BYTES)
        self._processor = processor
        self._executor = ThreadPoolExecutor(2, "jev-media")
        self._download_semaphore = asyncio.Semaphore(4)  # a download occupies memory before its size can be reserved

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    async def decode(
        self, media: tuple[Media, ...], reservation: Reservation, dry_run: Callable[[MediaParts], Awaitable[object]]
    ) -> tuple[MediaPlan, MediaParts]:
        """Return the plan and each item's prompt parts. The caller must release `reservation` from `self.budget`.

        If the media exceed `_DRY_RUN_MIN_PIXELS`, `dry_run` is first called with dummy tokens of each item's length, so
        that it can reject the request before the expensive decoding.
        """
        cancellation, loop = CancellationToken(), asyncio.get_running_loop()
        try:
            async with self._download_semaphore if any(map(_has_url, media)) else nullcontext():
                plan = await loop.run_in_executor(
                    self._executor, self._processor.plan, media, cancellation.raise_if_cancelled
                )
                if plan.decoded_pixels > _DRY_RUN_MIN_PIXELS:
                    await dry_run([[np.zeros(token_count, np.int64)] for token_count in plan.item_tokens])
                await self.budget.wait_and_reserve(reservation, plan.retained_bytes)
                # Submit one step at a time, so that concurrent requests share the threads fairly.
                media_parts = [
                    [part for step in steps for part in await loop.run_in_executor(self._executor, step)]
                    for steps in plan.steps
                ]
            plan.steps.clear()  # frees the downloaded bytes
            return plan, media_parts
        finally:
            cancellation.cancel()


def _has_url(item: Media) -> bool:
    sources = item.sources if isinstance(item, FrameList) else (item.source,)
    return any(isinstance(source.content, Location) and source.content.kind == "url" for source in sources)
