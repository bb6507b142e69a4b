"""The two integrals over `scores[members, ...]`, by comparison or by sorting.

Members are ranked by falling score, the lower index first among equals. B_i is those above i.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.fusion.compiler import fold
from jaxcovid.fusion.measures import Measure


class Integral(NamedTuple):
    """`term(score, weight)` for each member, gathered by `combine`."""

    uses_gain: bool  # the weight is g(B_i + i) - g(B_i); otherwise g(B_i + i)
    term: Callable[[jax.Array, jax.Array], jax.Array]
    combine: Callable[[jax.Array, jax.Array], jax.Array]


def _smaller(score: jax.Array, worth: jax.Array) -> jax.Array:
    return jnp.where(worth < score, worth, score)  # one instruction, and a NaN score stays


CHOQUET = Integral(True, operator.mul, operator.add)
SUGENO = Integral(False, _smaller, jnp.maximum)


def unrolled(integral: Integral, scores: jax.Array, measure: Measure) -> jax.Array:
    """Every pairwise comparison written out, which XLA fuses into one vectorised loop."""
    rows = list(scores)
    terms = []
    for i, score in enumerate(rows):
        above = [j != i and (row >= score if j < i else row > score) for j, row in enumerate(rows)]
        joined = [j == i or flag for j, flag in enumerate(above)]
        weight = measure.gain(above, joined, i) if integral.uses_gain else measure.worth(joined)
        terms.append(integral.term(score, weight))
    return functools.reduce(integral.combine, terms)


def stacked(integral: Integral, scores: jax.Array, measure: Measure) -> jax.Array:
    """Each member compared with all at once: as much arithmetic, in a program of linear size."""
    index = np.arange(len(scores)).reshape(-1, *[1] * (scores.ndim - 1))
    joined = [row >= scores for row in scores]
    if integral.uses_gain:
        above = [jnp.where(j < index, joined[j], row > scores) for j, row in enumerate(scores)]
        joined = [flag | (j == index) for j, flag in enumerate(above)]
        weights = measure.gain(above, joined, index)
    else:
        weights = measure.worth(joined)
    return fold(integral.combine, jax.lax.optimization_barrier(integral.term(scores, weights)))


def by_sorting(integral: Integral, scores: jax.Array, measure: Measure) -> jax.Array:
    order = jnp.argsort(-scores, axis=0, stable=True)
    weights = measure.chain(order)
    if integral.uses_gain:
        weights = jnp.diff(weights, axis=0, prepend=0)
    return fold(
        integral.combine, integral.term(jnp.take_along_axis(scores, order, axis=0), weights)
    )
