"""The request pipeline of one loaded model: media decoding, prompt building, the engine, and answers."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from jev_gguf.common.futures import CancellationToken
from jev_gguf.common.memory_budget import Reservation
from jev_gguf.common.request_queue import RequestQueue
from jev_gguf.errors import RequestError, UnavailableError
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.inference import readout_check, warm_up
from jev_gguf.inference.decoding import MediaDecoder, MediaParts
from jev_gguf.inference.request_state import RequestState
from jev_gguf.inference.runtime import ModelInfo, Runtime, Stats
from jev_gguf.inference.scoring.registry import ReadoutConfig
from jev_gguf.models import readout_check_cache, resolve_model
from jev_gguf.schema.answers import Decision
from jev_gguf.schema.debias import validate_debias
from jev_gguf.schema.identity import ModelIdentity
from jev_gguf.schema.request import Request
from jev_gguf.schema.validation import validate_json
from jev_gguf.settings import LETTERS, NAMES, Debias, Settings

log = logging.getLogger(__name__)
_CLOSED_MESSAGE = "the model has been closed"
LONG_TEXT_CHARS = 2**18  # longer requests are tokenized on a separate thread pool, so they never delay short ones


class Pipeline:
    """Runs requests on one model, for `Decider` and the HTTP server. `decide` runs on the caller's event loop."""

    def __init__(self, model: str | Path | None, settings: Settings) -> None:
        validate_debias(settings.debias, settings.debias_margin)
        self.settings = settings
        self.runtime = Runtime(resolve_model(model, settings), settings)
        self._text_pool = ThreadPoolExecutor(4, "jev-text")
        self._long_text_pool = ThreadPoolExecutor(2, "jev-long-text")
        self.media_decoder = MediaDecoder(self.runtime.media_processor) if self.runtime.media_processor else None
        self.queue = RequestQueue(settings.max_queue)  # the caller must acquire a slot before calling `decide`
        self._close_lock = threading.Lock()
        try:
            self.passed_check: bool | None = None  # the result of `_run_readout_check`, or None if it did not run
            self.readout_config = self.runtime.readout_registry.default_config or self._run_readout_check()
            if self.runtime.detected_format.format_check_reason:
                readout_check.check_onejev_format(self.runtime)
            self._stats_at_load = self.runtime.get_stats()
            self.info: ModelInfo = self.runtime.get_info(self.readout_config)
            self.identity = self._compute_identity()
            if NAMES in self.identity.readout_fingerprints:
                log.info("Readout: %s.", self.readout_config.readout)
            self._warm_up_future = self.runtime.engine.submit(
                [warm_up.build_warm_up_prompt(self.info.name, self.readout_config.compiler)]
            )
        except BaseException:
            self.close()
            raise

    @property
    def failure_reason(self) -> str | None:
        """The reason that the model accepts no more requests, or None if it is healthy."""
        if self.runtime.weight_files.is_overwritten():
            return f"a file of {self.info.name} was overwritten while it was in use; reload the model"
        return self.runtime.engine.stop_reason

    def get_stats(self) -> Stats:
        """Return the stats, without the readout check's work: it runs only on a first load, and would skew them."""
        return self.runtime.get_stats().subtract(self._stats_at_load)

    def wait_for_warm_up(self) -> None:
        """Wait for the warm-up prompt. If `passed_check` is None, warn if its label tokens have a low probability."""
        (output,) = self._warm_up_future.result().outputs
        # The labels' probability mass is meaningful only if the logits come from the full LM head.
        uses_full_lm_head = (
            not self.runtime.detected_format.reads_hidden_state
            and self.readout_config.compiler.format.option_end_token_id is None
        )
        if self.readout_config.readout != NAMES and self.passed_check is None and uses_full_lm_head:
            warm_up.check_label_mass(self.info.name, output)

    def close(self) -> None:
        """Free the model. The caller must have finished or cancelled its requests."""
        with self._close_lock:
            self._text_pool.shutdown(cancel_futures=True)
            self._long_text_pool.shutdown(cancel_futures=True)
            if self.media_decoder:
                self.media_decoder.close()
            self.runtime.close()

    def tokenize(self, text: str) -> list[int]:
        """Tokenize `text` like a request's `state`: no special tokens are added or parsed. Thread-safe."""
        try:
            return self._start_tokenizing(self.runtime.compiler.tokenizer, text, None).result()
        except CancelledError:
            raise UnavailableError(_CLOSED_MESSAGE) from None

    async def tokenize_for_client(self, text: str, max_tokens: int, cache_scope: bytes) -> list[int]:
        """Like `tokenize`, but rejects a text of over `max_tokens` tokens, and cancellation stops the work."""
        cancellation = CancellationToken()
        tokenizer = self.runtime.compiler.tokenizer.copy_for_request(cache_scope, cancellation.raise_if_cancelled)
        try:
            return await asyncio.wrap_future(self._start_tokenizing(tokenizer, text, max_tokens))
        finally:
            cancellation.cancel()

    async def decide[T](
        self,
        request: Request,
        build_response: Callable[[Decision], T],
        *,
        debias: Debias | None,
        margin: float | None,
        debug: bool,
        readout: str | None = None,
        is_small: bool = False,
    ) -> T:
        """Answer the request, and return `build_response(decision)`. Cancellation stops the work.

        With `is_small`, a text-only request with `debias == 1` is tokenized and scored on the event loop, which is
        faster than waking a thread.
        """
        debias = self.settings.debias if debias is None else debias
        margin = self.settings.debias_margin if margin is None else margin
        validate_debias(debias, margin)
        readout_config = self._get_readout_config(readout)
        readout_config.compiler.validate_request(request)
        if request.media and self.media_decoder is None:
            message = f"{self.info.name} is loaded as text only; send no media, or load a vision model with --mmproj"
            raise RequestError(message, code="unsupported_media")
        self._raise_if_overwritten()

        text_pool, cancellation = self._select_text_pool(request.character_count), CancellationToken()

        async def run_step(function: Callable[..., Any], *arguments: Any) -> Any:
            if is_small and not request.media and debias == 1:
                return function(*arguments)
            return await asyncio.wrap_future(text_pool.submit(function, *arguments))

        def create_request_state(media_parts: MediaParts) -> Awaitable[Any]:
            return run_step(
                RequestState,
                self.runtime,
                readout_config,
                request,
                media_parts,
                debias,
                margin,
                debug,
                cancellation.raise_if_cancelled,
            )

        start_time, model_s, reservation = time.perf_counter(), 0.0, Reservation()
        try:
            media_plan = None
            media_parts: MediaParts = []
            if request.media and self.media_decoder:
                media_plan, media_parts = await self.media_decoder.decode(
                    request.media, reservation, create_request_state
                )
            request_state: RequestState = await create_request_state(media_parts)
            while request_state.prompts:
                submit_time = time.perf_counter()
                result = await asyncio.wrap_future(self.runtime.engine.submit(request_state.prompts))
                model_s += time.perf_counter() - submit_time
                self._raise_if_overwritten()
                await run_step(request_state.record_result, result)
            timings_ms = {"prepare": (time.perf_counter() - start_time - model_s) * 1000, "model": model_s * 1000}
            response: T = await run_step(
                lambda: build_response(request_state.build_decision(self.info.name, timings_ms, media_plan))
            )
            return response
        finally:
            cancellation.cancel()
            if reservation.size and self.media_decoder:
                self.media_decoder.budget.release(reservation)

    def _compute_identity(self) -> ModelIdentity:
        runtime, linear_probes = self.runtime, self.readout_config.linear_probes
        fingerprints = {
            readout: runtime.compute_fingerprint(config) for readout, config in runtime.readout_registry.configs.items()
        }
        return ModelIdentity(
            name=self.info.name,
            fingerprint=fingerprints[self.readout_config.readout],
            checksum=runtime.weight_files.checksum,
            model_id=self.readout_config.model_id,
            vision_id=runtime.vision_id,
            debias=self.settings.debias,
            readout_fingerprints=fingerprints,
            base_fingerprint=runtime.compute_fingerprint(replace(self.readout_config, linear_probes=None)),
            learned_digests=linear_probes.compute_digests() if linear_probes else {},
        )

    def _run_readout_check(self) -> ReadoutConfig:
        """Return the first readout that passes the readout check, or warn and return `letters` if none does."""
        readout = readout_check.find_passing_readout(self.runtime)
        self.passed_check = readout is not None
        if not self.passed_check:
            log.warning("%s.", readout_check_cache.format_failure_message(self.runtime.files.name))
        return self.runtime.readout_registry.configs[readout or LETTERS]

    def _get_readout_config(self, readout: str | None) -> ReadoutConfig:
        readout_config = self.readout_config if readout is None else self.runtime.readout_registry.find(readout)
        if readout_config is None:
            readouts = " or ".join(self.identity.readout_fingerprints)
            raise RequestError(f"must be {readouts} for this model", param="readout")
        return readout_config

    def _select_text_pool(self, character_count: int) -> ThreadPoolExecutor:
        return self._long_text_pool if character_count > LONG_TEXT_CHARS else self._text_pool

    def _start_tokenizing(self, tokenizer: Tokenizer, text: str, max_tokens: int | None) -> Future[list[int]]:
        """Tokenize on a text thread pool, which `close` joins before it frees the vocabulary."""
        try:
            return self._select_text_pool(len(text)).submit(self._tokenize, tokenizer, text, max_tokens)
        except RuntimeError:
            raise UnavailableError(_CLOSED_MESSAGE) from None

    def _tokenize(self, tokenizer: Tokenizer, text: str, max_tokens: int | None) -> list[int]:
        validate_json(text, "content")
        if max_tokens is None or not tokenizer.count_if_far_over_limit(text, max_tokens, "content"):
            token_array = tokenizer.tokenize(tokenizer.escape_special_tokens(text), is_continuation=True)
            if max_tokens is None or len(token_array) <= max_tokens:
                token_ids: list[int] = token_array.tolist()
                return token_ids
        raise RequestError(
            f"is over the limit of {max_tokens} tokens; split it", param="content", code="max_tokens_exceeded"
        )

    def _raise_if_overwritten(self) -> None:
        if self.runtime.weight_files.is_overwritten():
            raise UnavailableError(self.failure_reason)
