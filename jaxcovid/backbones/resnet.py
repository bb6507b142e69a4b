"""Bottleneck ResNet (He et al. 2016), with the stride on the 3 x 3 convolution."""

from functools import partial

import flax.linen as nn
import jax

from jaxcovid import ops
from jaxcovid.backbones.cnn import Backbone, Blocks
from jaxcovid.backbones.layers import Layers


class ResNet(Backbone):
    depths: tuple[int, ...] = (3, 4, 6, 3)

    classifier = ("fc.",)

    @nn.nowrap
    def blocks(self) -> Blocks:
        yield "stem", _stem
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                name = f"layer{stage + 1}.{index}"
                stride = 2 if stage > 0 and index == 0 else 1
                yield name, partial(_bottleneck, name=name, width=64 << stage, stride=stride)


def _stem(net: Layers, x: jax.Array) -> jax.Array:
    # ReLU commutes with the maximum, and after it there is a quarter as much to do.
    return ops.relu(net.max_pool(net.conv(x, "conv1", 64, 7, stride=2, norm="bn1"), 3, 2, 1))


def _bottleneck(net: Layers, x: jax.Array, name: str, width: int, stride: int) -> jax.Array:
    y = net.conv(x, f"{name}.conv1", width, norm=f"{name}.bn1", act=ops.relu)
    y = net.conv(y, f"{name}.conv2", width, 3, stride=stride, norm=f"{name}.bn2", act=ops.relu)
    y = net.conv(y, f"{name}.conv3", 4 * width, norm=f"{name}.bn3")
    if x.shape != y.shape:
        shortcut = f"{name}.downsample"
        x = net.conv(x, f"{shortcut}.0", 4 * width, stride=stride, norm=f"{shortcut}.1")
    return ops.store(ops.relu(x + y), net.policy)
