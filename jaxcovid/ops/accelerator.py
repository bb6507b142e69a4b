"""The paths of GPUs and TPUs that are not XLA's own."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.ops.plain import plain_pool

# A pixel's area in a cell is a whole number of up to `cells ** 2`, and bfloat16 holds those to 256.
BFLOAT16_MAX_CELLS = 16


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def max_pool(
    x: jax.Array, size: int, stride: int, padding: int, sides: tuple[int, ...]
) -> jax.Array:
    """`sides` are the input's. The backward pass gathers by a byte that names each window's winner.

    XLA's own would search the windows again, and then scatter.
    """
    return plain_pool(x, jax.lax.max, -jnp.inf, size, stride, padding)


def _forward(
    x: jax.Array, size: int, stride: int, padding: int, _: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    x = jnp.pad(x, ((0, 0), *[(padding, padding)] * 2, (0, 0)), constant_values=-jnp.inf)
    rows, columns = (side - size + 1 for side in x.shape[1:3])
    taps = [
        jax.lax.slice(
            x, (0, i, j, 0), (len(x), i + rows, j + columns, x.shape[3]), (1, stride, stride, 1)
        )
        for i, j in itertools.product(range(size), repeat=2)
    ]
    best, winner = taps[0], jnp.zeros(taps[0].shape, np.min_scalar_type(len(taps)))
    for place, tap in enumerate(taps[1:], 1):
        best, winner = jnp.maximum(best, tap), jnp.where(tap > best, place, winner)
    return best, winner


def _backward(
    size: int, stride: int, padding: int, sides: tuple[int, ...], winner: jax.Array, dy: jax.Array
) -> tuple[jax.Array]:
    def spread(place: int) -> jax.Array:
        margins = [
            (start - padding, side + padding - start - (count - 1) * stride - 1, stride - 1)
            for start, side, count in zip(divmod(place, size), sides, dy.shape[1:3], strict=True)
        ]
        own = jnp.where(winner == place, dy, 0)
        return jax.lax.pad(own, jnp.zeros((), dy.dtype), [(0, 0, 0), *margins, (0, 0, 0)])

    return (sum(map(spread, range(1, size * size)), spread(0)),)


max_pool.defvjp(_forward, _backward)


def pool_by_areas(x: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
    """Weighted means in float32, by one product that reads the maps once, in their own type.

    `rows[cell, row]` and `columns[cell, column]` are whole numbers, and a cell's add up to the side.
    """
    if max(len(rows), len(columns)) > BFLOAT16_MAX_CELLS or x.dtype != jnp.bfloat16:
        x = x.astype(jnp.float32)
    # One product for all images would put the channels first, which XLA's tiling can fail to undo.
    areas = jnp.tile(jnp.kron(rows, columns).astype(x.dtype), (len(x), 1, 1))
    flat = x.reshape(len(x), -1, x.shape[-1])
    sums = jnp.einsum(
        "bgp,bpc->bgc", areas, flat, precision="highest", preferred_element_type=jnp.float32
    )
    return (sums / flat.shape[1]).reshape(len(x), len(rows), len(columns), -1)


@jax.custom_jvp
def add_rounded(x: jax.Array, shared: jax.Array) -> jax.Array:
    """A sum in the type of `x`, which cuDNN takes into a convolution. The gradient sums in float32."""
    return x + shared.astype(x.dtype)


@add_rounded.defjvp
def _add_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[Any, Any]:
    y = add_rounded(*primals)
    return y, tangents[0] + jnp.broadcast_to(tangents[1], y.shape).astype(y.dtype)
