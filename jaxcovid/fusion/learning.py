"""Gradient learning of a general capacity."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.fusion.checks import check_fit_data
from jaxcovid.fusion.constructors import capacity
from jaxcovid.fusion.fitting import TooLargeError
from jaxcovid.fusion.measures import Capacity
from jaxcovid.fusion.mobius import membership

MAX_MEMBERS, MAX_DENSE_MEMBERS = 12, 6
FLOOR = 1e-6
# Rows past this many scores are left out at random: they would not move a table this small.
MAX_SCORES = 1 << 20
ROW_MULTIPLE = 128
LEARNING_RATE = 0.1


def learn_capacity(
    scores: Any, labels: Any, *, strength: float = 10.0, steps: int = 300, seed: int = 0
) -> Capacity:
    """The capacity whose Choquet integral has the least log loss on validation scores.

    It is monotone by construction: a set is worth its best subset plus a positive step.

    Args:
        strength: A pull towards the plain mean, `strength * members * mean((g - g_mean)^2)`,
            added to the loss *summed* over samples. It so fades as samples are added.
    """
    scores, labels = check_fit_data(scores, labels)
    members, samples, classes = scores.shape
    if members > MAX_MEMBERS:
        raise TooLargeError(f"a capacity is learned for at most {MAX_MEMBERS} members")
    if scores.size > MAX_SCORES:
        count = max(MAX_SCORES // (members * classes), ROW_MULTIPLE)
        kept = np.random.default_rng(seed).permutation(samples)[:count]
        scores, labels = scores[:, kept], labels[kept]
    # The integral is linear in the table: each drop between sorted scores weighs one set.
    order = np.argsort(-scores, axis=0)
    drops = -np.diff(np.take_along_axis(scores, order, axis=0), axis=0, append=0)
    sets = np.cumsum(1 << order, axis=0)
    true = np.eye(classes)[labels]
    # Rounding the size up lets the folds of a cross-fit share one compiled program.
    padding = ((0, 0), (0, -len(labels) % ROW_MULTIPLE), (0, 0))
    drops, sets, true = (np.pad(part, padding[-part.ndim :]) for part in (drops, sets, true))
    return capacity(_descend(drops, sets, true, strength, steps))


@jax.jit
def _descend(
    drops: jax.Array, sets: jax.Array, true: jax.Array, strength: float, steps: int
) -> jax.Array:
    import optax

    members, _, classes = drops.shape
    inside = membership(members)
    sizes = inside.sum(0)
    masks = np.arange(1 << members)
    subsets = np.where(inside, masks ^ (1 << np.arange(members))[:, None], 0)

    def table(log_steps: jax.Array) -> jax.Array:
        def grow(size: jax.Array, values: jax.Array) -> jax.Array:
            return jnp.where(sizes == size, values[subsets].max(0) + jnp.exp(log_steps), values)

        values = jax.lax.fori_loop(1, members + 1, grow, jnp.zeros_like(log_steps))
        return values / values[-1]

    def looked_up(values: jax.Array) -> jax.Array:
        fused = (drops * values[sets]).sum(0)
        return jnp.stack([(true * fused).sum(-1), fused.sum(-1)])

    true_and_total: Callable[[jax.Array], jax.Array] = looked_up
    if members <= MAX_DENSE_MEMBERS:
        # That is linear, and for a small table its matrix is faster than looking values up.
        matrix = jax.jacfwd(looked_up)(jnp.zeros(len(masks)))
        true_and_total = functools.partial(jnp.matmul, matrix, precision="highest")

    def loss(log_steps: jax.Array) -> jax.Array:
        values = table(log_steps)
        own, whole = true_and_total(values)
        log_loss = -(true.sum(-1) * jnp.log((own + FLOOR) / (whole + FLOOR * classes))).sum()
        return log_loss + strength * members * jnp.square(values - sizes / members).mean()

    optimiser = optax.adam(lambda step: LEARNING_RATE * (1 - step / steps))

    def step(_: int, state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        updates, moments = optimiser.update(jax.grad(loss)(state[0]), state[1])
        return state[0] + updates, moments

    start = jnp.zeros(1 << members)
    return table(jax.lax.fori_loop(0, steps, step, (start, optimiser.init(start)))[0])
