"""Matrix products on a CPU, with bfloat16 in the one form that XLA does not first widen.

Both operands are bfloat16 and lie untransposed in memory, and the result is float32.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

# Activations this wide may be `rounded` ones, whose conversion XLA can skip if it is its own.
WIDE = 256

_multiply = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


def product(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`x @ weights` in float32, with `x` first rounded to the weights' type."""
    return _product(x, weights) if weights.dtype == jnp.bfloat16 else x @ weights


def rounded(x: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(x.dtype)


def to_bfloat16(x: jax.Array) -> jax.Array:
    """Add half a last place to float32, and cut the rest off. XLA's way takes twice the steps."""
    power_of_two = (x.view(jnp.uint32) & jnp.uint32(0xFF800000)).view(jnp.float32)
    return ((x + power_of_two * 2**-8).view(jnp.uint32) >> 16).astype(jnp.uint16).view(jnp.bfloat16)


def in_own_loop(multiply: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """A float32 product that XLA cannot merge with the transposes around it."""
    shape, always = (*x.shape[:-1], y.shape[-1]), jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, multiply, lambda *_: jnp.zeros(shape, jnp.float32), x, y)


def weight_gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
    """`x.mT @ dy` in the type of `x`."""
    if x.dtype != jnp.bfloat16:
        return x.mT @ dy
    return in_own_loop(_multiply, x.mT, to_bfloat16(dy)).astype(x.dtype)


@jax.custom_vjp
def _product(x: jax.Array, weights: jax.Array) -> jax.Array:
    return _forward(x, weights)[0]


def _forward(x: jax.Array, weights: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    narrow = x.shape[-1] < WIDE and x.dtype == jnp.float32
    x = to_bfloat16(x) if narrow else x.astype(jnp.bfloat16)
    # Kept as integers: a loop would widen all the bfloat16 that it has saved, at every turn.
    return _multiply(x, weights), (jax.lax.optimization_barrier(x.view(jnp.uint16)), weights)


def _backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    bits, weights = saved
    dx = in_own_loop(_multiply, to_bfloat16(dy), weights.mT)
    return dx, weight_gradient(bits.view(weights.dtype), dy)


_product.defvjp(_forward, _backward)
