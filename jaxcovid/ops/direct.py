"""XLA's own convolution, and a backward pass for CPUs made of its fast forward operations."""

import functools

import jax
import jax.numpy as jnp

from jaxcovid.ops.windows import Pair, input_gradient, pad, taps

# With fewer channels, a product for each tap is too thin, and all the taps go into one.
MIN_CHANNELS_PER_PRODUCT = 16


def stock(
    x: jax.Array,
    kernel: jax.Array,
    stride: int = 1,
    padding: Pair = (0, 0),
    precision: jax.lax.Precision | None = None,
) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x.astype(kernel.dtype),
        kernel,
        (stride, stride),
        [(side, side) for side in padding],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
        precision=precision,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def direct(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> jax.Array:
    return stock(x, kernel, stride, padding)


def _backward(
    stride: int, padding: Pair, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    window, outputs = (kernel.shape[0], kernel.shape[1]), dy.reshape(-1, dy.shape[-1])
    if x.shape[-1] < MIN_CHANNELS_PER_PRODUCT:
        # A convolution with the identity gathers thin patches faster than slices do.
        identity = jnp.eye(kernel[..., 0].size, dtype=kernel.dtype).reshape(*kernel.shape[:3], -1)
        inputs = [stock(x, identity, stride, padding)]
    else:
        inputs = taps(pad(x, padding), window, stride)
    products = [tap.reshape(len(outputs), -1).T @ outputs for tap in inputs]
    dx = input_gradient(stock, dy, kernel.swapaxes(2, 3), stride, padding, x.shape)
    return dx, jnp.stack(products).reshape(kernel.shape)


direct.defvjp(lambda x, kernel, *window: (direct(x, kernel, *window), (x, kernel)), _backward)
