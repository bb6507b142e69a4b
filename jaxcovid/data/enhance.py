"""The papers' contrast enhancements, on batches `[batch, height, width]` from 0 to 255."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

FUZZY_DEGREE = 2
FUZZY_VARIANCE = 0.35
MORPHOLOGY_SIZE = 11
SATURATED = 0.01
UNSHARP_RADIUS = 2.0

_einsum = functools.partial(jnp.einsum, precision="highest")


def enhance(images: jax.Array, names: Sequence[str]) -> jax.Array:
    """Apply the named enhancements in order. Each gives uint8, as a saved image would be."""
    for name in names:
        enhanced = ENHANCEMENTS[name](images.astype(jnp.float32))
        images = jnp.clip(jnp.round(enhanced), 0, 255).astype(jnp.uint8)
    return images


def fuzzy_colour(images: jax.Array) -> jax.Array:
    """`tanh(sum(w gain (u - mu)))` over overlapping Bernstein windows, where `u = atanh(pixel)`."""
    u = jnp.arctanh((images - 127.5) / 128)
    # Windows are products of a row weight and a column weight, so each sum is two small products.
    rows, columns = (_bernstein(size) for size in images.shape[1:])
    area = np.outer(rows.sum(1), columns.sum(1))
    u = u - u.mean((1, 2), keepdims=True)  # changes nothing but the rounding of the variance
    mean, square = (_einsum("iy,byx,jx->bij", rows, v, columns) / area for v in (u, u * u))
    gain = jnp.sqrt(FUZZY_VARIANCE / jnp.maximum(square - mean**2, 1e-8))
    slope, offset = (_einsum("iy,bij,jx->byx", rows, v, columns) for v in (gain, gain * mean))
    return jnp.tanh(slope * u - offset) * 128 + 127.5


def stacked(images: jax.Array) -> jax.Array:
    """The image laid over its fuzzy-colour version: `|1.5 (original + fuzzy) / 2 - 80|`."""
    return jnp.minimum(jnp.abs(0.75 * (images + fuzzy_colour(images)) - 80), 255)


def hybrid_contrast(images: jax.Array) -> jax.Array:
    """The mean of a top-hat and bottom-hat filter, a 1% contrast stretch and an unsharp mask."""
    opened = _extreme(_extreme(images, jnp.minimum), jnp.maximum)
    closed = _extreme(_extreme(images, jnp.maximum), jnp.minimum)
    morphology = images + (images - opened) - (closed - images)
    low, high = (_level(images, share) for share in (SATURATED, 1 - SATURATED))
    stretched = (images - low) * 255 / jnp.maximum(high - low, 1)
    rows, columns = (_gaussian(size) for size in images.shape[1:])
    sharpened = 2 * images - _einsum("iy,byx,jx->bij", rows, images, columns)
    return jnp.clip(jnp.stack([morphology, stretched, sharpened]), 0, 255).mean(0)


def binarise(images: jax.Array) -> jax.Array:
    """White above Otsu's threshold, which best separates an image's levels into two groups."""
    below = jnp.cumsum(_histograms(images), axis=1)
    moment = jnp.cumsum(_histograms(images) * np.arange(256), axis=1)
    between = (moment[:, -1:] * below - moment) ** 2 / (below * (1 - below))
    threshold = jnp.where((below > 0) & (below < below[:, -1:]), between, 0).argmax(1)
    return 255.0 * (images > threshold[:, None, None])


ENHANCEMENTS: dict[str, Callable[[jax.Array], jax.Array]] = {
    function.__name__: function for function in (fuzzy_colour, stacked, hybrid_contrast, binarise)
}


def _bernstein(size: int) -> np.ndarray:
    t, k = np.linspace(0, 1, size), np.arange(FUZZY_DEGREE + 1)[:, None]
    ways = np.array([[math.comb(FUZZY_DEGREE, i)] for i in range(FUZZY_DEGREE + 1)])
    return (ways * t**k * (1 - t) ** (FUZZY_DEGREE - k)).astype(np.float32)


def _gaussian(size: int) -> np.ndarray:
    """The blur along one axis as a matrix, with the edge pixels repeated outwards."""
    offsets = np.arange(-4 * int(UNSHARP_RADIUS), 4 * int(UNSHARP_RADIUS) + 1)
    weights = np.exp(-0.5 * (offsets / UNSHARP_RADIUS) ** 2)
    matrix, rows = np.zeros((size, size), np.float32), np.arange(size)[:, None]
    np.add.at(matrix, (rows, np.clip(rows + offsets, 0, size - 1)), weights / weights.sum())
    return matrix


def _extreme(images: jax.Array, pick: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """Erosion or dilation by a square, one axis at a time."""
    for axis in (1, 2):
        margins = [(MORPHOLOGY_SIZE // 2,) * 2 if a == axis else (0, 0) for a in range(3)]
        padded, size = jnp.pad(images, margins, mode="edge"), images.shape[axis]
        shifts = (
            jax.lax.slice_in_dim(padded, i, i + size, axis=axis) for i in range(MORPHOLOGY_SIZE)
        )
        images = jax.lax.optimization_barrier(functools.reduce(pick, shifts))
    return images


def _histograms(images: jax.Array) -> jax.Array:
    levels = images.reshape(len(images), -1).astype(jnp.int32)
    return jax.vmap(functools.partial(jnp.bincount, length=256))(levels) / levels.shape[1]


def _level(images: jax.Array, share: float) -> jax.Array:
    """The lowest grey level with at least this share of an image's pixels at or below it."""
    return (jnp.cumsum(_histograms(images), axis=1) < share).sum(1)[:, None, None]
