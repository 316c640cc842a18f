"""`Decider`, the in-process API for Python programs and CLI commands."""

import asyncio
import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, Self, overload

from jev_gguf.common.futures import BackgroundLoop, make_failed_future, resolve_future
from jev_gguf.common.ordered_futures import iter_completed_in_order
from jev_gguf.common.progress import wrap_with_progress_bar
from jev_gguf.decider.python_images import copy_request_images
from jev_gguf.decider.python_values import convert_body, convert_questions, iter_items, to_json_value
from jev_gguf.errors import JevError, RequestError, UnavailableError
from jev_gguf.inference.pipeline import Pipeline
from jev_gguf.schema import systemone
from jev_gguf.schema.debias import validate_debias
from jev_gguf.schema.request import Request, parse_questions
from jev_gguf.schema.results import ResultDict
from jev_gguf.schema.systemone import ParsedRequest
from jev_gguf.schema.unknown_fields import UnknownFields
from jev_gguf.settings import Debias, Settings

_WRONG_PROCESS_MESSAGE = (
    "a Decider works only in the process that created it; share it between threads, which costs no speed, "
    "or create one in each process"
)
_MAX_READ_AHEAD = 32  # maximum items in flight per `decide_many` call
_FINALIZER_TIMEOUT_S = 1.0


class _CallOptions(NamedTuple):
    debias: Debias | None
    margin: float | None
    debug: bool
    wait_for_slot: bool = True  # if False, a full queue raises OverloadedError
    readout: str | None = None


