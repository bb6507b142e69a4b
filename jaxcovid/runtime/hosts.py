"""Several hosts as one job: joining them, sharing out rows, and collecting results."""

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

HEARTBEAT_SECONDS = 30


def join(
    coordinator: str | None = None, processes: int | None = None, process: int | None = None
) -> None:
    """Join a job, before any other use of JAX. With no arguments, JAX detects the cluster.

    A coordinator on a loopback address listens there only.
    """
    local = coordinator is not None and coordinator.startswith(("localhost:", "127.", "[::1]:"))
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            coordinator_bind_address=coordinator if local else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Could not join the other hosts: {error} Outside SLURM, Open MPI, Kubernetes or a TPU "
            "pod, give --coordinator HOST:PORT, --processes N and --process I."
        ) from error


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
        devices.meet()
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


def _gather_bytes(content: bytes) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    lengths = process_allgather(np.int32(len(content)))
    # A power of two, so that few programs are compiled.
    padded = content.ljust(1 << max(int(lengths.max()), 64).bit_length(), b"\0")
    parts = process_allgather(np.frombuffer(padded, np.uint8))
    return [part[:length].tobytes() for part, length in zip(parts, lengths, strict=True)]
