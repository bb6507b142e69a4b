"""The lambda of a Sugeno measure: the root of `1 + lam = prod(1 + lam g_i)` other than 0."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

Pair = tuple[jax.Array, jax.Array]
UNROLL = 8


@jax.jit
def solve_lambda(densities: jax.Array) -> jax.Array:
    """Lambda for `densities[members, ...]`. Differentiable; NaN where no measure exists.

    Adding members one at a time gives the whole set's worth G(lam), which rises with lam on
    [-1, inf). Solving G = 1 leaves out the false root at 0, so the sign cannot come out wrong.
    """
    excess = _sum_less_one(densities)

    def residual(lam: jax.Array) -> jax.Array:
        def add(sums: Pair, density: jax.Array) -> tuple[Pair, None]:
            worth, pairs = sums
            return (worth * (1 + lam * density) + density, pairs + worth * density), None

        zero = jnp.zeros_like(excess)
        (worth, pairs), _ = jax.lax.scan(add, (zero, zero), densities, unroll=UNROLL)
        # The two are equal. The first keeps its digits near lam = 0, the second near -1.
        return jnp.where(excess < 0.5, excess + lam * pairs, worth - 1)

    def search(function: Callable[[jax.Array], jax.Array], _: jax.Array) -> jax.Array:
        root = _bisect(function, excess)
        return jnp.where(excess == 0, 0, jnp.where(densities.max(0) == 1, -1, root))

    def solve_linear(function: Callable[[jax.Array], jax.Array], y: jax.Array) -> jax.Array:
        slope = function(jnp.ones_like(y))
        # The slope is 0 when one member has all the worth, and then lam changes nothing.
        return y * jnp.where(slope > 0, 1 / slope, 0)

    lam = jax.lax.custom_root(residual, jnp.zeros_like(excess), search, solve_linear)
    in_range = ((densities >= 0) & (densities <= 1)).all(0)
    return jnp.where(in_range & (((densities > 0).sum(0) > 1) | (excess == 0)), lam, jnp.nan)


def _sum_less_one(densities: jax.Array) -> jax.Array:
    """`sum - 1` with the rounding errors added back (Knuth's two-sum)."""

    def add(sums: Pair, term: jax.Array) -> tuple[Pair, None]:
        total, error = sums
        new = total + term
        part = new - total
        return (new, error + ((total - (new - part)) + (term - part))), None

    # Behind the barrier XLA cannot fold the constant into the terms, which would undo this.
    start = jax.lax.optimization_barrier(jnp.full_like(densities[0], -1))
    (total, error), _ = jax.lax.scan(add, (start, jnp.zeros_like(start)), densities)
    return total + error


def _bisect(function: Callable[[jax.Array], jax.Array], excess: jax.Array) -> jax.Array:
    """Bisect on log|lam|, which finds a root of any size to the same relative accuracy."""
    limits = jnp.finfo(excess.dtype)
    positive = excess < 0
    sign = jnp.where(positive, 1, -1).astype(excess.dtype)

    def halve(_: int, bounds: Pair) -> Pair:
        low, high = bounds
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        short = sign * function(sign * middle) < 0
        return jnp.where(short, middle, low), jnp.where(short, high, middle)

    low = jnp.full_like(excess, math.sqrt(limits.tiny))
    high = jnp.where(positive, limits.max / 4, 1).astype(excess.dtype)
    low, high = jax.lax.fori_loop(0, limits.bits, halve, (low, high))
    return jnp.maximum(sign * (low + high) / 2, -1)
