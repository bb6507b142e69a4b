"""Convolution as products of patches, with a backward pass made of forward operations."""

import functools

import jax
import jax.numpy as jnp

from jaxcovid.ops.cpu.products import product, weight_gradient
from jaxcovid.ops.cpu.windows import Pair, input_gradient, pad, taps
from jaxcovid.ops.plain import plain_conv

# With fewer channels, a product for each tap is too thin, and all the taps go into one.
MIN_CHANNELS_PER_PRODUCT = 16


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def direct(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> jax.Array:
    """Convolve float32 `x` in the kernel's precision."""
    return _forward(x, kernel, stride, padding)


def _forward(x: jax.Array, kernel: jax.Array, stride: int = 1, padding: Pair = (0, 0)) -> jax.Array:
    if kernel.dtype != jnp.bfloat16:
        return plain_conv(x, kernel, stride, padding)
    # XLA's own convolution would turn both operands back into float32.
    patches = _patches(x, kernel, stride, padding)
    flat = product(jax.lax.collapse(patches, 0, 3), jax.lax.collapse(kernel, 0, 3))
    return flat.reshape(*patches.shape[:3], -1)


def _patches(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> jax.Array:
    """Each window's inputs as one bfloat16 row. They move as integers, which XLA never widens."""
    bits = jax.lax.optimization_barrier(pad(x, padding).astype(jnp.bfloat16).view(jnp.uint16))
    rows = jnp.concatenate(taps(bits, (kernel.shape[0], kernel.shape[1]), stride), -1)
    return rows.view(jnp.bfloat16)


def _backward(
    stride: int, padding: Pair, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    window, outputs = (kernel.shape[0], kernel.shape[1]), dy.reshape(-1, dy.shape[-1])
    if kernel.dtype == jnp.bfloat16:
        inputs = [_patches(x, kernel, stride, padding)]
    elif x.shape[-1] < MIN_CHANNELS_PER_PRODUCT:
        # A convolution with the identity gathers thin patches faster than slices do.
        identity = jnp.eye(kernel[..., 0].size, dtype=kernel.dtype).reshape(*kernel.shape[:3], -1)
        inputs = [plain_conv(x, identity, stride, padding)]
    else:
        inputs = taps(pad(x, padding), window, stride)
    products = [weight_gradient(tap.reshape(len(outputs), -1), outputs) for tap in inputs]
    dx = input_gradient(_forward, dy, kernel.swapaxes(2, 3), stride, padding, x.shape)
    return dx, jnp.stack(products).reshape(kernel.shape)


direct.defvjp(lambda x, kernel, *window: (direct(x, kernel, *window), (x, kernel)), _backward)
