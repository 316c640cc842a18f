"""--combine: merges the answers for a file's windows (segments of a video or text) or pages into one per question."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from jev_gguf.errors import RequestError
from jev_gguf.offline.backends.base import RowAnswer, RowAnswers, RowResult
from jev_gguf.offline.batch.output.columns import TEXT_COLUMN
from jev_gguf.offline.inputs.rows import Body, Row
from jev_gguf.schema.answers import Answer
from jev_gguf.schema.systemone import build_answer_body

CombineRule = Literal["any", "mean"]
type _WindowAnswers = list[tuple[Body, RowAnswer]]  # (fields that identify the window, answer) for one question


def combine_results(rule: CombineRule, parts: Iterable[tuple[Row, RowResult]], *, with_text: bool = False) -> RowResult:
    """Combine the results of a row's windows or pages. Each answer's `window` field is the id of the selected part.

    If any part fails, the row fails, because the failed part could have determined the answer.
    """
    windows_by_question: dict[str, _WindowAnswers] = {}
    for part, result in parts:
        if isinstance(result, RequestError):
            return RequestError(f"{part.id}: {result}", code=result.code) if part.parent_row else result
        window = {"window": str(part.id)} | ({TEXT_COLUMN: part.load_state_text()} if with_text else {})
        for question_id, answer in result.by_id.items():
            windows_by_question.setdefault(question_id, []).append((window, answer))
    combine_windows = _combine_any if rule == "any" else _combine_mean
    return RowAnswers({question_id: combine_windows(windows) for question_id, windows in windows_by_question.items()})


def _combine_any(windows: _WindowAnswers) -> RowAnswer:
    """Select the window with the highest `noul` (P(yes)), `score` or, for a choice, `confidence`."""
    question = windows[0][1].question
    sort_key = "confidence" if question.type == "choice" else question.type
    window, answer = max(windows, key=lambda item: item[1].api_answer[sort_key])
    return RowAnswer(question, answer.api_answer | window)


def _combine_mean(windows: _WindowAnswers) -> RowAnswer:
    """Average the probabilities. `window` is the window that gives the resulting top option the highest probability."""
    question = windows[0][1].question
    total = np.sum([answer.probabilities for _, answer in windows], axis=0)
    mean = Answer(question, total / total.sum())
    window, _ = max(windows, key=lambda item: item[1].probabilities[mean.best_index])
    return RowAnswer(question, build_answer_body(question, mean) | window)
