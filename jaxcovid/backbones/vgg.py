"""VGG (Simonyan and Zisserman 2015)."""

from functools import partial

import flax.linen as nn
import jax

from jaxcovid import ops
from jaxcovid.backbones.cnn import Backbone, Blocks
from jaxcovid.backbones.layers import Layers


class VGG(Backbone):
    depths: tuple[int, ...] = (2, 2, 3, 3, 3)

    classifier = ("pre_logits.", "head.")

    @property
    def small_map(self) -> int:
        # In float32, its kernels at 28 x 28 are larger than its maps.
        return super().small_map if self.policy.bfloat16 else 28 * 28

    @nn.nowrap
    def blocks(self) -> Blocks:
        position = 0  # timm numbers convolutions, activations and pools in one sequence
        widths = (64, 128, 256, 512, 512)
        for stage, (depth, width) in enumerate(zip(self.depths, widths, strict=True), 1):
            for index in range(1, depth + 1):
                yield f"block{stage}.conv{index}", partial(_conv, position=position, width=width)
                position += 2
            yield f"block{stage}.pool", _pool
            position += 1


def _conv(net: Layers, x: jax.Array, position: int, width: int) -> jax.Array:
    return net.conv(x, f"features.{position}", width, 3, act=ops.relu)


def _pool(net: Layers, x: jax.Array) -> jax.Array:
    return net.max_pool(x, 2, 2)
