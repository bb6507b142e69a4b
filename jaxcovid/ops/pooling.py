"""Pooling of `[batch, height, width, channels]`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.ops.cpu.windows import pool
from jaxcovid.ops.policy import FLOAT32, Policy


def max_pool(
    x: jax.Array, size: int, *, stride: int, padding: int = 0, policy: Policy = FLOAT32
) -> jax.Array:
    return _pool(x, jax.lax.max, -np.inf, size, stride, padding, policy)


def average_pool(
    x: jax.Array, size: int, *, stride: int, padding: int = 0, policy: Policy = FLOAT32
) -> jax.Array:
    """The mean of each window, with the padding's zeros counted."""
    return _pool(x, jax.lax.add, 0.0, size, stride, padding, policy) / size**2


def as_maps(x: jax.Array) -> jax.Array:
    """A backbone's output as maps: tokens as a square if they make one, and a vector as one cell."""
    if x.ndim == 4:
        return x
    cells = math.prod(x.shape[1:-1])
    rows = math.isqrt(cells) if math.isqrt(cells) ** 2 == cells else cells
    return x.reshape(len(x), rows, cells // rows, x.shape[-1])


def pool_to_grid(x: jax.Array, cells: int) -> jax.Array:
    """Average to at most `cells` x `cells` in float32, weighting each pixel by its area in a cell.

    0 cells leaves the size as it is.
    """
    x = as_maps(x).astype(jnp.float32)
    # Columns first: merged with the channels, they would keep the layer before from vectorising.
    for axis in (2, 1):
        size = x.shape[axis]
        if 0 < cells < size:
            edges = np.arange(cells + 1) * size / cells
            covered = np.clip(edges[:, None] - np.arange(size), 0, 1)
            weights = (np.diff(covered, axis=0) * cells / size).astype(np.float32)
            flat = x.reshape(-1, size, int(np.prod(x.shape[axis + 1 :])))
            flat = jnp.matmul(weights[None].repeat(len(flat), 0), flat, precision="highest")
            x = flat.reshape(*x.shape[:axis], cells, *x.shape[axis + 1 :])
    return x


def _pool(
    x: jax.Array,
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    identity: float,
    size: int,
    stride: int,
    padding: int,
    policy: Policy,
) -> jax.Array:
    if policy.cpu_paths:
        return pool(x, combine, identity, size, stride, padding)
    sides = ((0, 0), (padding, padding), (padding, padding), (0, 0))
    return jax.lax.reduce_window(
        x, identity, combine, (1, size, size, 1), (1, stride, stride, 1), sides
    )
