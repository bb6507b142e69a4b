"""SIGTERM, which schedulers send before they kill a job: training saves its state, and ends."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

STATUS = 128 + signal.SIGTERM
MESSAGE = "Terminated. The same command resumes the run."

requested = threading.Event()
_deferring = threading.local()


class Terminated(BaseException):
    """Like `KeyboardInterrupt`, it passes through `except Exception`."""


@contextlib.contextmanager
def heeding() -> Iterator[None]:
    """For a command's main thread. The library leaves a program's signals alone."""

    def handle(*_: Any) -> None:
        again = requested.is_set()  # a launcher and a scheduler may each send one
        requested.set()
        if not again and not getattr(_deferring, "is_on", False):
            _end_alone()

    before = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        requested.clear()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within it, this thread watches `requested`, and raises `Terminated` when it is ready."""
    _deferring.is_on = True
    try:
        yield
    finally:
        _deferring.is_on = False
    if requested.is_set():
        _end_alone()


def _end_alone() -> None:
    import jax

    if jax.distributed.is_initialized():  # an orderly exit would wait for the other hosts
        print(MESSAGE, file=sys.stderr, flush=True)
        os._exit(STATUS)
    raise Terminated
