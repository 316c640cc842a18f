"""The backend protocol for batches and evaluations, and ordered iteration over concurrent requests."""

import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jev_gguf.common.ordered_futures import iter_completed_in_order
from jev_gguf.common.warn_once import WarnOnce
from jev_gguf.errors import JevError, ModelError, RequestError
from jev_gguf.offline.inputs.rows import Body
from jev_gguf.schema import limits
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.identity import ModelIdentity
from jev_gguf.schema.request import Question
from jev_gguf.settings import Debias

log = logging.getLogger(__name__)
# A server's /tokenize rejects longer texts. Both backends cap their counts here, so they split a text identically.
MAX_COUNTED_TOKENS = limits.MAX_TOTAL_TOKENS + 1
# A health check. If a row fails but this request succeeds, the error is attributed to the row and not to the model.
PROBE_REQUEST: Body = {
    "state": "Snow is white.",
    "questions": {"probe": {"type": "noul", "instructions": "Is it true?"}},
}


@dataclass(frozen=True)
class RowAnswer:
    question: Question
    api_answer: Body  # as in a /v1/systemone response; outputs store these rounded values, identical on every backend
    logits: Floats | None = None  # one per option, before calibration
    hidden_state: Floats | None = None  # the input of the model's last layer
    is_learned: bool = False  # whether a linear probe from `jev-gguf learn` produced the answer

    @property
    def probabilities(self) -> Floats:
        """The probabilities in the order of the question's options."""
        if self.question.type == "noul":  # yes/no; the value is P(yes)
            return np.array([self.api_answer["noul"], 1 - self.api_answer["noul"]])
        return np.array([self.api_answer["probabilities"][name] for name in self.question.names])


@dataclass(frozen=True)
class RowAnswers:
    by_id: dict[str, RowAnswer]  # by question id
    warnings: Sequence[str] = ()
    media_details: Sequence[dict[str, Any]] = ()


type RowResult = RowAnswers | RequestError


class Backend(Protocol):
    @property
    def identity(self) -> ModelIdentity: ...

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens in `text`, capped at MAX_COUNTED_TOKENS."""

    def submit(
        self, body: Body, *, debias: Debias | None = None, readout: str | None = None, logits: bool = False
    ) -> Future[RowAnswers]:
        """Submit one request. The answers are guaranteed to include logits only if `logits` is true."""


@dataclass(frozen=True)
class BackendConfig:
    """Backend factory and request options. Model loading is slow, so call `open` after validating input and output."""

    open: Callable[[], AbstractContextManager[Backend]]
    max_in_flight: int
    debias: Debias | None = None  # None selects the backend's default


def iter_ordered_results[T](
    backend: Backend, items: Iterable[T], submit_item: Callable[[T], Future[RowAnswers]], max_in_flight: int
) -> Generator[tuple[T, RowResult]]:
    """Yield (item, result) in input order, with at most `max_in_flight` pending. `submit_item` submits to `backend`.

    An error specific to one item is yielded as its RequestError. Any other error, such as an outage, is raised.
    """
    warn_once = WarnOnce(log)

    def resolve_result(future: Future[RowAnswers]) -> RowResult:
        try:
            answers = future.result()
        except RequestError as error:
            return error
        except Exception as error:
            is_outage = isinstance(error, JevError) and not isinstance(error, ModelError)
            if is_outage or backend.submit(PROBE_REQUEST, debias=1).exception():
                raise
            return RequestError(f"the model fails only on this row: {error}", code="model_error")
        for warning in answers.warnings:
            warn_once("%s", warning, key=warning)
        return answers

    with closing(iter_completed_in_order(items, submit_item, max_in_flight)) as completed:
        for item, future in completed:
            yield item, resolve_result(future)
