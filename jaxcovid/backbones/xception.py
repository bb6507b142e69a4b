"""Xception (Chollet 2017)."""

from functools import partial

import flax.linen as nn
import jax

from jaxcovid.backbones.base import Backbone, Blocks
from jaxcovid.backbones.layers import Layers

# The widths of each block's separable convolutions. Those of two halve the map.
WIDTHS = ((128, 128), (256, 256), (728, 728), *[(728, 728, 728)] * 8, (728, 1024))


class Xception(Backbone):
    classifier = ("fc.",)

    @nn.nowrap
    def blocks(self) -> Blocks:
        yield "stem", _stem
        for number, widths in enumerate(WIDTHS, 1):
            yield f"block{number}", partial(_block, number=number, widths=widths)
        for number, width in ((3, 1536), (4, 2048)):
            yield f"conv{number}", partial(_exit, number=number, width=width)


def _stem(net: Layers, x: jax.Array) -> jax.Array:
    x = net.conv(x, "conv1", 32, 3, stride=2, padded=False, norm="bn1", act=nn.relu)
    return net.conv(x, "conv2", 64, 3, padded=False, norm="bn2", act=nn.relu)


def _separable(net: Layers, x: jax.Array, name: str, norm: str, width: int) -> jax.Array:
    x = net.conv(x, f"{name}.conv1", None, 3, bias=False)
    return net.conv(x, f"{name}.pointwise", width, norm=norm)


def _block(net: Layers, x: jax.Array, number: int, widths: tuple[int, ...]) -> jax.Array:
    name, y = f"block{number}", x
    for index, width in enumerate(widths):
        # timm numbers activations too, and the first block opens without one.
        position = 3 * index + (number > 1)
        y = nn.relu(y) if position else y
        y = _separable(net, y, f"{name}.rep.{position}", f"{name}.rep.{position + 1}", width)
    if len(widths) == 3:
        return x + y
    shortcut = net.conv(x, f"{name}.skip", widths[-1], stride=2, norm=f"{name}.skipbn")
    return shortcut + net.max_pool(y, 3, 2, 1)


def _exit(net: Layers, x: jax.Array, number: int, width: int) -> jax.Array:
    return nn.relu(_separable(net, x, f"conv{number}", f"bn{number}", width))
