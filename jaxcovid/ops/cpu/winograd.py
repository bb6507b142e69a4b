"""Winograd's minimal filtering for convolutions at stride 1 (Lavin and Gray 2016).

Along one axis, F(m, r) computes m outputs of an r-tap kernel with m + r - 1 products for each pair
of channels, where the direct method takes m r. Those products are batched matrix products.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.ops.cpu.products import product
from jaxcovid.ops.cpu.windows import Pair, shifts, total

# Pairs of opposite sign and near 1 in size magnify rounding least.
POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 0.75, -0.75)
# The number of products along an axis tells which method made a kernel: its outputs per tile.
TILES = {1: 1, 4: 2, 6: 4, 8: 4, 10: 4}
MAX_WHOLE_PIXELS, BAND_ROWS = 80 * 80, 16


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
    across, down = kernel.shape[1:3]
    lengths, margins = [], []
    for size, before, count in zip(x.shape[1:3], padding, (down, across), strict=True):
        lengths.append(size + 2 * before - count + TILES[count])
        margins.append((before, before + -lengths[-1] % TILES[count]))
    x = jnp.pad(x, ((0, 0), *margins, (0, 0)))
    banded = kernel.dtype == jnp.float32 and lengths[0] * lengths[1] > MAX_WHOLE_PIXELS
    y = (_by_bands if banded else _by_tiles)(x, kernel)
    return y[:, : lengths[0], : lengths[1]]


@jax.custom_vjp
def _by_bands(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A few rows at a time, so that the transformed tiles stay in cache."""
    overlap = kernel.shape[2] - TILES[kernel.shape[2]]
    rows = x.shape[1] - overlap
    count = -(-rows // BAND_ROWS)
    x = jnp.pad(x, ((0, 0), (0, (count + 1) * BAND_ROWS - x.shape[1]), (0, 0), (0, 0)))
    x = x.reshape(len(x), count + 1, BAND_ROWS, *x.shape[2:])
    bands = jax.lax.collapse(jnp.concatenate([x[:, :-1], x[:, 1:, :overlap]], 2), 0, 2)
    y = jax.lax.map(lambda band: _by_tiles(band[None], kernel)[0], bands)
    return y.reshape(len(x), -1, *y.shape[2:])[:, :rows]


# A backward pass needs every band's tiles at once, so there bands only add copies.
_by_bands.defvjp(lambda x, kernel: jax.vjp(_by_tiles, x, kernel), lambda pull, dy: pull(dy))


def _by_tiles(x: jax.Array, kernel: jax.Array) -> jax.Array:
    across, down = kernel.shape[1:3]
    # The barriers keep XLA from fusing each pass into the next, which would compute it many times.
    x = jax.lax.optimization_barrier(x)
    x = jax.lax.optimization_barrier(_transform_axis(x, 1, down))
    x = _transform_axis(x, 3, across)
    batch, rows, columns, channels = x.shape[2:]
    products = product(x.reshape(across * down, -1, channels), jax.lax.collapse(kernel, 0, 3))
    return _outputs(products, (across, down, batch, rows, columns))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _outputs(products: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    across, down, batch, rows, columns = shape
    y = _both_axes([transforms(count).outputs for count in (across, down)], products)
    y = y.reshape(TILES[across], TILES[down], batch, rows, columns, -1).transpose(2, 3, 1, 4, 0, 5)
    return y.reshape(batch, rows * TILES[down], columns * TILES[across], -1)


def _spread(shape: tuple[int, ...], _: None, dy: jax.Array) -> tuple[jax.Array]:
    """Elementwise, so that rounding to bfloat16 joins the last pass."""
    for axis, count in ((1, shape[1]), (3, shape[0])):
        parts = shifts(jax.lax.optimization_barrier(dy), axis, TILES[count], TILES[count])
        dy = _mix(transforms(count).outputs.T, parts)
    return (dy.reshape(shape[0] * shape[1], -1, dy.shape[-1]),)


_outputs.defvjp(lambda products, shape: (_outputs(products, shape), None), _spread)


def _both_axes(matrices: list[np.ndarray], x: jax.Array) -> jax.Array:
    matrix = np.kron(*matrices).astype(np.float32)
    # JAX's own gradient would transpose the large operand, not the constant.
    multiply = jax.custom_vjp(lambda x: jnp.matmul(matrix, x))
    multiply.defvjp(lambda x: (multiply(x), None), lambda _, dy: (jnp.matmul(matrix.T, dy),))
    return multiply(x.reshape(matrix.shape[1], -1))


def _transform_axis(x: jax.Array, axis: int, products: int) -> jax.Array:
    """Cut `axis` into overlapping tiles and transform each, along a new leading axis."""
    return _mix(transforms(products).inputs, shifts(x, axis, products, TILES[products]))


def _mix(matrix: np.ndarray, parts: list[jax.Array]) -> jax.Array:
    terms = [
        [part * float(weight) for weight, part in zip(row, parts, strict=True) if weight]
        for row in matrix
    ]
    return jnp.stack([total(row) for row in terms])
