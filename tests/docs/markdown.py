"""Helpers that read the documentation and its code examples."""

import re

from tests.helpers import REPOSITORY_ROOT


def read_text(path):
    """Read `path`, which is absolute or relative to the repository root."""
    return (REPOSITORY_ROOT / path).read_text(encoding="utf-8")


def extract_code_blocks(path, language):
    code_blocks = re.findall(rf"^```{language}\n(.*?)^```", read_text(path), re.DOTALL | re.MULTILINE)
    assert code_blocks
    return code_blocks
