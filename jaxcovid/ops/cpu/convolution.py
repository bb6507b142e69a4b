"""The choice among the CPU's convolutions, by shape and precision."""

import math

import jax
import jax.numpy as jnp

from jaxcovid.ops.cpu.depthwise import depthwise
from jaxcovid.ops.cpu.direct import direct
from jaxcovid.ops.cpu.products import product
from jaxcovid.ops.cpu.windows import Pair, pad, taps, total
from jaxcovid.ops.cpu.winograd import is_transformed, transform_kernel, winograd
from jaxcovid.ops.plain import plain_conv

# Below these, Winograd's transforms cost more than the products that they save.
WINOGRAD_MIN_CHANNELS = 32
WINOGRAD_MIN_SIDE = 10
# Smaller maps repay the reading of its larger kernels only in a batch.
WINOGRAD_MIN_BATCHED_SIDE, WINOGRAD_MIN_BATCH = 7, 6
WINOGRAD_WINDOWS = ((3, 3), (5, 5), (1, 7), (7, 1))
# Thinner layers and larger maps are bound by memory, and are as fast in float32.
BFLOAT16_MIN_CHANNEL_PAIRS, BFLOAT16_MAX_SIDE = 80 * 80, 64


def conv(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> jax.Array:
    """Float32 `x` with a kernel from `prepare_kernel`."""
    if is_transformed(kernel):
        return winograd(x, kernel, padding)
    if kernel.shape[:3] == (1, 1, x.shape[-1]):
        x = pad(x, padding) if stride == 1 else taps(pad(x, padding), (1, 1), stride)[0]
        return product(x.reshape(-1, x.shape[-1]), kernel[0, 0]).reshape(*x.shape[:-1], -1)
    if min(kernel.shape[:2]) < stride:  # some inputs meet no tap, which the backward passes assume
        return plain_conv(x, kernel.astype(x.dtype), stride, padding)
    return (depthwise if kernel.shape[2] < x.shape[-1] else direct)(x, kernel, stride, padding)


@jax.custom_vjp
def add_to_each(x: jax.Array, shared: jax.Array) -> jax.Array:
    """Its gradient adds images one by one: XLA's sum of them is far slower."""
    return x + shared


add_to_each.defvjp(lambda x, shared: (x + shared, None), lambda _, dy: (dy, total(list(dy))))


def prepare_kernel(
    kernel: jax.Array, shape: tuple[int, ...], stride: int, bfloat16: bool
) -> jax.Array:
    if is_transformed(kernel) or (bfloat16 and kernel.dtype == jnp.bfloat16):
        return kernel
    if kernel.shape[:2] == (1, 1):
        return kernel.astype(jnp.bfloat16 if bfloat16 else jnp.float32)
    wide = min(kernel.shape[2:]) >= WINOGRAD_MIN_CHANNELS
    rounds = bfloat16 and wide and math.prod(kernel.shape[2:]) >= BFLOAT16_MIN_CHANNEL_PAIRS
    side = WINOGRAD_MIN_BATCHED_SIDE if shape[0] >= WINOGRAD_MIN_BATCH else WINOGRAD_MIN_SIDE
    if stride > 1 or kernel.shape[:2] not in WINOGRAD_WINDOWS or not wide or min(shape[1:3]) < side:
        return kernel.astype(jnp.bfloat16) if rounds else kernel
    # Larger tiles and kernels magnify rounding, so bfloat16 gets the smallest only.
    if rounds and kernel.shape[:2] == (3, 3) and min(shape[1:3]) <= BFLOAT16_MAX_SIDE:
        return transform_kernel(kernel, 2).astype(jnp.bfloat16)
    return transform_kernel(kernel, 4)
