"""Messages and progress bars, on stderr."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

log = logging.getLogger("jaxcovid")

# A log file gets a line this often, where a terminal gets a bar.
SECONDS_PER_LINE = 15
_SHOWING = threading.Lock()


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        _console().print(printable(prefix + record.getMessage()), soft_wrap=True)


log.addHandler(_Stderr())
log.setLevel(logging.INFO)
log.propagate = False


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a file name cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


@contextlib.contextmanager
def bar(title: str, total: int, unit: str = "images") -> Iterator[Callable[..., None]]:
    """Yields `advance(count, note="")`, and shows the rate and the time left."""
    console, live, start = _console(), _bars(), time.monotonic()
    with _SHOWING:
        task = live.add_task(printable(title), total=total, status="starting")
        if log.isEnabledFor(logging.INFO) and console.is_terminal:
            live.start()
    done, last_line, last_note = 0, start, ""

    def advance(count: int, note: str = "") -> None:
        nonlocal done, last_line, last_note
        now, done, last_note = time.monotonic(), done + count, note or last_note
        rate = done / max(now - start, 1e-9)
        minutes, seconds = divmod(round((total - done) / max(rate, 1e-9)), 60)
        status = f"{_per_second(rate, unit)}, {minutes}:{seconds:02} left  {last_note}".strip()
        live.update(task, completed=done, status=status)
        if not console.is_terminal and now - last_line > SECONDS_PER_LINE:
            last_line = now
            log.info("%s: %.0f%%, %s", title, 100 * done / total, status)

    try:
        yield advance
    finally:
        with _SHOWING:
            live.remove_task(task)
            if not live.tasks:
                live.live.stop()
    elapsed = time.monotonic() - start
    if done > 1:
        summary = (
            f"{done:,} {unit} in {elapsed:.1f} s, {_per_second(done / elapsed, unit)}  {last_note}"
        )
        log.info("%s: %s", title, summary.strip())


def _per_second(rate: float, unit: str) -> str:
    return f"{rate:,.{0 if rate >= 10 else 2}f} {unit}/s"


@functools.cache
def _bars() -> "Progress":
    """One display for the bars of all threads."""
    from rich import progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=_console(),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )


@functools.cache
def _console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False)
