"""Data parallelism: the only module that calls `jax.pmap`."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcovid.runtime import memory, threads
from jaxcovid.runtime.target import Target

AXIS = "devices"
# Larger images come fewer at a time.
PIXELS_PER_CALL = 128 * 256 * 256
PIECE_BYTES = 64 << 20

Program = Callable[..., Any]


def replicate(tree: Any) -> Any:
    """A copy on each of this host's devices, with no device axis."""
    return jax.device_put(tree, NamedSharding(_local_mesh(), PartitionSpec()))


def shard(tree: Any) -> Any:
    """Row i of each array on this host's device i."""
    return jax.device_put(tree, NamedSharding(_local_mesh(), PartitionSpec(AXIS)))


def in_pieces(piece: Callable[[slice], Any], length: int, row_bytes: int) -> Any:
    """Arrays `[device, length, ...]` on the devices. The host never holds more than two pieces.

    Args:
        piece: Puts a stretch of the second axis on the devices.
        row_bytes: Of one place along that axis, on all devices together.
    """
    size = max(PIECE_BYTES // row_bytes, 1)
    if length <= size:
        return piece(slice(0, length))
    whole = None
    # The last piece overlaps the one before, so that all have one shape.
    for start in (*range(0, length - size, size), length - size):
        part = piece(slice(start, start + size))
        if whole is None:
            shardings = jax.tree.map(lambda x: x.sharding, part)
            whole = jax.jit(_lengthened, static_argnums=1, out_shardings=shardings)(part, length)
        else:
            whole = _written(jax.block_until_ready(whole), part, replicate(np.int32(start)))
    return whole


def mapped(
    function: Program,
    target: Target,
    in_axes: tuple[Any, ...],
    out_axes: Any = 0,
    *,
    donate: tuple[int, ...] = (),
    local: bool = False,
    few: bool = False,
) -> Program:
    """A program for every device of every host, or of this one if `local`.

    Args:
        few: It does too little to repay optimising it.
    """
    among = jax.local_devices() if local else None
    program = jax.pmap(
        function, AXIS, in_axes=in_axes, out_axes=out_axes, devices=among, donate_argnums=donate
    )
    compiled = target.hasty if few and jax.process_count() == 1 else target.tune
    return compiled(program, donate_argnums=donate)


def map_lanes(function: Program, target: Target, *, donate: bool = False) -> Program:
    """`function(state, own, shared)`, with the first two as `[device, lane]`.

    Each lane is a whole job to itself: within it, `AXIS` has a single place.
    """

    @functools.wraps(function)
    def lane(state: Any, own: Any, shared: Any) -> Any:
        alone = jax.vmap(lambda: function(state, own, shared), axis_name=AXIS, axis_size=1)
        return jax.tree.map(lambda x: x[0], alone())

    axes = (0, 0, None)
    return mapped(jax.vmap(lane, axes), target, axes, donate=(0,) if donate else ())


def on_any_host(flags: list[bool]) -> jax.Array:
    """For each flag, whether any host has raised it. Reading the result waits for them all."""
    return _highest()(shard(np.tile(np.array(flags, np.int32), (jax.local_device_count(), 1))))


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
        self.rows_per_call, self.target = rows_per_call or target.images_per_call, target

        # One packed argument: given two, pmap confuses them when they hold two arrays between them.
        def packed(pair: tuple[Any, Any]) -> Any:
            return function(*pair)

        packed.__name__ = function.__name__
        self._program = mapped(packed, target, ((None, 0),), local=True, few=few)
        self._calls: dict[Any, Program] = collections.defaultdict(
            lambda: threads.first_call_alone(self._program)
        )
        self._fitting: dict[Any, int] = {}

    def batch_size(self, variables: Any, sample: Callable[[], Any], count: int | None) -> int:
        """For all devices together, on `count` rows or on many. `sample()` gives a row's inputs."""
        devices, rows = jax.local_device_count(), self.rows_per_call
        if count:  # a power of two, so that small inputs of any length share a few programs
            rows = min(rows, 1 << (-(-count // devices) - 1).bit_length())
        if not self.target.memory or rows == 1:
            return devices * rows
        inputs = sample()
        key = rows, jax.tree.structure(inputs), jax.tree.structure(variables)
        if key not in self._fitting:

            def bytes_for(rows: int) -> int:
                batch = self.spread(inputs, devices * rows)
                return memory.bytes_to_run(self._program, (variables, batch)) - weights

            weights = memory.bytes_of(variables)
            pixels = max(int(np.prod(x.shape[1:3])) for x in jax.tree.leaves(inputs))
            most = min(rows, memory.power_of_two_below(PIXELS_PER_CALL / pixels))
            self._fitting[key] = memory.most_that_fit(bytes_for, most, memory.room_for_work())
        return devices * self._fitting[key]

    def spread(self, inputs: Any, size: int) -> Any:
        """Rows on the devices, repeated to fill a batch."""

        def by_device(x: np.ndarray) -> np.ndarray:
            padded = x if len(x) == size else np.resize(x, (size, *x.shape[1:]))
            return padded.reshape(jax.local_device_count(), -1, *x.shape[1:])

        return shard(jax.tree.map(by_device, inputs))

    def send(self, variables: Any, batch: Any) -> Any:
        """The outputs `[device, row]` of what `spread` gave. They stay on the devices."""
        leaves, structure = jax.tree.flatten(batch)
        return self._calls[leaves[0].shape, structure]((variables, batch))

    def batches(
        self,
        variables: Any,
        take: Callable[[np.ndarray], Any],
        rows: np.ndarray,
        *,
        full: bool = False,
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield each batch of rows with its outputs, in order. `take(rows)` gives the inputs.

        Args:
            full: Pad even a few rows to a whole batch, so that all rows are rounded alike.
        """
        variables = replicate(variables)
        size = self.batch_size(variables, lambda: take(rows[:1]), None if full else len(rows))

        def run(start: int) -> tuple[np.ndarray, Any]:
            real = rows[start : start + size]
            outputs = jax.device_get(self.send(variables, self.spread(take(real), size)))
            return real, jax.tree.map(lambda y: y.reshape(size, *y.shape[2:])[: len(real)], outputs)

        return threads.map_ahead(run, range(0, len(rows), size), self.target.callers)

    def __call__(self, variables: Any, take: Callable[[np.ndarray], Any], rows: np.ndarray) -> Any:
        outputs = [output for _, output in self.batches(variables, take, rows)]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)


def _lengthened(tree: Any, length: int) -> Any:
    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, (axis == 1) * (length - size)) for axis, size in enumerate(x.shape)])

    return jax.tree.map(padded, tree)


@functools.partial(jax.jit, donate_argnums=0)
def _written(whole: Any, part: Any, start: jax.Array) -> Any:
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 1), whole, part
    )


@functools.cache
def _highest() -> Program:
    return jax.pmap(lambda x: jax.lax.pmax(x, AXIS), AXIS, out_axes=None)


def _local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (AXIS,))
