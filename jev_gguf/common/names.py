"""Normalize user-written names of columns, fields, sheets and labels for comparison."""

import re
import unicodedata


def normalize_name(name: str) -> str:
    """Case-fold `name`, apply Unicode NFC, and replace each run of whitespace, `_` and `-` with one `_`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name.strip().casefold()))
