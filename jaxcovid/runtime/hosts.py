"""Several hosts as one job: sharing out rows, and collecting results."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcovid.errors import InputError
from jaxcovid.runtime import devices
from jaxcovid.runtime.progress import log


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """End the process with a plain message when an exchange with the other hosts fails."""
    if jax.process_count() == 1:
        yield
        return
    # Gloo reports its connections on standard output, which is for results.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        # Gloo gives hosts half a minute to connect, so do it while they are still in step.
        devices.on_any_host([True]).block_until_ready()
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("gloo|nccl|coordination", str(error), re.I):
            raise
        log.error(
            "Lost contact with another host, so the job stops. Start the same command on all hosts "
            "to resume. (%s)",
            str(error).splitlines()[0][:200],
        )
        # An orderly exit would wait for the lost host.
        os._exit(2)
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def is_leader() -> bool:
    """Whether this host writes the results."""
    return jax.process_index() == 0


def share(rows: np.ndarray) -> np.ndarray:
    """This host's consecutive part of some rows."""
    return np.array_split(rows, jax.process_count())[jax.process_index()]


def gather(part: np.ndarray) -> np.ndarray:
    """Every host's array, joined along the first axis in the order of `share`."""
    if jax.process_count() == 1:
        return part
    parts = _gather_bytes(np.ascontiguousarray(part).tobytes())
    return np.frombuffer(b"".join(parts), part.dtype).reshape(-1, *part.shape[1:]).copy()


def gather_json(value: Any) -> list[Any]:
    """Every host's value, in the hosts' order. Waits for them all."""
    if jax.process_count() == 1:
        return [value]
    return [json.loads(part) for part in _gather_bytes(json.dumps(value).encode())]


def on_leader(action: Callable[[], Any]) -> Any:
    """Run on the leader alone, and give every host its JSON result, or its `InputError`."""
    if jax.process_count() == 1:
        return action()
    result, failure = None, None
    if is_leader():
        try:
            result = action()
        except (InputError, OSError) as error:
            failure = str(error)
    result, failure = gather_json([result, failure])[0]
    if failure:
        raise InputError(failure)
    return result


class Poll:
    """Whether any host has raised each of some flags, asked without holding the devices up.

    Several hosts all get the same answer, which is to the question before.
    """

    def __init__(self) -> None:
        self._asked: jax.Array | None = None

    def __call__(self, *flags: bool) -> list[bool]:
        if jax.process_count() == 1:
            return list(flags)
        answer = np.zeros(len(flags)) if self._asked is None else jax.device_get(self._asked)
        # A flag that is answered now has yet to be lowered.
        self._asked = devices.on_any_host((np.array(flags) > answer).tolist())
        return list(map(bool, answer))


def _gather_bytes(content: bytes) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    lengths = process_allgather(np.int32(len(content)))
    # A power of two, so that few programs are compiled.
    padded = content.ljust(1 << max(int(lengths.max()), 64).bit_length(), b"\0")
    parts = process_allgather(np.frombuffer(padded, np.uint8))
    return [part[:length].tobytes() for part, length in zip(parts, lengths, strict=True)]
