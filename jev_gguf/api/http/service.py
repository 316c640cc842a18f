"""The served model's lifecycle: loading, ready, draining or failed."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jev_gguf.api.http.admission import AdmissionController
from jev_gguf.api.served_questions import ServedQuestions
from jev_gguf.errors import UnavailableError
from jev_gguf.inference.pipeline import Pipeline


class Service:
    """Loads the model in a background thread, so that /health responds during loading."""

    def __init__(self, load_pipeline: Callable[[], Pipeline], questions: Mapping[str, Any] | None = None) -> None:
        """`questions` is the content of the --questions file."""
        self.loaded_pipeline: Pipeline | None = None
        self.questions: ServedQuestions  # assigned before `loaded_pipeline`
        self.draining = False
        # `admission` and `_abortable_tasks` are modified only on the event loop.
        self.admission = AdmissionController()
        self._abortable_tasks: set[asyncio.Task[Any]] = set()
        self._load_error: BaseException | None = None
        threading.Thread(
            target=self._load_model, args=(load_pipeline, questions or {}), name="jev-load", daemon=True
        ).start()

    @property
    def failure(self) -> BaseException | None:
        if self.loaded_pipeline is not None and self.loaded_pipeline.failure_reason:
            return UnavailableError(self.loaded_pipeline.failure_reason)
        return self._load_error

    @property
    def status(self) -> str:
        if self.failure is not None:
            return "failed"
        if self.draining:
            return "draining"
        return "loading" if self.loaded_pipeline is None else "ok"

    def get_pipeline(self) -> Pipeline:
        if self.loaded_pipeline is None or self.status != "ok":
            reasons = {"loading": "the model is loading", "draining": "the server is stopping"}
            raise UnavailableError(f"{reasons.get(self.status, 'the model has failed')}; try again shortly")
        return self.loaded_pipeline

    @contextmanager
    def cancel_on_shutdown(self) -> Iterator[None]:
        """Let `abort_requests` cancel the `with` block, which then raises UnavailableError."""
        task = asyncio.current_task()
        assert task is not None
        self._abortable_tasks.add(task)
        try:
            yield
        except asyncio.CancelledError:
            if task in self._abortable_tasks:
                raise
            task.uncancel()
            raise UnavailableError("the server is stopping; try again shortly") from None
        finally:
            self._abortable_tasks.discard(task)

    def abort_requests(self) -> None:
        while self._abortable_tasks:
            self._abortable_tasks.pop().cancel()

    def _load_model(self, load_pipeline: Callable[[], Pipeline], questions: Mapping[str, Any]) -> None:
        try:
            pipeline = load_pipeline()
            self.questions = ServedQuestions(questions, pipeline.readout_config)
            self.loaded_pipeline = pipeline  # requests are accepted while the warm-up prompt runs
            pipeline.wait_for_warm_up()
        except BaseException as error:
            self._load_error = error
