"""A training batch, and statistics over it that ignore padding rows and span devices."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

ENOUGH_IMAGES = 8


class BatchContext(NamedTuple):
    """What layers need to know in training. Passing None in its place means inference.

    Attributes:
        mask: 1 for a real row, 0 for padding.
        keys: A random key for each row, so that draws do not depend on the device count.
        axis_name: The device axis that the batch is spread over.
        rate: The weight of this batch in running averages.
        recompute: Memory is short: keep few activations for the backward pass.
    """

    mask: jax.Array
    keys: jax.Array | None = None
    axis_name: str | None = None
    rate: jax.Array | float = 0.1
    recompute: bool = False

    def moments(
        self, x: jax.Array, running: Sequence[jax.Array] = (), near: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Mean and variance of each channel.

        Args:
            running: The stored mean and variance. They stand in for the images that a batch lacks
                of `ENOUGH_IMAGES`, since an image's own moments would erase what sets it apart.
            near: Within some deviations of the mean. About it, both moments take one pass and one
                exchange. Without it, a first pass finds the mean.
        """
        rows = x.astype(jnp.float32).reshape(len(x), -1, x.shape[-1])
        centre = jax.lax.stop_gradient(self._average(rows)[0][0] if near is None else near)
        (offset, square), count = self._average(rows - centre, jnp.square(rows - centre))
        mean, variance = centre + offset, jnp.maximum(square - jnp.square(offset), 0)
        if not running:
            return mean, variance
        lacking, apart = jnp.maximum(1 - count / ENOUGH_IMAGES, 0), running[0] - mean
        spread = running[1] - variance + (1 - lacking) * jnp.square(apart)
        return mean + lacking * apart, variance + lacking * spread

    def blend(self, running: jax.Array, observed: jax.Array) -> jax.Array:
        return running + self.rate * (observed - running)

    def _average(self, *values: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights, count = self.mask[:, None, None] / values[0].shape[1], self.mask.sum()
        totals = jnp.stack([(rows * weights).sum((0, 1)) for rows in values])
        if self.axis_name is not None:
            totals, count = jax.lax.psum((totals, count), self.axis_name)
        return totals / jnp.maximum(count, 1), count
