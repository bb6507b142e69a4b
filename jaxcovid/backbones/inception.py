"""InceptionV3 (Szegedy et al. 2016), without the auxiliary classifier."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxcovid import ops
from jaxcovid.backbones.cnn import Backbone, Blocks
from jaxcovid.backbones.layers import Layers

Size = int | tuple[int, int]
ROW7, COLUMN7 = (1, 7), (7, 1)


class InceptionV3(Backbone):
    epsilon = 1e-3
    classifier = ("fc.", "AuxLogits.")
    min_size = 75

    @nn.nowrap
    def blocks(self) -> Blocks:
        yield "stem.1", _stem_first
        yield "stem.2", _stem_second
        mixed: dict[str, Callable[..., jax.Array]] = {
            "5b": partial(_mixed_5, pool_width=32),
            "5c": partial(_mixed_5, pool_width=64),
            "5d": partial(_mixed_5, pool_width=64),
            "6a": _reduce_6,
            "6b": partial(_mixed_6, width=128),
            "6c": partial(_mixed_6, width=160),
            "6d": partial(_mixed_6, width=160),
            "6e": partial(_mixed_6, width=192),
            "7a": _reduce_7,
            "7b": _mixed_7,
            "7c": _mixed_7,
        }
        for suffix, block in mixed.items():
            yield f"Mixed_{suffix}", partial(block, name=f"Mixed_{suffix}")


def _unit(
    net: Layers,
    x: jax.Array,
    name: str,
    width: int,
    size: Size = 1,
    stride: int = 1,
    padded: bool = True,
) -> jax.Array:
    return net.conv(
        x, f"{name}.conv", width, size,
        stride=stride, padded=padded and stride == 1, norm=f"{name}.bn", act=ops.relu,
    )  # fmt: skip


def _branch(
    net: Layers, x: jax.Array, name: str, *steps: tuple[int, Size], last_stride: int = 1
) -> jax.Array:
    for number, (width, size) in enumerate(steps, 1):
        stride = last_stride if number == len(steps) else 1
        x = _unit(net, x, f"{name}_{number}", width, size, stride)
    return x


def _pool_branch(net: Layers, x: jax.Array, name: str, width: int) -> jax.Array:
    return _unit(net, net.average_pool(x, 3, 1, 1), f"{name}.branch_pool", width)


def _join(*branches: jax.Array) -> jax.Array:
    return jnp.concatenate(branches, axis=-1)


def _stem_first(net: Layers, x: jax.Array) -> jax.Array:
    x = _unit(net, x, "Conv2d_1a_3x3", 32, 3, stride=2)
    x = _unit(net, x, "Conv2d_2a_3x3", 32, 3, padded=False)
    return net.max_pool(_unit(net, x, "Conv2d_2b_3x3", 64, 3), 3, 2)


def _stem_second(net: Layers, x: jax.Array) -> jax.Array:
    x = _unit(net, x, "Conv2d_3b_1x1", 80)
    return net.max_pool(_unit(net, x, "Conv2d_4a_3x3", 192, 3, padded=False), 3, 2)


def _mixed_5(net: Layers, x: jax.Array, name: str, pool_width: int) -> jax.Array:
    return _join(
        _unit(net, x, f"{name}.branch1x1", 64),
        _branch(net, x, f"{name}.branch5x5", (48, 1), (64, 5)),
        _branch(net, x, f"{name}.branch3x3dbl", (64, 1), (96, 3), (96, 3)),
        _pool_branch(net, x, name, pool_width),
    )


def _reduce_6(net: Layers, x: jax.Array, name: str) -> jax.Array:
    return _join(
        _unit(net, x, f"{name}.branch3x3", 384, 3, stride=2),
        _branch(net, x, f"{name}.branch3x3dbl", (64, 1), (96, 3), (96, 3), last_stride=2),
        net.max_pool(x, 3, 2),
    )


def _mixed_6(net: Layers, x: jax.Array, name: str, width: int) -> jax.Array:
    double = (width, 1), (width, COLUMN7), (width, ROW7), (width, COLUMN7), (192, ROW7)
    return _join(
        _unit(net, x, f"{name}.branch1x1", 192),
        _branch(net, x, f"{name}.branch7x7", (width, 1), (width, ROW7), (192, COLUMN7)),
        _branch(net, x, f"{name}.branch7x7dbl", *double),
        _pool_branch(net, x, name, 192),
    )


def _reduce_7(net: Layers, x: jax.Array, name: str) -> jax.Array:
    factored = (192, 1), (192, ROW7), (192, COLUMN7), (192, 3)
    return _join(
        _branch(net, x, f"{name}.branch3x3", (192, 1), (320, 3), last_stride=2),
        _branch(net, x, f"{name}.branch7x7x3", *factored, last_stride=2),
        net.max_pool(x, 3, 2),
    )


def _mixed_7(net: Layers, x: jax.Array, name: str) -> jax.Array:
    single = _branch(net, x, f"{name}.branch3x3", (384, 1))
    double = _branch(net, x, f"{name}.branch3x3dbl", (448, 1), (384, 3))
    return _join(
        _unit(net, x, f"{name}.branch1x1", 320),
        _unit(net, single, f"{name}.branch3x3_2a", 384, (1, 3)),
        _unit(net, single, f"{name}.branch3x3_2b", 384, (3, 1)),
        _unit(net, double, f"{name}.branch3x3dbl_3a", 384, (1, 3)),
        _unit(net, double, f"{name}.branch3x3dbl_3b", 384, (3, 1)),
        _pool_branch(net, x, name, 192),
    )
