"""The Sugeno and Choquet integrals: the choice of kernel, and the layout that it is fastest on."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxcovid.fusion import kernels
from jaxcovid.fusion.kernels import CHOQUET, SUGENO, Integral
from jaxcovid.fusion.measures import KAdditiveMeasure, Measure

# The crossovers that `benchmarks/fusion.py --kernels` measures.
MAX_UNROLLED = 16
MAX_STACKED = 256
# Elements of a kernel's largest intermediate array that stay in a CPU's cache.
BLOCK = 1 << 17
# XLA reads a host array in place only from an address that is a multiple of this.
ALIGNMENT = 64
MIN_BYTES_IN_PLACE = 1 << 18


def sugeno(scores: Any, measure: Measure) -> jax.Array:
    """`max_i min(x_i, g({j : x_j >= x_i}))` over the leading axis.

    Args:
        scores: `[members, ..., classes]`, in [0, 1]. The result is `[..., classes]`.

    Example:
        >>> from jaxcovid.fusion import lambda_measure
        >>> sugeno(np.array([[0.875, 0.125], [0.25, 0.75]]), lambda_measure([0.5, 0.5])).tolist()
        [0.5, 0.5]
    """
    return _dispatch(_SUGENO, scores, measure)


def choquet(scores: Any, measure: Measure) -> jax.Array:
    """`sum_i x_i (g(B_i + i) - g(B_i))` over the leading axis; B_i is the members ranked above i.

    Args:
        scores: `[members, ..., classes]`. The result is `[..., classes]`.

    Example:
        >>> from jaxcovid.fusion import capacity
        >>> choquet(np.array([[1.0, 0.0], [0.5, 0.5]]), capacity([0, 0.5, 0.25, 1])).tolist()
        [0.75, 0.125]
    """
    return _dispatch(_CHOQUET, scores, measure)


def kernel_for(measure: Measure) -> Callable[[Integral, Any, Measure], jax.Array]:
    # A k-additive measure's worth is a sum over all its terms, too dear to repeat for each member.
    if measure.members > MAX_STACKED or isinstance(measure, KAdditiveMeasure):
        return kernels.by_sorting
    return kernels.unrolled if measure.members <= MAX_UNROLLED else kernels.stacked


def integrate(
    integral: Integral,
    scores: jax.Array,
    measure: Measure,
    shape: tuple[int, ...] | None = None,
    *,
    kernel: Callable[[Integral, Any, Measure], jax.Array] | None = None,
) -> jax.Array:
    """With a `shape`, `scores` is flat and ends with an array of that shape."""
    shape = scores.shape if shape is None else shape
    _check(shape, measure)
    kernel, size = kernel or kernel_for(measure), math.prod(shape[1:])
    dtype = jnp.promote_types(scores.dtype, jnp.float32)
    measure = jax.tree.map(lambda leaf: leaf.astype(dtype), measure)
    # A short class axis would defeat the vectoriser. The barriers keep XLA from bringing it back.
    flat = jax.lax.optimization_barrier(scores.ravel())
    starts = len(flat) - size * np.arange(shape[0], 0, -1)
    block = max(BLOCK // shape[0] // shape[-1], 1) * shape[-1] if len(shape) > 1 else 1
    if kernel is kernels.unrolled:
        rows = [flat[s : s + size].reshape(-1, *measure.class_shape).astype(dtype) for s in starts]
        fused = kernel(integral, rows, measure)
    else:

        def fuse_block(first: jax.Array | int, length: int) -> jax.Array:
            part = jax.vmap(lambda s: jax.lax.dynamic_slice(flat, (s + first,), (length,)))(starts)
            part = part.reshape(shape[0], -1, *measure.class_shape).astype(dtype)
            return kernel(integral, jax.lax.optimization_barrier(part), measure).ravel()

        if size <= block or jax.default_backend() != "cpu":
            fused = fuse_block(0, size)
        else:
            # The last block overlaps the one before, so that all have one shape.
            firsts = np.minimum(np.arange(0, size, block), size - block)
            parts = jax.lax.map(lambda first: fuse_block(first, block), firsts)
            fused = jnp.concatenate([parts[:-1].ravel(), parts[-1, -size % block :]])
    return jax.lax.optimization_barrier(fused).reshape(shape[1:])


_SUGENO = jax.jit(functools.partial(integrate, SUGENO), static_argnums=2)
_CHOQUET = jax.jit(functools.partial(integrate, CHOQUET), static_argnums=2)


def _dispatch(compiled: Callable[..., jax.Array], scores: Any, measure: Measure) -> jax.Array:
    if type(scores) is not np.ndarray:
        if isinstance(scores, jax.Array):
            return compiled(scores, measure)
        scores = jnp.asarray(scores) if isinstance(scores, list | tuple) else np.asarray(scores)
    if scores.nbytes < MIN_BYTES_IN_PLACE or isinstance(scores, jax.Array):
        return compiled(scores, measure)
    scores = np.ascontiguousarray(scores, jax.dtypes.canonicalize_dtype(scores.dtype))
    # The caller may change the array as soon as this returns.
    return jax.block_until_ready(compiled(_from_aligned_address(scores), measure, scores.shape))


def _from_aligned_address(array: np.ndarray) -> np.ndarray:
    """A flat view that starts a few items early, so that XLA need not copy the array.

    Those items lie in the array's own first cache line, and no kernel reads them.
    """
    early = array.ctypes.data % ALIGNMENT // array.itemsize
    start = as_strided(array, (early + 1,), (-array.itemsize,))[-1:]
    return as_strided(start, (early + array.size,), (array.itemsize,), writeable=False)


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
