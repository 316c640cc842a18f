"""The in-process backend."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from jev_gguf.common.futures import BackgroundLoop
from jev_gguf.inference.pipeline import Pipeline
from jev_gguf.offline.backends.base import MAX_COUNTED_TOKENS, RowAnswer, RowAnswers
from jev_gguf.offline.inputs.rows import Body
from jev_gguf.schema import systemone
from jev_gguf.schema.answers import Decision
from jev_gguf.settings import Debias, Settings


class LocalBackend:
    """Backend for a loaded `Pipeline`, which it does not own: close this backend first, then the pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._loop = BackgroundLoop("jev-rows")
        self.identity = pipeline.identity
        # If --readout or --calibration is set, offer no alternative readouts, so that `batch` cannot switch to the
        # one that an existing output or a thresholds file was produced with.
        if pipeline.settings.readout or pipeline.settings.calibration:
            self.identity = replace(self.identity, readout_fingerprints={})

    def close(self) -> None:
        self._loop.close()

    def count_tokens(self, text: str) -> int:
        return min(len(self._pipeline.tokenize(text)), MAX_COUNTED_TOKENS)

    def submit(
        self, body: Body, *, debias: Debias | None = None, readout: str | None = None, logits: bool = False
    ) -> Future[RowAnswers]:
        request, build_response = systemone.parse_request(body)

        def build_row_answers(decision: Decision) -> RowAnswers:
            api_answers = build_response(decision)["answers"]
            by_id = {}
            for answer in decision.answers:
                question_id = answer.question.id
                by_id[question_id] = RowAnswer(
                    answer.question,
                    api_answers[question_id],
                    answer.logits,
                    answer.hidden_state,
                    question_id in decision.learned_ids,
                )
            return RowAnswers(by_id, decision.warnings, decision.media_details)

        coroutine = self._pipeline.decide(
            request, build_row_answers, debias=debias, margin=None, debug=False, readout=readout
        )
        return self._loop.submit(coroutine)


@contextmanager
def open_local_backend(model: str | Path | None, **settings: Any) -> Iterator[LocalBackend]:
    with closing(Pipeline(model, Settings(**settings))) as pipeline, closing(LocalBackend(pipeline)) as backend:
        pipeline.wait_for_warm_up()
        yield backend
