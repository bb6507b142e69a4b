"""Squeeze-and-excitation (Hu et al. 2018)."""

import flax.linen as nn
import jax

from jaxcovid import ops
from jaxcovid.heads.layers import Dense


class SqueezeExcite(nn.Module):
    """`x * sigmoid(W2 relu(W1 mean(x)))` on `[batch, height, width, channels]`.

    Attributes:
        ratio: How many times narrower the hidden layer is than the input.

    Example:
        >>> x = jax.numpy.ones((2, 7, 7, 32))
        >>> block = SqueezeExcite()
        >>> block.apply(block.init(jax.random.key(0), x), x).shape
        (2, 7, 7, 32)
    """

    ratio: int = 16
    policy: ops.Policy = ops.FLOAT32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        channels = x.shape[-1]
        squeeze = Dense(max(channels // self.ratio, 1), self.policy, name="squeeze")
        excite = Dense(channels, self.policy, name="excite")
        return x * nn.sigmoid(excite(nn.relu(squeeze(x.mean((1, 2))))))[:, None, None]
