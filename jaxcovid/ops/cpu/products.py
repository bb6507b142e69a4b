"""Matrix products on a CPU, with bfloat16 in the one form that XLA does not first widen.

Both operands are bfloat16 and lie untransposed in memory, and the result is float32.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

_multiply = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


def product(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`x @ weights` in float32, with `x` first rounded to the weights' type."""
    return _product(x, weights) if weights.dtype == jnp.bfloat16 else x @ weights


def rounded(x: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(x.dtype)


def in_own_loop(multiply: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """A float32 product that XLA cannot merge with the transposes around it."""
    shape, always = (*x.shape[:-1], y.shape[-1]), jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, multiply, lambda *_: jnp.zeros(shape, jnp.float32), x, y)


def weight_gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
    """`x.mT @ dy` in the type of `x`."""
    if x.dtype != jnp.bfloat16:
        return x.mT @ dy
    return in_own_loop(_multiply, x.mT, dy.astype(x.dtype)).astype(x.dtype)


@jax.custom_vjp
def _product(x: jax.Array, weights: jax.Array) -> jax.Array:
    return _multiply(x.astype(weights.dtype), weights)


def _forward(x: jax.Array, weights: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    # Kept as integers: a loop would widen all the bfloat16 that it has saved, at every turn.
    bits = jax.lax.optimization_barrier(x.astype(weights.dtype).view(jnp.uint16))
    return _product(x, weights), (bits, weights)


def _backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    bits, weights = saved
    dx = in_own_loop(_multiply, dy.astype(weights.dtype), weights.mT)
    return dx, weight_gradient(bits.view(weights.dtype), dy)


_product.defvjp(_forward, _backward)
