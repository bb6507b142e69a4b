"""Two ways to steer XLA's CPU compiler. Neither changes a value."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

MAX_FOLDED_ROWS = 64


def in_own_loop(compute: Callable[..., Any], *operands: Any) -> Any:
    """Give a computation a loop of its own. JAX 0.10 fuses across a plain barrier."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(operands))
    if jax.default_backend() != "cpu" or not traced:
        return compute(*operands)
    like = jax.eval_shape(compute, *operands)
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, compute, lambda *_: jax.tree.map(jnp.zeros_like, like), *operands)


def fold(combine: Callable[[jax.Array, jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    """Reduce the leading axis as elementwise steps. JAX 0.10's own reduction is 50 times slower."""
    while len(rows) > MAX_FOLDED_ROWS:
        # Whatever fused into the joining below would not vectorise.
        rows = in_own_loop(jnp.asarray, rows)
        half = len(rows) // 2
        rows = jnp.concatenate([combine(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return functools.reduce(combine, rows)
