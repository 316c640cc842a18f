"""Progress reporting: a bar on a terminal, a periodic line in a log, and a fraction in /health."""

import logging
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from datetime import timedelta

log = logging.getLogger(__name__)
_LOG_INTERVAL_S = 10
_running_tasks: dict[object, tuple[str, float]] = {}  # this process's tasks: description and completed fraction


def get_loading_progress() -> dict[str, object]:
    """Return the /health fields of the newest task. The llama-swap proxy waits as long as `progress` keeps changing."""
    description, fraction = [("Loading the model", 0.0), *_running_tasks.copy().values()][-1]
    return {"progress": round(fraction, 6), "message": description}


@contextmanager
def track_task(description: str) -> Iterator[Callable[[float], None]]:
    """Report a task in /health only. Yields a callback that takes the completed fraction."""
    task = object()

    def report_completed(fraction: float) -> None:
        _running_tasks[task] = description, fraction

    report_completed(0.0)
    try:
        yield report_completed
    finally:
        del _running_tasks[task]


@contextmanager
def track_progress(
    description: str, *, row_count: int | None = None, initial: int = 0
) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the completed fraction, or the completed row count if `row_count` is set."""
    from tqdm import tqdm  # type: ignore[import-untyped]  # imported lazily, to keep server startup fast

    total, bar = row_count or 1, None
    if _is_terminal() and log.isEnabledFor(logging.INFO):
        bar = tqdm(
            total=total, initial=initial, desc=description, bar_format="|{bar}| {desc}", miniters=0, dynamic_ncols=True
        )
    else:
        log.info("%s", description)
    start_time = last_log_time = time.monotonic()

    def report_completed(completed: float) -> None:
        nonlocal last_log_time
        current_time, status = time.monotonic(), f"{description}: {completed:.0%}"
        if row_count:
            # Averaged since `start_time`, because results arrive in bursts.
            rate = (completed - initial) / max(current_time - start_time, 1e-3)
            remaining_time = timedelta(seconds=round((row_count - completed) / rate))
            status = f"{completed}/{row_count} rows, {rate:.2f} rows/s, {remaining_time} left"
        report_to_health(completed / total)
        if bar is not None:
            bar.n = completed
            bar.set_description_str(status, refresh=False)
            bar.update(0)  # redraws, at most ten times a second
        elif current_time - last_log_time >= _LOG_INTERVAL_S or completed == row_count:
            last_log_time = current_time
            log.info("%s", status)

    with track_task(description) as report_to_health, nullcontext() if bar is None else bar:
        yield report_completed


def wrap_with_progress_bar[T](items: Generator[T], total: int | None, visible: bool | None) -> Generator[T]:
    """Wrap `items` in a progress bar. If `visible` is None, show it only in a terminal or a notebook.

    On a terminal the bar is cleared while the caller's loop body runs, so that the body can print.
    """
    is_terminal = _is_terminal()
    if visible is None:
        visible = is_terminal or "ipykernel" in sys.modules
    if not visible:
        yield from items
        return
    from tqdm.auto import tqdm  # type: ignore[import-untyped]

    # Results arrive in bursts, so the rate is not smoothed. With `miniters=1`, tqdm's monitor thread never draws.
    with closing(items), tqdm(total=total, desc="Deciding", unit="row", smoothing=0, miniters=1, leave=None) as bar:
        for item in items:
            bar.update()
            if is_terminal:
                bar.clear()
            yield item
            if is_terminal:
                bar.refresh()


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
