"""Plain-text tables. Lines never wrap, so that a name or a path can be copied intact."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], *, numeric: bool = False) -> str:
    """Pad `rows` into aligned columns. If `numeric` is true, right-align every column except the first."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = str.rjust if numeric else str.ljust
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(pad, row[1:], widths[1:], strict=False)]).rstrip() for row in rows
    )
