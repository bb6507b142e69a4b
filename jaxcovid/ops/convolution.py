"""One convolution function, which picks the fastest path for the shape and the device."""

import math

import jax
import jax.numpy as jnp

from jaxcovid.fusion.compiler import fold
from jaxcovid.ops.depthwise import depthwise
from jaxcovid.ops.direct import direct, stock
from jaxcovid.ops.hardware import FLOAT32, Policy
from jaxcovid.ops.products import product
from jaxcovid.ops.windows import Pair, pad, taps
from jaxcovid.ops.winograd import is_transformed, transform_kernel, winograd

# Below these, Winograd's transforms cost more than the products that they save.
WINOGRAD_MIN_CHANNELS = 32
WINOGRAD_MIN_SIDE = 10
# Smaller maps repay the reading of its larger kernels only in a batch.
WINOGRAD_MIN_BATCHED_SIDE, WINOGRAD_MIN_BATCH = 7, 6
WINOGRAD_WINDOWS = ((3, 3), (5, 5), (1, 7), (7, 1))
# Thinner layers and larger maps are bound by memory, and are as fast in float32.
BFLOAT16_MIN_CHANNEL_PAIRS, BFLOAT16_MAX_SIDE = 80 * 80, 64


def matmul(x: jax.Array, weights: jax.Array, policy: Policy = FLOAT32) -> jax.Array:
    """`x[..., inputs] @ weights[inputs, outputs]`."""
    flat, weights = x.reshape(-1, x.shape[-1]), weights.astype(policy.operands)
    if policy.cpu_paths:
        flat = product(flat.astype(policy.activations), weights)
    else:
        flat = jnp.matmul(flat.astype(policy.operands), weights, precision=policy.precision)
    return flat.reshape(*x.shape[:-1], -1)


def conv(
    x: jax.Array,
    kernel: jax.Array,
    *,
    stride: int = 1,
    padding: Pair = (0, 0),
    policy: Policy = FLOAT32,
) -> jax.Array:
    """Convolve `x[batch, height, width, channels]`, zero-padded on both sides.

    `kernel` is `[rows, columns, inputs, outputs]`, or what `prepare_kernel` made of that.
    A kernel of one input channel on a wider `x` is depthwise.
    """
    kernel = prepare_kernel(kernel, x.shape, stride=stride, policy=policy)
    if is_transformed(kernel):
        return winograd(x.astype(policy.activations), kernel, padding)
    if not policy.cpu_paths:
        return stock(x, kernel, stride, padding, policy.precision)
    x = x.astype(policy.activations)
    if kernel.shape[:3] == (1, 1, x.shape[-1]):
        x = pad(x, padding) if stride == 1 else taps(pad(x, padding), (1, 1), stride)[0]
        return matmul(x, kernel[0, 0], policy)
    if min(kernel.shape[:2]) < stride:  # some inputs meet no tap, which the backward passes assume
        return stock(x, kernel.astype(x.dtype), stride, padding)
    return (depthwise if kernel.shape[2] < x.shape[-1] else direct)(x, kernel, stride, padding)


def store(x: jax.Array, policy: Policy = FLOAT32) -> jax.Array:
    """Keep `x` in memory in the operands' type. XLA would add a chain of residuals up at each use."""
    if not (policy.cpu_paths and policy.bfloat16):
        return x
    return jax.lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(x.dtype)


@jax.custom_vjp
def add_to_each(x: jax.Array, shared: jax.Array) -> jax.Array:
    """`x + shared[None]`. Its gradient adds images one by one: XLA's sum of them is far slower."""
    return x + shared


add_to_each.defvjp(lambda x, shared: (x + shared, None), lambda _, dy: (dy, fold(jnp.add, dy)))


def prepare_kernel(
    kernel: jax.Array, shape: tuple[int, ...], *, stride: int = 1, policy: Policy = FLOAT32
) -> jax.Array:
    """The part of `conv` that needs only the input's shape: do it once for fixed weights."""
    if is_transformed(kernel) or kernel.dtype == jnp.bfloat16 == policy.operands:
        return kernel
    if not policy.cpu_paths or kernel.shape[:2] == (1, 1):
        return kernel.astype(policy.operands)
    wide = min(kernel.shape[2:]) >= WINOGRAD_MIN_CHANNELS
    rounds = policy.bfloat16 and wide and math.prod(kernel.shape[2:]) >= BFLOAT16_MIN_CHANNEL_PAIRS
    side = WINOGRAD_MIN_BATCHED_SIDE if shape[0] >= WINOGRAD_MIN_BATCH else WINOGRAD_MIN_SIDE
    if stride > 1 or kernel.shape[:2] not in WINOGRAD_WINDOWS or not wide or min(shape[1:3]) < side:
        return kernel.astype(jnp.bfloat16) if rounds else kernel
    # Larger tiles and kernels magnify rounding, so bfloat16 gets the smallest only.
    if rounds and kernel.shape[:2] == (3, 3) and min(shape[1:3]) <= BFLOAT16_MAX_SIDE:
        return transform_kernel(kernel, 2).astype(jnp.bfloat16)
    return transform_kernel(kernel, 4)
