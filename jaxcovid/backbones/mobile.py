"""MobileNet v1 (Howard et al. 2017), v2 (Sandler et al. 2018) and EfficientNet (Tan and Le 2019).

All three are stacks of depthwise-separable blocks, and differ in the table that lays them out.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxcovid import ops
from jaxcovid.backbones.cnn import Backbone, Blocks
from jaxcovid.backbones.layers import Layers


class Stage(NamedTuple):
    depth: int
    width: int
    stride: int
    expansion: int = 1
    kernel: int = 3


class _Separable(Backbone):
    layout: ClassVar[tuple[Stage, ...]]
    head_width: ClassVar[int | None] = 1280
    # Blocks end without an activation, and add their input where the shapes allow it.
    linear_bottleneck: ClassVar[bool] = True
    squeeze_excite: ClassVar[bool] = False

    classifier = ("classifier.",)

    @nn.nowrap
    def activation(self, x: jax.Array) -> jax.Array:
        return nn.relu6(x)

    @nn.nowrap
    def blocks(self) -> Blocks:
        act = self.activation
        yield "stem", lambda net, x: net.conv(x, "conv_stem", 32, 3, stride=2, norm="bn1", act=act)
        for number, stage in enumerate(self.layout):
            for index in range(stage.depth):
                name = f"blocks.{number}.{index}"
                shape = stage._replace(stride=1) if index else stage
                yield name, partial(self._block, name=name, stage=shape)
        if width := self.head_width:
            yield "conv_head", lambda net, x: net.conv(x, "conv_head", width, norm="bn2", act=act)

    @nn.nowrap
    def _block(self, net: Layers, x: jax.Array, name: str, stage: Stage) -> jax.Array:
        norms = (f"{name}.bn{number}" for number in (1, 2, 3))
        channels, act, y = x.shape[-1], self.activation, x
        if stage.expansion > 1:
            wide = channels * stage.expansion
            y = net.conv(y, f"{name}.conv_pw", wide, norm=next(norms), act=act)
        y = net.conv(
            y, f"{name}.conv_dw", None, stage.kernel, stride=stage.stride, norm=next(norms), act=act
        )
        if self.squeeze_excite:
            gate = y.mean((1, 2), keepdims=True, dtype=jnp.float32)
            gate = net.conv(gate, f"{name}.se.conv_reduce", channels // 4, act=act)
            y = y * net.conv(gate, f"{name}.se.conv_expand", y.shape[-1], act=nn.sigmoid)
        projection = "conv_pwl" if stage.expansion > 1 else "conv_pw"
        y = net.conv(y, f"{name}.{projection}", stage.width, norm=next(norms))
        if not self.linear_bottleneck:
            return act(y)
        return x + y if x.shape == y.shape else y


class MobileNetV1(_Separable):
    layout = (
        Stage(1, 64, 1),
        Stage(2, 128, 2),
        Stage(2, 256, 2),
        Stage(6, 512, 2),
        Stage(2, 1024, 2),
    )
    head_width = None
    linear_bottleneck = False


class MobileNetV2(_Separable):
    layout = (
        Stage(1, 16, 1),
        Stage(2, 24, 2, 6),
        Stage(3, 32, 2, 6),
        Stage(4, 64, 2, 6),
        Stage(3, 96, 1, 6),
        Stage(3, 160, 2, 6),
        Stage(1, 320, 1, 6),
    )


class EfficientNetB0(_Separable):
    layout = (
        Stage(1, 16, 1),
        Stage(2, 24, 2, 6),
        Stage(2, 40, 2, 6, 5),
        Stage(3, 80, 2, 6),
        Stage(3, 112, 1, 6, 5),
        Stage(4, 192, 2, 6, 5),
        Stage(1, 320, 1, 6),
    )
    squeeze_excite = True

    @nn.nowrap
    def activation(self, x: jax.Array) -> jax.Array:
        return ops.silu(x, self.policy)
