"""Text encoding detection."""

from collections.abc import Iterable
from itertools import islice

_SAMPLE_LINES = 50
# Encodings that are still in use. With its full list, chardet misdetects short Western text as a DOS code page.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac-roman", "koi8-r", "cp874"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
# Windows-1252 is by far the most common. On a few Western words, chardet scores other code pages up to 0.02 higher.
_WESTERN_PRIOR = 0.025


def detect_encoding(lines: Iterable[bytes]) -> str:
    """Detect the encoding from the non-ASCII lines only, because ASCII is identical in every code page."""
    import chardet  # imported lazily, to keep server startup fast

    non_ascii_lines = (line for line in lines if not line.isascii() or b"\0" in line)
    sample = b"".join(islice(non_ascii_lines, _SAMPLE_LINES))
    # chardet rules out UTF-8 at the first invalid byte, and a code page would then garble every valid character.
    characters = [character for character in sample.decode(errors="replace") if not character.isascii()]
    if 0 < characters.count("\ufffd") <= len(characters) / 2:
        return "utf-8"
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    best_guess = max(guesses, key=lambda guess: guess["confidence"] + _WESTERN_PRIOR * (guess["encoding"] == "cp1252"))
    return best_guess["encoding"] or "utf-8"  # chardet returns None for text that contains a NUL
