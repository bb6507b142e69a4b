"""DarkNet-53 (Redmon and Farhadi 2018)."""

from functools import partial

import flax.linen as nn
import jax

from jaxcovid.backbones.cnn import Backbone, Blocks
from jaxcovid.backbones.layers import Layers


class DarkNet53(Backbone):
    classifier = ("head.",)

    @nn.nowrap
    def blocks(self) -> Blocks:
        yield "stem", partial(_unit, name="stem.conv1", width=32, size=3)
        for stage, depth in enumerate((1, 2, 8, 8, 4)):
            name = f"stages.{stage}.conv_down"
            yield name, partial(_unit, name=name, width=64 << stage, size=3, stride=2)
            for index in range(depth):
                name = f"stages.{stage}.blocks.{index}"
                yield name, partial(_residual, name=name)


def _unit(
    net: Layers, x: jax.Array, name: str, width: int, size: int, stride: int = 1
) -> jax.Array:
    norm = f"{name}.bn"
    return net.conv(x, f"{name}.conv", width, size, stride=stride, norm=norm, act=nn.leaky_relu)


def _residual(net: Layers, x: jax.Array, name: str) -> jax.Array:
    width = x.shape[-1]
    return x + _unit(net, _unit(net, x, f"{name}.conv1", width // 2, 1), f"{name}.conv2", width, 3)
