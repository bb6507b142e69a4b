"""Winograd's minimal filtering for 3 x 3 convolutions (Lavin and Gray 2016).

F(m x m, 3 x 3) computes an m x m tile of outputs with (m + 2)^2 products for each pair of
channels, where the direct method takes 9 m^2. Those products are batched matrix products.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.ops.windows import Pair, shifts, total


class Transforms(NamedTuple):
    inputs: np.ndarray
    kernel: np.ndarray
    outputs: np.ndarray


@functools.cache
def transforms(tile: int) -> Transforms:
    """Toom-Cook matrices for F(tile, 3): evaluate at small points and infinity, interpolate."""
    points = np.array([0.0, 1.0, -1.0, 2.0, -2.0][: tile + 1])

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Moving the interpolation's denominators to the kernel leaves integers for the inputs.
    scale = np.array([*(np.prod(p - points[points != p]) for p in points), 1.0])[:, None]
    inputs = np.round(np.linalg.inv(evaluate(tile + 2)).T * scale)
    return Transforms(inputs, evaluate(3) / scale, evaluate(tile).T)


def transform_kernel(kernel: jax.Array, tile: int) -> jax.Array:
    """`[3, 3, inputs, outputs]` to `[(tile + 2)^2, inputs, outputs]`."""
    # Columns lead, as they do in the transformed inputs.
    flat = _both_axes(transforms(tile).kernel, kernel.swapaxes(0, 1).reshape(9, -1))
    return flat.reshape(-1, *kernel.shape[2:])


def winograd(x: jax.Array, kernel: jax.Array, padding: Pair) -> jax.Array:
    """Convolve at stride 1 with a kernel from `transform_kernel`, in that kernel's precision."""
    tile = math.isqrt(kernel.shape[0]) - 2
    batch = x.shape[0]
    height, width = (x.shape[1 + axis] + 2 * padding[axis] - 2 for axis in (0, 1))
    rows, columns = -(-height // tile), -(-width // tile)
    margins = [
        (before, count * tile + 2 - before - size)
        for before, count, size in zip(padding, (rows, columns), x.shape[1:3], strict=True)
    ]
    # The barriers keep XLA from fusing each pass into the next, which would compute it many times.
    x = jax.lax.optimization_barrier(jnp.pad(x, ((0, 0), *margins, (0, 0))))
    x = jax.lax.optimization_barrier(_transform_axis(x, 1, tile))
    x = jax.lax.optimization_barrier(_transform_axis(x, 3, tile).astype(kernel.dtype))
    x = x.reshape(kernel.shape[0], batch * rows * columns, -1)
    products = jnp.matmul(x, kernel, preferred_element_type=jnp.float32)
    y = _both_axes(transforms(tile).outputs, products.reshape(kernel.shape[0], -1))
    y = y.reshape(tile, tile, batch, rows, columns, -1).transpose(2, 3, 1, 4, 0, 5)
    return y.reshape(batch, rows * tile, columns * tile, -1)[:, :height, :width]


def _both_axes(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    return jnp.asarray(np.kron(matrix, matrix), x.dtype) @ x


def _transform_axis(x: jax.Array, axis: int, tile: int) -> jax.Array:
    """Cut `axis` into overlapping tiles and transform each, along a new leading axis."""
    parts = shifts(x, axis, tile + 2, tile)
    terms = [
        [part * float(weight) for weight, part in zip(row, parts, strict=True) if weight]
        for row in transforms(tile).inputs
    ]
    return jnp.stack([total(row) for row in terms])
