"""Line-by-line reading of text files, with encoding detection."""

import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from jev_gguf.common.encoding import detect_encoding
from jev_gguf.errors import JevError

log = logging.getLogger(__name__)

_BINARY_FORMAT_ERRORS = {
    b"\x1f\x8b": "compressed with gzip; decompress it",
    b"PAR1\x15": "Parquet; export it as CSV or JSONL",
}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class TextFile:
    """A text file with any line ending. If `encoding` is specified, undecodable bytes are replaced with U+FFFD.

    Unless `keep_code_fence` is set, the ``` lines of a Markdown code block that encloses the file are read as blank.
    """

    def __init__(
        self,
        path: Path,
        encoding: str | None = None,
        *,
        keep_code_fence: bool = False,
        warn: Callable[..., None] = log.warning,
    ) -> None:
        if not path.is_file():
            reason = "is not a regular file; save the data to a regular file" if path.exists() else "does not exist"
            raise JevError(f"{path} {reason}")
        with path.open("rb") as file:
            for magic, reason in _BINARY_FORMAT_ERRORS.items():
                if file.peek(len(magic)).startswith(magic):
                    raise JevError(f"{path} is {reason}")
            resolved_encoding = encoding or detect_encoding(file)
        self.path, self._encoding = path, resolved_encoding
        if not encoding and not resolved_encoding.startswith("utf"):
            warn("%s is not UTF-8; reading it as %s (override with --encoding)", path, resolved_encoding)
        if invalid_line := self._find_undecodable_line():
            if not encoding:
                raise JevError(
                    f"{path}, line {invalid_line} is not {resolved_encoding} text; correct it, or specify --encoding"
                )
            warn(
                "%s, line %d is not %s text; undecodable bytes are replaced with U+FFFD",
                path,
                invalid_line,
                resolved_encoding,
            )
        self._fence_line_numbers = () if keep_code_fence else self._find_code_fence()

    def iter_lines(self) -> Iterator[str]:
        for line_number, line in self._iter_numbered_lines("replace"):
            # Concatenated files contain embedded byte order marks, and DOS files end with Ctrl-Z.
            text = line.lstrip("\ufeff").removesuffix("\x1a")
            if line_number in self._fence_line_numbers:
                yield "\n"
            elif text:
                yield text

    def _iter_numbered_lines(self, errors: str) -> Iterator[tuple[int, str]]:
        with self.path.open(encoding=self._encoding, errors=errors) as file:
            yield from enumerate(file, 1)

    def _find_undecodable_line(self) -> int | None:
        line_number = 0
        try:
            for line_number, line in self._iter_numbered_lines("surrogateescape"):
                if _UNDECODED_BYTE.search(line):
                    return line_number
        except UnicodeError:  # truncated UTF-16
            return line_number + 1
        return None

    def _find_code_fence(self) -> tuple[int, ...]:
        """Return the line numbers of a Markdown code fence that encloses the file, as in text copied from a chat."""
        fence_flags = (
            (line_number, line.lstrip().startswith("```"))
            for line_number, line in self._iter_numbered_lines("replace")
            if line.strip()
        )
        first_line, has_opening_fence = next(fence_flags, (0, False))
        if not has_opening_fence:
            return ()
        last_line, has_closing_fence = max(fence_flags, default=(0, False))
        return (first_line, last_line) if has_closing_fence else (first_line,)
