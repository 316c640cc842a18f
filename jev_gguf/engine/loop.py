"""The engine thread, which owns the scheduler and, through it, the llama.cpp context."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from jev_gguf.common.futures import resolve_future
from jev_gguf.engine.costs import CostModel
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prompt import Prompt, RequestOutput
from jev_gguf.engine.request import EngineRequest
from jev_gguf.engine.runner import Runner
from jev_gguf.engine.scheduler import Scheduler
from jev_gguf.errors import MediaError, UnavailableError

log = logging.getLogger(__name__)


class Engine:
    """Runs the scheduler on the engine thread. Other threads post to `_input_queue`, which it drains between steps."""

    def __init__(self, runner: Runner, limits: EngineLimits, cost_model: CostModel, cache_bytes: int) -> None:
        # Each item is a scheduler call, or None, which only wakes the engine thread.
        self._input_queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.scheduler = Scheduler(runner, limits, cost_model, cache_bytes, wake=partial(self._input_queue.put, None))
        self.limits = limits
        self._active_requests: dict[Future[RequestOutput], EngineRequest] = {}
        self._lock = threading.Lock()
        self.stop_reason: str | None = None  # set once the engine no longer accepts requests
        self._thread = threading.Thread(target=self._run, name="jev-engine", daemon=True)
        self._thread.start()

    def submit(self, prompts: Sequence[Prompt]) -> Future[RequestOutput]:
        """Enqueue `prompts` as one request. Canceling the future aborts the request after the running chunk."""
        media_chunks = (media_chunk for prompt in prompts for _, media_chunk in prompt.media_chunks)
        num_tokens = max((media_chunk.size for media_chunk in media_chunks if not media_chunk.causal), default=0)
        if num_tokens > self.limits.max_batch_tokens:  # it could never be scheduled
            raise MediaError(
                f"image has {num_tokens} tokens, which exceeds batch_size={self.limits.max_batch_tokens}; "
                "non-causal images cannot be split. Send a smaller image"
            )
        request = EngineRequest(prompts)
        with self._lock:
            if self.stop_reason:
                raise UnavailableError(self.stop_reason)
            self._active_requests[request.future] = request
        self._input_queue.put(partial(self.scheduler.add, request))
        request.future.add_done_callback(self._on_request_done)
        return request.future

    def close(self) -> None:
        self._stop("the model has been closed")
        self._thread.join()
        self.scheduler.close()

    def _on_request_done(self, future: Future[RequestOutput]) -> None:
        with self._lock:
            request = self._active_requests.pop(future)
        if future.cancelled():
            self._input_queue.put(partial(self.scheduler.cancel, request))

    def _stop(self, reason: str) -> None:
        with self._lock:
            self.stop_reason = self.stop_reason or reason
            futures = list(self._active_requests)
        self._input_queue.put(None)
        for future in futures:
            resolve_future(future, error=UnavailableError(self.stop_reason))

    def _run(self) -> None:
        try:
            busy = False
            while not self.stop_reason:
                self._process_input_queue(wait=not busy)
                busy = not self.stop_reason and self.scheduler.step()
        except Exception as error:
            # The llama.cpp context's state is now unknown, so stop rather than risk wrong outputs.
            log.exception("The engine failed.")
            self._stop(f"the engine failed ({error}); restart the server")

    def _process_input_queue(self, *, wait: bool) -> None:
        for _ in range(max(int(wait), self._input_queue.qsize())):
            if action := self._input_queue.get():
                action()
