"""Sliding windows as strided slices, which XLA fuses into one loop on a CPU."""

import jax
import jax.numpy as jnp

Pair = tuple[int, int]


def pad(x: jax.Array, padding: Pair, value: float = 0.0) -> jax.Array:
    """Pad both ends of the two spatial axes of `[batch, height, width, channels]`."""
    if padding == (0, 0):
        return x
    rows, columns = padding
    return jnp.pad(x, ((0, 0), (rows, rows), (columns, columns), (0, 0)), constant_values=value)


def taps(x: jax.Array, window: Pair, stride: int) -> list[jax.Array]:
    """For each position in the window, in row order, the inputs that it meets."""
    batch, height, width, channels = x.shape
    rows, columns = height - window[0] + 1, width - window[1] + 1
    return [
        jax.lax.slice(
            x, (0, i, j, 0), (batch, i + rows, j + columns, channels), (1, stride, stride, 1)
        )
        for i in range(window[0])
        for j in range(window[1])
    ]
