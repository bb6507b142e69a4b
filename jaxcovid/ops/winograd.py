"""Winograd's minimal filtering for convolutions at stride 1 (Lavin and Gray 2016).

Along one axis, F(m, r) computes m outputs of an r-tap kernel with m + r - 1 products for each pair
of channels, where the direct method takes m r. Those products are batched matrix products.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.ops.windows import Pair, shifts, total

# Pairs of opposite sign and near 1 in size magnify rounding least.
POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 0.75, -0.75)
# The number of products along an axis tells which method made a kernel: its outputs per tile.
TILES = {1: 1, 4: 2, 6: 4, 8: 4, 10: 4}


class Transforms(NamedTuple):
    inputs: np.ndarray
    kernel: np.ndarray
    outputs: np.ndarray


@functools.cache
def transforms(products: int) -> Transforms:
    """Toom-Cook matrices: evaluate at small points and at infinity, then interpolate."""
    points, tile = np.array(POINTS[: products - 1]), TILES[products]

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Moving the interpolation's denominators to the kernel leaves exact numbers for the inputs.
    scale = np.array([*(np.prod(p - points[points != p]) for p in points), 1.0])[:, None]
    inputs = np.round(np.linalg.inv(evaluate(products)).T * scale, 10)
    return Transforms(inputs, evaluate(products - tile + 1) / scale, evaluate(tile).T)


def transform_kernel(kernel: jax.Array, tile: int) -> jax.Array:
    """`[rows, columns, inputs, outputs]` to `[1, products across, products down, inputs, outputs]`."""
    # Columns lead, as they do in the transformed inputs.
    kernel = kernel.swapaxes(0, 1)
    counts = [1 if size == 1 else size + tile - 1 for size in kernel.shape[:2]]
    flat = _both_axes([transforms(count).kernel for count in counts], kernel)
    return flat.reshape(1, *counts, *kernel.shape[2:])


def is_transformed(kernel: jax.Array) -> bool:
    return kernel.ndim == 5


def winograd(x: jax.Array, kernel: jax.Array, padding: Pair) -> jax.Array:
    """Convolve with a kernel from `transform_kernel`, in that kernel's precision."""
    batch, (across, down) = len(x), kernel.shape[1:3]
    lengths, tiles, margins = [], [], []
    for size, before, count in zip(x.shape[1:3], padding, (down, across), strict=True):
        tile = TILES[count]
        lengths.append(size + 2 * before - count + tile)
        tiles.append(-(-lengths[-1] // tile))
        margins.append((before, before + tiles[-1] * tile - lengths[-1]))
    # The barriers keep XLA from fusing each pass into the next, which would compute it many times.
    x = jax.lax.optimization_barrier(jnp.pad(x, ((0, 0), *margins, (0, 0))))
    x = jax.lax.optimization_barrier(_transform_axis(x, 1, down))
    x = jax.lax.optimization_barrier(_transform_axis(x, 3, across).astype(kernel.dtype))
    x, kernel = x.reshape(across * down, -1, x.shape[-1]), jax.lax.collapse(kernel, 0, 3)
    products = jnp.matmul(x, kernel, preferred_element_type=jnp.float32)
    y = _both_axes([transforms(count).outputs for count in (across, down)], products)
    y = y.reshape(TILES[across], TILES[down], batch, *tiles, -1).transpose(2, 3, 1, 4, 0, 5)
    y = y.reshape(batch, tiles[0] * TILES[down], tiles[1] * TILES[across], -1)
    return y[:, : lengths[0], : lengths[1]]


def _both_axes(matrices: list[np.ndarray], x: jax.Array) -> jax.Array:
    matrix = np.kron(*matrices)
    return jnp.asarray(matrix, x.dtype) @ x.reshape(matrix.shape[1], -1)


def _transform_axis(x: jax.Array, axis: int, products: int) -> jax.Array:
    """Cut `axis` into overlapping tiles and transform each, along a new leading axis."""
    parts = shifts(x, axis, products, TILES[products])
    terms = [
        [part * float(weight) for weight, part in zip(row, parts, strict=True) if weight]
        for row in transforms(products).inputs
    ]
    return jnp.stack([total(row) for row in terms])
