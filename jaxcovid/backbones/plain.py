"""Small networks that the papers train from scratch."""

from functools import partial

import flax.linen as nn
import jax

from jaxcovid import ops
from jaxcovid.backbones.cnn import Backbone, Blocks
from jaxcovid.backbones.layers import Layers


class PlainCNN(Backbone):
    """Blocks of padded convolution, batch norm, ReLU and max pooling."""

    widths: tuple[int, ...] = (16, 32, 64, 64, 128)
    kernel: int = 3
    pool: int = 2

    @nn.nowrap
    def blocks(self) -> Blocks:
        for number, width in enumerate(self.widths, 1):
            yield f"block{number}", partial(self._block, name=f"block{number}", width=width)

    @nn.nowrap
    def _block(self, net: Layers, x: jax.Array, name: str, width: int) -> jax.Array:
        x = net.conv(x, f"{name}.conv", width, self.kernel, norm=f"{name}.bn")
        return ops.relu(net.max_pool(x, self.pool, self.pool))
