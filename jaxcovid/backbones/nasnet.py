"""NASNet-A Large (Zoph et al. 2018).

A cell reads the two cells before it. So that the network can still be cut anywhere, each block
hands on one array: its own map, and behind it, as more channels, what the next needs of an older one.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid import ops
from jaxcovid.backbones.cnn import Backbone, Blocks
from jaxcovid.backbones.layers import Layers

WIDTH = 168
CELLS_PER_STAGE = 6


class NASNetLarge(Backbone):
    epsilon = 1e-3
    classifier = ("last_linear.",)

    @nn.nowrap
    def blocks(self) -> Blocks:
        yield "stem", _stem
        for stage in range(3):
            width = WIDTH << stage
            if stage:
                name = f"reduction_cell_{stage - 1}"
                yield name, partial(_reduction_block, name=name, width=width)
            for index in range(CELLS_PER_STAGE):
                name = f"cell_{stage * CELLS_PER_STAGE + index}"
                own = 6 * width if index else 4 * width if stage else 2 * width
                last = (stage, index) == (2, CELLS_PER_STAGE - 1)
                yield name, partial(_normal_block, name=name, width=width, own=own, last=last)


def _stem(net: Layers, x: jax.Array) -> jax.Array:
    start = net.conv(x, "conv0.conv", 96, 3, stride=2, padded=False, norm="conv0.bn")
    recent = _squeeze(net, start, "cell_stem_0.conv_1x1", WIDTH // 4)
    first = _join(*_reduction_cell(net, "cell_stem_0", recent, start))
    recent = _squeeze(net, first, "cell_stem_1.conv_1x1", WIDTH // 2)
    older = _from_halves(net, "cell_stem_1", _join(*_halves(start)), WIDTH // 2)
    return _join(*_reduction_cell(net, "cell_stem_1", recent, older), *_halves(first))


def _normal_block(
    net: Layers, x: jax.Array, name: str, width: int, own: int, last: bool
) -> jax.Array:
    recent = _squeeze(net, x[..., :own], f"{name}.conv_1x1", width)
    if own == 6 * width:
        older = _squeeze(net, x[..., own:], f"{name}.conv_prev_1x1", width)
    else:
        older = _from_halves(net, name, x[..., own:], width)
    branch = partial(_branch, net, name, width)
    parts = (
        older,
        branch("0_left", recent, 5) + branch("0_right", older, 3),
        branch("1_left", older, 5) + branch("1_right", older, 3),
        _local_mean(net, recent) + older,
        2 * _local_mean(net, older),
        branch("4_left", recent, 3) + recent,
    )
    return ops.relu(_join(*parts)) if last else _join(*parts, x[..., :own])


def _reduction_block(net: Layers, x: jax.Array, name: str, width: int) -> jax.Array:
    before, earlier = jnp.split(x, 2, axis=-1)
    recent = _squeeze(net, before, f"{name}.conv_1x1", width)
    older = _squeeze(net, earlier, f"{name}.conv_prev_1x1", width)
    return _join(*_reduction_cell(net, name, recent, older), *_halves(earlier))


def _reduction_cell(net: Layers, name: str, recent: jax.Array, older: jax.Array) -> list[jax.Array]:
    branch = partial(_branch, net, name, recent.shape[-1])
    largest = net.max_pool(_pad_same(recent, 3, -np.inf), 3, 2)
    inner = branch("0_left", recent, 5, 2) + branch("0_right", older, 7, 2)
    first = largest + branch("1_right", older, 7, 2)
    return [
        first,
        _local_mean(net, recent, 2) + branch("2_right", older, 5, 2),
        _local_mean(net, inner) + first,
        branch("4_left", inner, 3) + largest,
    ]


def _branch(
    net: Layers, cell: str, width: int, place: str, x: jax.Array, size: int, stride: int = 1
) -> jax.Array:
    """Two separable convolutions, each after a ReLU."""
    name = f"{cell}.comb_iter_{place}"
    for number, step in ((1, stride), (2, 1)):
        layer = f"{name}.separable_{number}"
        x = _pad_same(ops.relu(x), size) if step > 1 else ops.relu(x)
        x = net.conv(
            x, f"{layer}.depthwise_conv2d", None, size, stride=step, padded=step == 1, bias=False
        )
        x = net.conv(x, f"{layer}.pointwise_conv2d", width, norm=f"{name}.bn_sep_{number}")
    return x


def _squeeze(net: Layers, x: jax.Array, name: str, width: int) -> jax.Array:
    return net.conv(ops.relu(x), f"{name}.conv", width, norm=f"{name}.bn")


def _halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The pixels at even and at odd positions: all that a cell reads of a map twice its size."""
    return x[:, ::2, ::2], jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))[:, 1::2, 1::2]


def _from_halves(net: Layers, name: str, halves: jax.Array, width: int) -> jax.Array:
    paths = (
        net.conv(ops.relu(half), f"{name}.path_{number}.conv", width // 2, bias=False)
        for number, half in enumerate(jnp.split(halves, 2, axis=-1), 1)
    )
    return net.norm(_join(*paths), f"{name}.final_path_bn")


def _local_mean(net: Layers, x: jax.Array, stride: int = 1) -> jax.Array:
    """The 3 x 3 mean, not counting the padding."""
    sides = jax.lax.padtype_to_pads(x.shape[1:3], (3, 3), (stride, stride), "SAME")
    rows, columns = (
        np.convolve(np.pad(np.ones(size), side), np.ones(3), "valid")[::stride]
        for size, side in zip(x.shape[1:3], sides, strict=True)
    )
    means = net.average_pool(jnp.pad(x, ((0, 0), *sides, (0, 0))), 3, stride)
    return means * (9 / np.outer(rows, columns))[..., None].astype(x.dtype)


def _pad_same(x: jax.Array, size: int, value: float = 0.0) -> jax.Array:
    """TensorFlow's padding for a stride of 2, which is the larger at the end."""
    sides = jax.lax.padtype_to_pads(x.shape[1:3], (size, size), (2, 2), "SAME")
    return jnp.pad(x, ((0, 0), *sides, (0, 0)), constant_values=value)


def _join(*maps: jax.Array) -> jax.Array:
    return jnp.concatenate(maps, axis=-1)
