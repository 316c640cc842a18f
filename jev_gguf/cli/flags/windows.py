"""The flags that split videos and long texts into windows."""

import re
from typing import TYPE_CHECKING, Any

import click

from jev_gguf.cli.flags.model import combine_options
from jev_gguf.schema import limits

if TYPE_CHECKING:
    from jev_gguf.offline.inputs.rows import Windowing

_SECONDS_PER_UNIT = {
    "ms": 0.001,
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
}
_MIN_WINDOW_LENGTH = {"seconds": 0.01, "tokens": 16}

window_options = combine_options(
    click.option(
        "--every",
        multiple=True,
        metavar="LENGTH",
        help="Window length: 5s or 2m for a video, or 2000tokens for a text. Pass it twice for both.",
    ),
    click.option("--overlap", multiple=True, metavar="LENGTH", help="The overlap between consecutive windows."),
    click.option(
        "--frames",
        type=click.IntRange(2, limits.MAX_FRAMES),
        help="Frames to sample.  [default: 2 per window, or 8 per video without --every]",
    ),
)


def parse_windowing(flags: dict[str, Any]) -> Windowing:
    """Pop the values of `window_options` from `flags`, and return them as a validated `Windowing`."""
    from jev_gguf.offline.inputs.rows import Windowing

    every, overlap = (_parse_lengths(f"--{name}", flags.pop(name, ())) for name in ("every", "overlap"))
    for unit, length in every.items():
        if length < _MIN_WINDOW_LENGTH[unit]:
            raise click.UsageError(f"--every must be {_MIN_WINDOW_LENGTH[unit]} {unit} or more")
    for unit, length in overlap.items():
        if unit not in every:
            raise click.UsageError(f"--overlap in {unit} needs --every in {unit}")
        if length > 0.9 * every[unit]:
            raise click.UsageError("--overlap must be shorter than --every: at most 90% of it")
    windows = Windowing(
        seconds=every.get("seconds"),
        overlap_seconds=overlap.get("seconds", 0),
        frames=flags.pop("frames", None),
        tokens=int(every["tokens"]) if "tokens" in every else None,
        overlap_tokens=int(overlap.get("tokens", 0)),
    )
    if windows.frames_per_window < windows.min_frames:
        raise click.UsageError("with this --overlap, consecutive windows would be identical; use more --frames")
    return windows


def _parse_lengths(flag: str, texts: tuple[str, ...]) -> dict[str, float]:
    """Parse values such as `5s` or `2000tokens` into lengths by unit: "seconds" or "tokens"."""
    lengths: dict[str, float] = {}
    for text in texts:
        if match := re.fullmatch(r"(\d{1,9}) ?tokens?", text.lower()):
            unit, length = "tokens", float(match[1])
        elif match := re.fullmatch(rf"(\d{{1,9}}|\d{{0,9}}\.\d+) ?({'|'.join(_SECONDS_PER_UNIT)})s?", text.lower()):
            unit, length = "seconds", round(float(match[1]) * _SECONDS_PER_UNIT[match[2]], 3)
        else:
            raise click.UsageError(f"{flag} {text} is not a length; write it with a unit, like 5s, 2m or 2000tokens")
        if unit in lengths:
            raise click.UsageError(f"{flag} is specified twice in {unit}")
        lengths[unit] = length
    return lengths
