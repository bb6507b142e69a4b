"""A JAX trace of training, once it has compiled."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxcovid.runtime import threads
from jaxcovid.runtime.progress import log

# A trace of a whole job would take gigabytes.
SECONDS = 5
# Among the logs, where no member's name starts with an underscore.
FOLDER = "_profile"

_warm = threading.Event()


def note_first_call() -> None:
    """A training loop has sent its first steps, so its program is compiled."""
    _warm.set()


@contextlib.contextmanager
def tracing(folder: Path | None) -> Iterator[None]:
    """If there is a folder, write into it a trace of the block's first seconds of training."""
    if folder is None:
        yield
        return

    def trace(ended: threading.Event) -> None:
        while not _warm.wait(0.01):
            if ended.is_set():
                log.warning("Nothing was left to train, so there is no trace.")
                return
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            ended.wait(SECONDS)
        log.info("The trace is in %s.", folder)

    _warm.clear()
    with threads.in_background(trace) as traced:
        yield
    traced.result()