class _Resources:
    """The resources of a `Decider`. They hold no reference to it, so that it can be garbage-collected."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pid = os.getpid()
        self.pipeline = pipeline
        self.loop = BackgroundLoop("jev-requests")
        # A future's done callback may wait for another future, so a bounded pool could deadlock. The executor starts a
        # thread only if none is idle.
        self.callback_executor = ThreadPoolExecutor(sys.maxsize, "jev-callbacks")
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self.pid:
            self.loop.close()
            self.pipeline.close()
            self.callback_executor.shutdown(wait=False)

    def close_on_collection(self) -> None:
        """Run `close` on a new thread and wait with a timeout, as the finalizer can run on a thread that it joins."""
        close_thread = threading.Thread(target=self.close, name="jev-close", daemon=False)
        close_thread.start()
        close_thread.join(_FINALIZER_TIMEOUT_S)


class Decider:
    """A loaded model that answers typed questions. Thread-safe.

    ```python
    with Decider("OneJev1.6:0.8b") as decider:
        result = decider.decide("I was charged twice.", {"refund": {"type": "noul", "instructions": "Refund due?"}})
    ```

    `settings` are the model flags of `jev-gguf serve`; see docs/python-api.md.
    """

    def __init__(self, model: str | Path | None = None, **settings: Any) -> None:
        self.pipeline = Pipeline(model, Settings(**settings))
        self._resources = _Resources(self.pipeline)
        self._finalizer = weakref.finalize(self, self._resources.close_on_collection)
        self._finalizer.atexit = False  # threads cannot be started at interpreter exit
        self.name = self.pipeline.info.name
        try:
            self.pipeline.wait_for_warm_up()
        except BaseException:
            self.close()
            raise

    @property
    def fingerprint(self) -> str:
        """A hash of the weights, prompt format, readout, calibration, default debiasing and `max_image_tokens`."""
        return self.pipeline.identity.fingerprint

    @property
    def readout(self) -> str:
        """The scoring method: `names`, `letters` or `letters-v1`."""
        return self.pipeline.readout_config.readout

    def decide(
        self,
        state: Any,
        questions: Mapping[Any, Any],
        *,
        debias: Debias | None = None,
        debias_margin: float | None = None,
        debug: bool = False,
        **media: Any,
    ) -> ResultDict:
        """Answer `questions` about `state`, and return the /v1/systemone response.

        `media` accepts the request fields `images`, `files`, `videos`, `media`, `assets` and `cache_salt`.
        """
        parsed = _parse_body(_build_body("decide", state, questions, media))
        future = self._submit_parsed(parsed, _CallOptions(debias, debias_margin, debug))
        try:
            return future.result()
        finally:
            future.cancel()  # stops the work if Ctrl-C interrupted the wait

    async def adecide(
        self,
        state: Any,
        questions: Mapping[Any, Any],
        *,
        debias: Debias | None = None,
        debias_margin: float | None = None,
        debug: bool = False,
        **media: Any,
    ) -> ResultDict:
        """Async version of `decide`, for any asyncio event loop. Cancellation stops the work."""
        parsed = _parse_body(_build_body("adecide", state, questions, media))
        return await asyncio.wrap_future(self._submit_parsed(parsed, _CallOptions(debias, debias_margin, debug)))

    @overload
    def decide_many(
        self,
        states: Iterable[Any],
        questions: Mapping[Any, Any] | None = None,
        *,
        return_exceptions: Literal[False] = False,
        progress: bool | None = None,
        debias: Debias | None = None,
        debias_margin: float | None = None,
        debug: bool = False,
    ) -> Generator[ResultDict]: ...

    @overload
    def decide_many(
        self,
        states: Iterable[Any],
        questions: Mapping[Any, Any] | None = None,
        *,
        return_exceptions: bool,
        progress: bool | None = None,
        debias: Debias | None = None,
        debias_margin: float | None = None,
        debug: bool = False,
    ) -> Generator[ResultDict | RequestError]: ...

    def decide_many(
        self,
        states: Iterable[Any],
        questions: Mapping[Any, Any] | None = None,
        *,
        return_exceptions: bool = False,
        progress: bool | None = None,
        debias: Debias | None = None,
        debias_margin: float | None = None,
        debug: bool = False,
    ) -> Generator[ResultDict | RequestError]:
        """Yield a result for each item of an iterable or row of a DataFrame, lazily and in order.

        Without `questions`, each item is a complete request body, with its own questions and images.
        With `return_exceptions`, an invalid item's RequestError is yielded instead of raised. `progress` toggles the
        progress bar, which by default is shown in a terminal or a notebook. Closing the generator stops the work.
        """
        validate_debias(1 if debias is None else debias, debias_margin)
        options = _CallOptions(debias, debias_margin, debug)
        items, parse_item = iter_items(states), self._create_item_parser(questions)
        results = self._iter_results(items, parse_item, options, return_exceptions)
        return wrap_with_progress_bar(results, len(states) if isinstance(states, Sized) else None, progress)

    def submit(
        self,
        body: Mapping[str, Any],
        *,
        debias: Debias | None = None,
        debias_margin: float | None = None,
        debug: bool = False,
        readout: str | None = None,
    ) -> Future[ResultDict]:
        """Submit a /v1/systemone request body. Errors are set on the future, and cancelling it stops the work."""
        options = _CallOptions(debias, debias_margin, debug, wait_for_slot=False, readout=readout)
        try:
            return self._submit_parsed(_parse_body(body), options)
        except JevError as error:
            return make_failed_future(error)

    def close(self) -> None:
        """Fail pending requests and free the model. An unreferenced `Decider` frees it after its requests finish."""
        self._finalizer.detach()
        self._resources.close()

    def __reduce__(self) -> NoReturn:
        raise JevError(_WRONG_PROCESS_MESSAGE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_item_parser(self, questions: Mapping[Any, Any] | None) -> Callable[[object], ParsedRequest]:
        """Return a function that parses an item into a request, copying everything that the caller could mutate."""
        if questions is None:
            return _parse_complete_body
        unknown_fields = UnknownFields()
        parsed_questions = parse_questions(convert_questions(questions), unknown_fields)
        self.pipeline.readout_config.compiler.validate_request(Request("", parsed_questions))
        return lambda state: systemone.parse_state(
            to_json_value(state, "state"), parsed_questions, unknown_fields.get_warnings()
        )

    def _iter_results(
        self,
        items: Iterable[object],
        parse_item: Callable[[object], ParsedRequest],
        options: _CallOptions,
        return_exceptions: bool,
    ) -> Generator[ResultDict | RequestError]:
        def try_parse_item(item: object) -> ParsedRequest | RequestError:
            try:
                return parse_item(item)
            except RequestError as error:  # raised later, after the preceding results are yielded
                return error

        def submit_item(parsed: ParsedRequest | RequestError) -> Future[ResultDict]:
            if isinstance(parsed, RequestError):
                return make_failed_future(parsed)
            return self._submit_parsed(parsed, options)

        max_in_flight = min(_MAX_READ_AHEAD, self.pipeline.settings.max_queue)
        with closing(iter_completed_in_order(map(try_parse_item, items), submit_item, max_in_flight)) as completed:
            for index, (_, future) in enumerate(completed):
                error = future.exception()
                if not isinstance(error, RequestError):
                    yield future.result()
                    continue
                param = f"states.{index}.{error.param}" if error.param else f"states.{index}"
                indexed_error = RequestError(error.reason, param=param, code=error.code)
                if not return_exceptions:
                    raise indexed_error
                yield indexed_error

    def _submit_parsed(self, parsed: ParsedRequest, options: _CallOptions) -> Future[ResultDict]:
        if os.getpid() != self._resources.pid:  # a forked child has none of the worker threads
            raise JevError(_WRONG_PROCESS_MESSAGE)
        task = self._resources.loop.submit(self._run_request(parsed, options))
        callback_executor = self._resources.callback_executor  # so that a finished future does not keep `self` alive
        future: Future[ResultDict] = Future()

        def deliver_result(completed_task: Future[Any]) -> None:
            if completed_task.cancelled():  # by `close`, unless the caller has cancelled already
                resolve_future(future, error=UnavailableError("the model has been closed"))
                return
            error = completed_task.exception()
            result = None if error else completed_task.result()
            try:  # off the event loop, so that a blocking user callback delays no other request
                callback_executor.submit(resolve_future, future, result, error=error)
            except RuntimeError:  # the interpreter is exiting, and thread pools accept no more work
                resolve_future(future, result, error=error)

        task.add_done_callback(deliver_result)
        future.add_done_callback(lambda _: task.cancel())
        return future

    async def _run_request(self, parsed: ParsedRequest, options: _CallOptions) -> dict[str, Any]:
        async with self.pipeline.queue.acquire_slot(wait=options.wait_for_slot):
            return await self.pipeline.decide(
                parsed.request,
                parsed.build_response,
                debias=options.debias,
                margin=options.margin,
                debug=options.debug,
                readout=options.readout,
            )


def _build_body(method_name: str, state: object, questions: object, media: dict[str, Any]) -> dict[str, Any]:
    if unknown_keys := media.keys() - {"images", "files", "videos", "media", "assets", "cache_salt"}:
        raise TypeError(f"{method_name}() got an unexpected keyword argument {min(unknown_keys)!r}")
    return {"state": state, "questions": questions, **media}


def _parse_body(body: object) -> ParsedRequest:
    return systemone.parse_request(convert_body(body))


def _parse_complete_body(item: object) -> ParsedRequest:
    body = convert_body(item)
    if not isinstance(body, dict) or "questions" not in body:
        raise RequestError('has no "questions"; pass them to decide_many, or make each item a complete request body')
    request, build_response = systemone.parse_request(body)
    return ParsedRequest(copy_request_images(request), build_response)
