"""Deduplicates warnings that would otherwise be logged for every row, or on every pass over an input."""

import logging


class WarnOnce:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged: set[tuple[str, str]] = set()

    def __call__(self, message: str, *arguments: object, key: str = "") -> None:
        """Log the warning once per `(message, key)`, regardless of `arguments`."""
        if (message, key) not in self._logged:
            self._logged.add((message, key))
            self._log.warning(message, *arguments)
