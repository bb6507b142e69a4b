"""Data parallelism: the only module that calls `jax.pmap`."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcovid.runtime import threads
from jaxcovid.runtime.target import Target

AXIS = "devices"
HOST_DATA_BYTES = 1 << 30
# What clusters commonly grant for each core.
CORE_BYTES = 2 << 30


def replicate(tree: Any) -> Any:
    """A copy on each of this host's devices, with no device axis."""
    return jax.device_put(tree, NamedSharding(_local_mesh(), PartitionSpec()))


def shard(tree: Any) -> Any:
    """Row i of each array on this host's device i."""
    return jax.device_put(tree, NamedSharding(_local_mesh(), PartitionSpec(AXIS)))


def room_for_data() -> int:
    """Bytes of training data that may stay on one device."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return memory.get("bytes_limit", 0) // 3 or HOST_DATA_BYTES // jax.local_device_count()


def room_for_training() -> int:
    """Bytes that the fits which share a device may take together."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return memory.get("bytes_limit", 0) // 3 or CORE_BYTES * Target.local().streams


def map_training(steps: Callable[..., Any], target: Target) -> Callable[..., Any]:
    """`steps(state, count, shards)` on every device of every host. The state is donated."""
    mapped = jax.pmap(steps, AXIS, in_axes=(None, None, 0), out_axes=None, donate_argnums=0)
    return target.tune(mapped, donate_argnums=0)


def map_lanes(
    function: Callable[..., Any], target: Target, *, donate: bool = False
) -> Callable[..., Any]:
    """`function(state, own, shared)`, with the first two as `[device, lane]`.

    Each lane is a whole job to itself: within it, `AXIS` has a single place.
    """

    def lane(state: Any, own: Any, shared: Any) -> Any:
        alone = jax.vmap(lambda: function(state, own, shared), axis_name=AXIS, axis_size=1)
        return jax.tree.map(lambda x: x[0], alone())

    axes, donated = (0, 0, None), (0,) if donate else ()
    mapped = jax.pmap(jax.vmap(lane, axes), in_axes=axes, donate_argnums=donated)
    return target.tune(mapped, donate_argnums=donated)


def meet() -> None:
    """Wait for every device of every host."""
    jax.pmap(lambda x: jax.lax.psum(x, AXIS), AXIS)(
        np.ones(jax.local_device_count())
    ).block_until_ready()


class Inference:
    """`function(variables, inputs)` over any number of rows, on this host's devices.

    Args:
        few: It will meet too few rows to repay optimising it.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        target: Target,
        rows_per_call: int | None = None,
        *,
        few: bool = False,
    ) -> None:
        self.rows_per_call, self.streams = rows_per_call or target.images_per_call, target.streams
        # One packed argument: given two, pmap confuses them when they hold two arrays between them.
        mapped = jax.pmap(
            lambda pair: function(*pair), AXIS, in_axes=((None, 0),), devices=jax.local_devices()
        )
        compiled = target.hasty(mapped) if few and jax.process_count() == 1 else target.tune(mapped)
        self._calls: dict[Any, Callable[..., Any]] = collections.defaultdict(
            lambda: threads.first_call_alone(compiled)
        )

    def batches(
        self, variables: Any, take: Callable[[np.ndarray], Any], rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield each batch of rows with its outputs, in order. `take(rows)` gives the inputs."""
        devices = jax.local_device_count()
        # Powers of two, so that small inputs of any length share a few compiled programs.
        size = devices * min(self.rows_per_call, 1 << (-(-len(rows) // devices) - 1).bit_length())
        variables = replicate(variables)

        def spread(x: np.ndarray) -> np.ndarray:
            padded = x if len(x) == size else np.resize(x, (size, *x.shape[1:]))
            return padded.reshape(devices, -1, *x.shape[1:])

        def run(start: int) -> tuple[np.ndarray, Any]:
            real = rows[start : start + size]
            split = jax.tree.map(spread, take(real))
            outputs = jax.device_get(
                self._calls[size, jax.tree.structure(split)]((variables, split))
            )
            return real, jax.tree.map(lambda y: y.reshape(size, *y.shape[2:])[: len(real)], outputs)

        # A second thread feeds an accelerator while the first waits for it.
        return threads.map_ahead(run, range(0, len(rows), size), max(self.streams, 2))

    def __call__(self, variables: Any, take: Callable[[np.ndarray], Any], rows: np.ndarray) -> Any:
        outputs = [output for _, output in self.batches(variables, take, rows)]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)


def _local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (AXIS,))
