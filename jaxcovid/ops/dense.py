"""Dense layers whose weights are far larger than a CPU's cache, taken a block of rows at a time."""

import jax
import jax.numpy as jnp

from jaxcovid.fusion.compiler import apart
from jaxcovid.ops.convolution import matmul
from jaxcovid.ops.hardware import Policy

LARGE = 1 << 22
BLOCK_ROWS = (512, 256, 128, 64)


def dense(x: jax.Array, weights: jax.Array, policy: Policy) -> jax.Array:
    """`x[batch, inputs] @ weights[inputs, outputs]`."""
    return (
        _blocked(x, weights)
        if x.ndim == 2 and _block(weights, policy)
        else matmul(x, weights, policy)
    )


def _block(weights: jax.Array, policy: Policy) -> int | None:
    suits = policy.cpu_paths and not policy.bfloat16 and weights.size >= LARGE
    return next((size for size in BLOCK_ROWS if suits and len(weights) % size == 0), None)


@jax.custom_vjp
def _blocked(x: jax.Array, weights: jax.Array) -> jax.Array:
    """XLA repacks the right operand of a product, which is slow unless it stays in cache."""
    size = _block(weights, Policy())
    parts = x.reshape(len(x), -1, size).swapaxes(0, 1), weights.reshape(-1, size, weights.shape[1])
    zeros = jnp.zeros((len(x), weights.shape[1]), x.dtype)
    return jax.lax.scan(lambda total, pair: (total + pair[0] @ pair[1], None), zeros, parts)[0]


def _backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weights = saved
    return apart(jnp.matmul, weights, dy.T).T, x.T @ dy


_blocked.defvjp(lambda x, weights: (_blocked(x, weights), (x, weights)), _backward)
