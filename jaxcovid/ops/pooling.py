"""Pooling of `[batch, height, width, channels]`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.ops import accelerator
from jaxcovid.ops.cpu import windows
from jaxcovid.ops.plain import plain_pool
from jaxcovid.ops.policy import FLOAT32, Policy


def max_pool(
    x: jax.Array, size: int, *, stride: int, padding: int = 0, policy: Policy = FLOAT32
) -> jax.Array:
    if policy.tuned and policy.hardware.platform == "gpu":
        return accelerator.max_pool(x, size, stride, padding, x.shape[1:3])
    return _pool(policy)(x, jax.lax.max, -np.inf, size, stride, padding)


def average_pool(
    x: jax.Array, size: int, *, stride: int, padding: int = 0, policy: Policy = FLOAT32
) -> jax.Array:
    """The mean of each window, with the padding's zeros counted."""
    return _pool(policy)(x, jax.lax.add, 0.0, size, stride, padding) / size**2


def as_maps(x: jax.Array) -> jax.Array:
    """A backbone's output as maps: tokens as a square if they make one, and a vector as one cell."""
    if x.ndim == 4:
        return x
    cells = math.prod(x.shape[1:-1])
    rows = math.isqrt(cells) if math.isqrt(cells) ** 2 == cells else cells
    return x.reshape(len(x), rows, cells // rows, x.shape[-1])


def pool_to_grid(x: jax.Array, cells: int, policy: Policy = FLOAT32) -> jax.Array:
    """Average to at most `cells` x `cells` in float32, weighting each pixel by its area in a cell.

    0 cells leaves the size as it is.
    """
    x = as_maps(x)
    if not 0 < cells < max(x.shape[1:3]):
        return x.astype(jnp.float32)
    rows, columns = (_overlaps(side, min(cells, side)) for side in x.shape[1:3])
    return (windows if policy.cpu_paths else accelerator).pool_by_areas(x, rows, columns)


def _overlaps(side: int, cells: int) -> np.ndarray:
    """`[cell, pixel]`, where a pixel is `cells` long and a cell `side`."""
    covered = np.clip(np.arange(cells + 1)[:, None] * side - np.arange(side) * cells, 0, cells)
    return np.diff(covered, axis=0)


def _pool(policy: Policy) -> Callable[..., jax.Array]:
    return windows.pool if policy.cpu_paths else plain_pool
