"""Moth-flame optimisation (Mirjalili 2015) of a feature subset, with all moths judged at once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MAX_ROWS = 2048
BASIS_ROWS = 96
RIDGE = 1e-3
# The cost of keeping every feature, in units of error. It decides between equally good subsets.
SIZE_COST = 0.01


class Problem(NamedTuple):
    """Rows to fit on, then rows to judge on, and the one-hot classes of each."""

    features: jax.Array
    fit_targets: jax.Array
    judge_targets: jax.Array


def select_features(
    features: np.ndarray,
    labels: np.ndarray,
    *,
    moths: int = 20,
    iterations: int = 100,
    threshold: float = 0.4,
    seed: int = 0,
) -> np.ndarray:
    """A mask over the columns of standardised training `features[samples, columns]`.

    A moth is a point in the unit cube, and keeps the columns where it lies above `threshold`.
    """
    rows = np.random.default_rng(seed).permutation(len(labels))[:MAX_ROWS]
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels[rows]]
    fitted = max(2 * len(rows) // 3, 1)
    problem = Problem(jnp.asarray(features[rows]), *jnp.split(targets, [fitted]))
    mask = np.asarray(_search(problem, jax.random.key(seed), moths, iterations, threshold))
    return mask if mask.any() else ~mask


def fitness(problem: Problem, masks: jax.Array) -> jax.Array:
    """The held-out error of a quadratic-kernel SVM on each subset `masks[moths, columns]`.

    It is a least-squares SVM on a fixed set of support vectors. That has a closed form, and the
    kernels of the whole population are one matrix product.
    """
    fitted = len(problem.fit_targets)
    support = problem.features[: min(BASIS_ROWS, fitted)]
    weights = masks / jnp.maximum(masks.sum(1, keepdims=True), 1)
    matmul = functools.partial(jnp.matmul, precision="highest")
    products = jnp.tensordot(weights[:, None] * support, problem.features.T, 1, precision="highest")
    kernels = jnp.square(1 + products)
    known, judged = kernels[..., :fitted], kernels[..., fitted:]
    gram = matmul(known, known.mT)
    ridge = (
        RIDGE
        * jnp.trace(gram, axis1=1, axis2=2)[:, None, None]
        * jnp.eye(len(support))
        / len(support)
    )
    factor = jax.scipy.linalg.cho_factor(gram + ridge)
    coefficients = jax.scipy.linalg.cho_solve(factor, matmul(known, problem.fit_targets))
    wrong = matmul(coefficients.mT, judged).argmax(1) != problem.judge_targets.argmax(1)
    return wrong.mean(1) + SIZE_COST * masks.mean(1)


def fly(moths: jax.Array, flames: jax.Array, progress: jax.Array, draws: jax.Array) -> jax.Array:
    """One step of the spiral, at `progress = l / T`, with `draws` uniform on [0, 1].

    Moth i circles the i-th best flame, or the last that still burns.
    """
    burning = jnp.round(len(moths) - progress * (len(moths) - 1)).astype(int)
    targets = flames[jnp.minimum(jnp.arange(len(moths)), burning - 1)]
    t = 1 - (2 + progress) * draws
    return jnp.clip(jnp.abs(targets - moths) * jnp.exp(t) * jnp.cos(2 * jnp.pi * t) + targets, 0, 1)


@functools.partial(jax.jit, static_argnames="count")
def _search(
    problem: Problem, key: jax.Array, count: int, iterations: int, threshold: float
) -> jax.Array:
    def iterate(number: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        moths, flames, costs = state
        costs = jnp.concatenate([costs, fitness(problem, (moths > threshold) * 1.0)])
        best = jnp.argsort(costs)[:count]
        flames = jnp.concatenate([flames, moths])[best]
        draws = jax.random.uniform(jax.random.fold_in(key, number), moths.shape)
        return fly(moths, flames, number / iterations, draws), flames, costs[best]

    moths = jax.random.uniform(jax.random.fold_in(key, 0), (count, problem.features.shape[1]))
    start = (moths, jnp.ones_like(moths), jnp.full(count, jnp.inf))
    return jax.lax.fori_loop(1, iterations + 1, iterate, start)[1][0] > threshold
