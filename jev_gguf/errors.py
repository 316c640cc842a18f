"""The exception hierarchy. A message is one line that states the cause and, if there is one, the fix."""


class JevError(Exception):
    """Base class of all errors that this package raises deliberately."""


class ModelError(JevError):
    """A model, projector, prompt format or calibration file cannot be found, fetched, converted or loaded."""


class RequestError(JevError):
    """A request is invalid.

    `param` is the dotted path of the invalid field, and `code` is a stable identifier of the error type.
    """

    def __init__(self, message: str, *, param: str | None = None, code: str = "invalid_request") -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.reason = message
        self.param = param
        self.code = code


class MediaError(RequestError):
    """An image or a video in a request cannot be read."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_media") -> None:
        super().__init__(message, param=param, code=code)


class OverloadedError(JevError):
    """The request queue is full or memory is exhausted; the request can be retried later."""


class UnavailableError(JevError):
    """The engine is loading, has been closed or has failed."""
