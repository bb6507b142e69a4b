"""Fixed rules to compare the integrals with: `scores[members, ..., classes] -> [..., classes]`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxcovid.fusion.checks import checked
from jaxcovid.fusion.compiler import fold

# The Gompertz rank of a score of 0, which a class outside a member's top k also gets.
WORST_RANK = 1 - math.exp(-1)
# Up to this many values, comparing every pair in one loop is far faster than sorting.
MAX_COMPARED = 12


@checked
@jax.jit
def mean(scores: Any) -> jax.Array:
    return fold(jnp.add, scores * 1.0) / len(scores)


@checked
@jax.jit
def weighted_mean(scores: Any, weights: Any) -> jax.Array:
    weights = jnp.asarray(weights)
    return fold(jnp.add, (scores.T * (weights / weights.sum())).T)


@checked
@jax.jit
def product(scores: Any) -> jax.Array:
    """The product's n-th root, which ranks the classes alike and does not underflow."""
    return jnp.exp(mean(jnp.log(scores)))


@checked
@jax.jit
def maximum(scores: Any) -> jax.Array:
    return fold(jnp.maximum, scores)


@checked
@jax.jit
def minimum(scores: Any) -> jax.Array:
    return fold(jnp.minimum, scores)


@checked
@jax.jit
def median(scores: Any) -> jax.Array:
    if len(scores) > MAX_COMPARED:
        return jnp.median(scores, axis=0)
    rows = list(scores)
    # Odd-even transposition sorts in one elementwise loop.
    for turn in range(len(rows)):
        for i in range(turn % 2, len(rows) - 1, 2):
            rows[i : i + 2] = jnp.minimum(*rows[i : i + 2]), jnp.maximum(*rows[i : i + 2])
    return (rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]) / 2


@checked
@jax.jit
def majority_vote(scores: Any) -> jax.Array:
    """Each class's share of the votes. A member whose top classes tie splits its vote."""
    top = scores == jnp.max(scores, axis=-1, keepdims=True)
    return mean(top / top.sum(-1, keepdims=True))


@checked
@functools.partial(jax.jit, static_argnames="top_k")
def gompertz(scores: Any, *, top_k: int = 2) -> jax.Array:
    """Gompertz fuzzy rank (Kundu et al. 2021), turned so that higher is better.

    Their cost is `sum(rank) * (1 - mean(p))` with `rank = 1 - exp(-exp(-2 p))`, and p = 0 for a
    class outside a member's top k. The result is 1 less that cost as a share of the worst.
    """
    kept = jnp.where(_in_top(scores, top_k), scores, 0)
    ranks = -jnp.expm1(-jnp.exp(-2 * kept))
    return jnp.maximum(1 - mean(ranks) / WORST_RANK * (1 - mean(kept)), 0)


def _in_top(scores: jax.Array, count: int) -> jax.Array:
    classes = scores.shape[-1]
    if classes > MAX_COMPARED:
        return scores >= jax.lax.top_k(scores, min(count, classes))[0][..., -1:]
    above = [jnp.int32(scores[..., other, None] > scores) for other in range(classes)]
    return functools.reduce(jnp.add, above) < count


@checked
@jax.jit
def stacking(scores: Any, weights: Any, bias: Any) -> jax.Array:
    """Logistic regression on all the scores, with `weights[members, classes, classes]`."""
    logits = jnp.einsum("m...c,mcd->...d", scores, weights, precision="highest")
    return jax.nn.softmax(logits + bias)
