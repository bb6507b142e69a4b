"""Depthwise convolution as shifted multiply-adds."""

import functools
import operator

import jax

from jaxcovid.ops.windows import Pair, pad, taps


def depthwise(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> jax.Array:
    """Convolve each channel of `x` with its own slice of `kernel[rows, columns, 1, channels]`."""
    shifted = taps(pad(x, padding), kernel.shape[:2], stride)
    weights = kernel.reshape(-1, kernel.shape[-1])
    return functools.reduce(operator.add, (tap * weights[i] for i, tap in enumerate(shifted)))
