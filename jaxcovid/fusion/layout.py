"""The choice of a kernel, and the shape of the loops that XLA runs it fastest in on a CPU."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.fusion import kernels
from jaxcovid.fusion.compiler import in_own_loop
from jaxcovid.fusion.kernels import Integral
from jaxcovid.fusion.measures import MAX_SELECT_MEMBERS, Capacity, KAdditiveMeasure, Measure

Kernel = Callable[[Integral, Any, Measure], jax.Array]

# The crossovers, which `benchmarks/fusion.py` measures.
MAX_UNROLLED = 24
MAX_STACKED = 128
# Scores that stay in a core's cache, and the lengths of inner loop that vectorise well.
BLOCK = 100_000
WIDTH, MIN_WIDTH, MAX_TILED = 512, 64, 4096


def kernel_for(measure: Measure) -> Kernel:
    # A k-additive measure's worth is a sum over all its terms, too dear to repeat for each member.
    if measure.members > MAX_STACKED or isinstance(measure, KAdditiveMeasure):
        return kernels.by_sorting
    limit = MAX_SELECT_MEMBERS + 1 if isinstance(measure, Capacity) else MAX_UNROLLED
    return kernels.unrolled if measure.members <= limit else kernels.stacked


def integrate(
    integral: Integral,
    scores: jax.Array,
    measure: Measure,
    shape: tuple[int, ...] | None = None,
    *,
    kernel: Kernel | None = None,
) -> jax.Array:
    """With a `shape`, `scores` is flat and ends with an array of that shape."""
    shape = scores.shape if shape is None else shape
    _check(shape, measure)
    kernel, size = kernel or kernel_for(measure), math.prod(shape[1:])
    dtype = jnp.promote_types(scores.dtype, jnp.float32)
    measure = jax.tree.map(lambda leaf: leaf.astype(dtype), measure)
    flat = jax.lax.optimization_barrier(scores.ravel().astype(dtype))
    starts = len(flat) - size * np.arange(shape[0], 0, -1)
    if jax.default_backend() != "cpu" or size < WIDTH * math.prod(measure.class_shape):
        whole = flat[starts[0] :].reshape(
            shape[0], size // math.prod(measure.class_shape), *measure.class_shape
        )
        return kernel(integral, whole, measure).reshape(shape[1:])
    arrange = _in_wide_rows if kernel is kernels.unrolled else _in_blocks
    return arrange(functools.partial(kernel, integral), flat, starts, size, measure).reshape(
        shape[1:]
    )


def _in_wide_rows(
    fuse: Callable[..., jax.Array], flat: jax.Array, starts: np.ndarray, size: int, measure: Measure
) -> jax.Array:
    """One pass over rows of a few hundred scores, whatever the number of classes.

    XLA vectorises neither a short class axis, nor a flat loop that its threads cannot share evenly.
    """
    classes = math.prod(measure.class_shape)
    repeats = _row_length(size // classes, MAX_TILED if measure.class_shape else size)
    width = repeats * classes
    if measure.class_shape:
        measure = jax.tree.map(lambda leaf: jnp.tile(leaf, repeats), measure)

    def span(flat: jax.Array, measure: Measure, first: int, length: int) -> jax.Array:
        return fuse(
            [flat[s + first : s + first + length].reshape(-1, width) for s in starts], measure
        )

    body = in_own_loop(
        functools.partial(span, first=0, length=size - size % width), flat, measure
    ).ravel()
    if size % width == 0:
        return body
    tail = in_own_loop(
        functools.partial(span, first=size - width, length=width), flat, measure
    ).ravel()
    return jnp.concatenate([body, tail[-size % width :]])


def _row_length(count: int, limit: int) -> int:
    """A divisor of `count` near `WIDTH` that leaves a row for each core, or else `WIDTH`."""
    small = np.arange(1, math.isqrt(count) + 1)
    small = small[count % small == 0]
    divisors = np.union1d(small, count // small)
    usable = divisors[
        (divisors >= MIN_WIDTH) & (divisors <= min(limit, count // (os.cpu_count() or 1)))
    ]
    return int(min(usable, key=lambda d: (d % 8 > 0, abs(math.log(d / WIDTH))), default=WIDTH))


def _in_blocks(
    fuse: Callable[..., jax.Array], flat: jax.Array, starts: np.ndarray, size: int, measure: Measure
) -> jax.Array:
    """A loop over blocks, so that a kernel's intermediate arrays stay in cache."""
    unit = 16 * math.prod(measure.class_shape)
    # An odd multiple keeps the members' rows from competing for the same cache sets.
    length = min((BLOCK // len(starts) // unit | 1) * unit, size)

    def block(first: jax.Array) -> jax.Array:
        part = jax.vmap(lambda s: jax.lax.dynamic_slice(flat, (s + first,), (length,)))(starts)
        part = jax.lax.optimization_barrier(part.reshape(len(starts), -1, *measure.class_shape))
        return fuse(part, measure).ravel()

    # The last block overlaps the one before, so that all have one shape.
    parts = jax.lax.map(block, np.minimum(np.arange(0, size, length), size - length))
    return jnp.concatenate([parts[:-1].ravel(), parts[-1, -size % length :]])


def _check(shape: tuple[int, ...], measure: Measure) -> None:
    if not isinstance(measure, Measure):
        raise TypeError("measure must be a Measure, such as lambda_measure(densities) gives")
    if shape[:1] != (measure.members,):
        raise ValueError(
            f"the measure has {measure.members} members, so scores must be "
            f"[{measure.members}, ..., classes], not {list(shape)}"
        )
    if measure.class_shape and shape[1:][-1:] != measure.class_shape:
        raise ValueError(f"the measure is for {measure.class_shape[0]} classes, not {list(shape)}")
