"""Xception (Chollet 2017), and the aligned form of it in DeepLab v3+ (Chen et al. 2018).

Both have the same stages and widths. The aligned one strides where the first pools, and has batch
norm after its depthwise convolutions too.
"""

from functools import partial

import flax.linen as nn
import jax

from jaxcovid import ops
from jaxcovid.backbones.cnn import Backbone, Blocks
from jaxcovid.backbones.layers import Activation, Layers

# The widths of each block's separable convolutions. Those of two halve the map.
WIDTHS = ((128, 128), (256, 256), (728, 728), *[(728, 728, 728)] * 8, (728, 1024))


class AlignedXception(Backbone):
    """timm's `xception41`."""

    epsilon = 1e-3
    classifier = ("head.",)

    @nn.nowrap
    def blocks(self) -> Blocks:
        yield "stem", _aligned_stem
        for index, widths in enumerate(WIDTHS):
            yield (
                f"block{index + 1}",
                partial(_aligned_block, name=f"blocks.{index}", widths=widths),
            )
        yield "conv3", lambda net, x: _aligned_exit(net, _aligned_exit(net, x, 1, 1536), 2, 1536)
        yield "conv4", partial(_aligned_exit, number=3, width=2048)


class Xception(Backbone):
    """timm's `legacy_xception`."""

    classifier = ("fc.",)

    @nn.nowrap
    def blocks(self) -> Blocks:
        yield "stem", _stem
        for number, widths in enumerate(WIDTHS, 1):
            yield f"block{number}", partial(_block, number=number, widths=widths)
        for number, width in ((3, 1536), (4, 2048)):
            yield f"conv{number}", partial(_exit, number=number, width=width)


def _stem(net: Layers, x: jax.Array) -> jax.Array:
    x = net.conv(x, "conv1", 32, 3, stride=2, padded=False, norm="bn1", act=ops.relu)
    return net.conv(x, "conv2", 64, 3, padded=False, norm="bn2", act=ops.relu)


def _separable(net: Layers, x: jax.Array, name: str, norm: str, width: int) -> jax.Array:
    x = net.conv(x, f"{name}.conv1", None, 3, bias=False)
    return net.conv(x, f"{name}.pointwise", width, norm=norm)


def _block(net: Layers, x: jax.Array, number: int, widths: tuple[int, ...]) -> jax.Array:
    name, y = f"block{number}", x
    for index, width in enumerate(widths):
        # timm numbers activations too, and the first block opens without one.
        position = 3 * index + (number > 1)
        y = ops.relu(y) if position else y
        y = _separable(net, y, f"{name}.rep.{position}", f"{name}.rep.{position + 1}", width)
    if len(widths) == 3:
        return x + y
    shortcut = net.conv(x, f"{name}.skip", widths[-1], stride=2, norm=f"{name}.skipbn")
    return shortcut + net.max_pool(y, 3, 2, 1)


def _exit(net: Layers, x: jax.Array, number: int, width: int) -> jax.Array:
    return ops.relu(_separable(net, x, f"conv{number}", f"bn{number}", width))


def _aligned_stem(net: Layers, x: jax.Array) -> jax.Array:
    x = net.conv(x, "stem.0.conv", 32, 3, stride=2, norm="stem.0.bn", act=ops.relu)
    return net.conv(x, "stem.1.conv", 64, 3, norm="stem.1.bn", act=ops.relu)


def _aligned_separable(
    net: Layers, x: jax.Array, name: str, width: int, stride: int = 1, act: Activation | None = None
) -> jax.Array:
    x = net.conv(x, f"{name}.conv_dw", None, 3, stride=stride, norm=f"{name}.bn_dw", act=act)
    return net.conv(x, f"{name}.conv_pw", width, norm=f"{name}.bn_pw", act=act)


def _aligned_block(net: Layers, x: jax.Array, name: str, widths: tuple[int, ...]) -> jax.Array:
    halves, y = len(widths) == 2, x
    for number, width in enumerate((*widths[:2], widths[-1]), 1):
        stride = 2 if halves and number == 3 else 1
        y = _aligned_separable(net, ops.relu(y), f"{name}.stack.conv{number}", width, stride)
    if halves:
        shortcut = f"{name}.shortcut"
        x = net.conv(x, f"{shortcut}.conv", widths[-1], stride=2, norm=f"{shortcut}.bn")
    return x + y


def _aligned_exit(net: Layers, x: jax.Array, number: int, width: int) -> jax.Array:
    return _aligned_separable(net, x, f"blocks.12.stack.conv{number}", width, act=ops.relu)
