"""Dense layers whose weights are far larger than a CPU's cache, taken a block of rows at a time."""

import jax
import jax.numpy as jnp

from jaxcovid.ops.cpu.products import in_own_loop

LARGE = 1 << 22
BLOCK_ROWS = (512, 256, 128, 64)


def is_large(weights: jax.Array) -> bool:
    return weights.size >= LARGE and len(weights) % min(BLOCK_ROWS) == 0


@jax.custom_vjp
def blocked(x: jax.Array, weights: jax.Array) -> jax.Array:
    """XLA repacks the right operand of a product, which is slow unless it stays in cache."""
    size = next(size for size in BLOCK_ROWS if len(weights) % size == 0)
    parts = x.reshape(len(x), -1, size).swapaxes(0, 1), weights.reshape(-1, size, weights.shape[1])
    zeros = jnp.zeros((len(x), weights.shape[1]), x.dtype)
    return jax.lax.scan(lambda total, pair: (total + pair[0] @ pair[1], None), zeros, parts)[0]


def _backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weights = saved
    return in_own_loop(jnp.matmul, weights, dy.T).T, x.T @ dy


blocked.defvjp(lambda x, weights: (blocked(x, weights), (x, weights)), _backward)
