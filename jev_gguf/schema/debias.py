"""Parses and validates the position debiasing options, `debias` and `debias_margin`, for HTTP, the CLI and Python."""

from jev_gguf.errors import RequestError
from jev_gguf.settings import Debias

_DEBIAS_ERROR = "must be an integer of at least 1, or 'full'"
_MARGIN_ERROR = "must be a number above 0 and at most 1"


def validate_debias(debias: object, margin: float | None = None) -> None:
    """Raise RequestError unless `debias` is a positive integer or "full", and `margin` is None or in (0, 1]."""
    if debias != "full" and (type(debias) is not int or debias < 1):
        raise RequestError(_DEBIAS_ERROR, param="debias")
    if margin is not None and not 0 < margin <= 1:
        raise RequestError(_MARGIN_ERROR, param="debias_margin")


def parse_debias(text: str | int) -> Debias:
    """Parse and validate `debias` from a query parameter or a CLI flag. Raises RequestError."""
    if text == "full":
        return "full"
    try:
        rotation_count = int(text)
    except ValueError:
        raise RequestError(_DEBIAS_ERROR, param="debias") from None
    validate_debias(rotation_count)
    return rotation_count


def parse_debias_margin(text: str) -> float:
    """Parse and validate `debias_margin` from a query parameter. Raises RequestError."""
    try:
        margin = float(text)
    except ValueError:
        raise RequestError(_MARGIN_ERROR, param="debias_margin") from None
    validate_debias("full", margin)
    return margin
