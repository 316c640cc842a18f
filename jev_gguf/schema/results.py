"""Static types of a /v1/systemone response, for editors and type checkers. At run time these are plain dicts."""

from typing import Any, Literal, NotRequired, TypedDict


class AnswerDict(TypedDict):
    """One question's answer, which has only the keys of its `type`. A union of classes would need narrowing."""

    type: Literal["noul", "choice", "score"]
    noul: float
    """The probability of yes, for a noul (yes/no) question."""
    choice: str
    """A choice's most probable option."""
    score: float
    """A score's expected level, counted from 0."""
    legend: dict[str, Any]
    """A score's levels from the request, by index."""
    probabilities: dict[str, float]
    """A choice's probabilities by option name, or a score's by level index."""
    confidence: float
    """A choice's or a score's confidence: 0 when all answers are equally likely, and 1 when one is certain."""


class UsageDict(TypedDict):
    input_tokens: int
    output_tokens: int


class ResultDict(TypedDict):
    """The result of one `Decider` request."""

    model: str
    answers: dict[str, AnswerDict]
    """The answers, by question id."""
    usage: UsageDict
    x_learned: NotRequired[list[str]]
    """The ids of the questions that a linear probe from `jev-gguf learn` answered."""
    x_media: NotRequired[list[dict[str, Any]]]
    """The pages or timestamps that were read from each multi-page or video file."""
    x_warnings: NotRequired[list[str]]
    x_jev: NotRequired[dict[str, Any]]
    """With `debug`: prompts, logits, token counts and timings."""
