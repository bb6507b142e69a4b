"""The Sugeno and Choquet integrals."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxcovid.fusion.checks import require_scores
from jaxcovid.fusion.kernels import CHOQUET, SUGENO
from jaxcovid.fusion.layout import integrate
from jaxcovid.fusion.measures import Measure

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
        scores: `[members, ..., classes]`, in [0, 1]. The result is `[..., classes]`.

    Example:
        >>> from jaxcovid.fusion import capacity
        >>> choquet(np.array([[1.0, 0.0], [0.5, 0.5]]), capacity([0, 0.5, 0.25, 1])).tolist()
        [0.75, 0.125]
    """
    return _dispatch(_CHOQUET, scores, measure)


_SUGENO = jax.jit(functools.partial(integrate, SUGENO), static_argnums=2)
_CHOQUET = jax.jit(functools.partial(integrate, CHOQUET), static_argnums=2)


def _dispatch(compiled: Callable[..., jax.Array], scores: Any, measure: Measure) -> jax.Array:
    if type(scores) is not np.ndarray and not isinstance(scores, jax.Array):
        scores = jnp.asarray(scores) if isinstance(scores, list | tuple) else np.asarray(scores)
    require_scores(scores)
    if type(scores) is not np.ndarray or scores.nbytes < MIN_BYTES_IN_PLACE:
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
