"""Sliding windows as strided slices, which XLA fuses into one loop on a CPU."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

Pair = tuple[int, int]


def pad(x: jax.Array, padding: Pair, value: float = 0.0) -> jax.Array:
    """Pad both ends of the two spatial axes of `[batch, height, width, channels]`."""
    if padding == (0, 0):
        return x
    rows, columns = padding
    return jnp.pad(x, ((0, 0), (rows, rows), (columns, columns), (0, 0)), constant_values=value)


def taps(x: jax.Array, window: Pair, stride: int) -> list[jax.Array]:
    """For each position in the window, in row order, the inputs that it meets."""
    return [
        tap for row in shifts(x, 1, window[0], stride) for tap in shifts(row, 2, window[1], stride)
    ]


def shifts(x: jax.Array, axis: int, size: int, stride: int) -> list[jax.Array]:
    """`taps` along one axis."""
    return _shifts(x, axis, size, stride, x.shape[axis])


def pool(
    x: jax.Array,
    combine: Callable[..., jax.Array],
    fill: float,
    size: int,
    stride: int,
    margin: int,
) -> jax.Array:
    x = pad(x, (margin, margin), fill)
    for axis in (1, 2):
        x = functools.reduce(combine, shifts(x, axis, size, stride))
    return x


def pool_by_areas(x: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
    """Means in float32, weighted by `rows[cell, row]` and `columns[cell, column]`."""
    x = x.astype(jnp.float32)
    # Columns first: merged with the channels, they would keep the layer before from vectorising.
    for axis, overlaps in ((2, columns), (1, rows)):
        cells, size = overlaps.shape
        if cells < size:
            flat = x.reshape(-1, size, int(np.prod(x.shape[axis + 1 :])))
            weights = (overlaps / size).astype(np.float32)[None].repeat(len(flat), 0)
            flat = jnp.matmul(weights, flat, precision="highest")
            x = flat.reshape(*x.shape[:axis], cells, *x.shape[axis + 1 :])
    return x


def total(arrays: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, arrays)


def input_gradient(
    convolve: Callable[[jax.Array, jax.Array], jax.Array],
    dy: jax.Array,
    kernel: jax.Array,
    stride: int,
    padding: Pair,
    shape: tuple[int, ...],
) -> jax.Array:
    """A convolution's gradient for an input of this shape, as unpadded convolutions at stride 1.

    The inputs at each offset within the stride meet their own subset of the kernel.
    """

    def phase(offsets: Pair) -> jax.Array:
        taken, margins = [], []
        for axis, offset in enumerate(offsets):
            start, first = divmod(offset + padding[axis], stride)
            reach = len(range(first, kernel.shape[axis], stride)) - 1
            after = -(-shape[1 + axis] // stride) + start - dy.shape[1 + axis]
            taken.append(slice(first, None, stride))
            margins.append((reach - start, after, 0))
        padded = jax.lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
        return convolve(padded, kernel[tuple(taken)][::-1, ::-1])

    rows = [_interleave([phase((i, j)) for j in range(stride)], 2) for i in range(stride)]
    return _interleave(rows, 1)[:, : shape[1], : shape[2]]


def _interleave(phases: list[jax.Array], axis: int) -> jax.Array:
    return jax.lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def _shifts(x: jax.Array, axis: int, size: int, stride: int, length: int) -> list[jax.Array]:
    return [jax.lax.slice_in_dim(x, i, length - size + 1 + i, stride, axis) for i in range(size)]


def _overlap_add(
    axis: int, size: int, stride: int, length: int, _: None, gradients: list[jax.Array]
) -> tuple[jax.Array]:
    """JAX's own transpose spreads every slice over the whole input, between zeros."""

    def placed(x: jax.Array, start: int) -> jax.Array:
        margins = [(0, 0)] * x.ndim
        margins[axis] = (start, -(-length // stride) - start - x.shape[axis])
        return jnp.pad(x, margins)

    phases = [
        total(
            [
                placed(x, start)
                for start, x in enumerate(gradients[phase::stride] or [0 * gradients[0]])
            ]
        )
        for phase in range(stride)
    ]
    return (jax.lax.slice_in_dim(_interleave(phases, axis), 0, length, axis=axis),)


_shifts.defvjp(lambda x, *window: (_shifts(x, *window), None), _overlap_add)
