"""Convolutions, products and activations: XLA's own, or the CPU's where a policy says so."""

import jax
import jax.numpy as jnp

from jaxcovid.ops import accelerator
from jaxcovid.ops.cpu import activations, convolution, products
from jaxcovid.ops.cpu.dense import blocked, is_large
from jaxcovid.ops.plain import plain_conv
from jaxcovid.ops.policy import FLOAT32, Policy


def conv(
    x: jax.Array,
    kernel: jax.Array,
    *,
    stride: int = 1,
    padding: tuple[int, int] = (0, 0),
    policy: Policy = FLOAT32,
) -> jax.Array:
    """Convolve `x[batch, height, width, channels]`, zero-padded on both sides.

    `kernel` is `[rows, columns, inputs, outputs]`, or what `prepare_kernel` made of that.
    A kernel of one input channel on a wider `x` is depthwise.
    """
    kernel = prepare_kernel(kernel, x.shape, stride=stride, policy=policy)
    if policy.cpu_paths:
        return convolution.conv(x.astype(policy.activations), kernel, stride, padding)
    return plain_conv(x, kernel, stride, padding, policy.precision)


def prepare_kernel(
    kernel: jax.Array, shape: tuple[int, ...], *, stride: int = 1, policy: Policy = FLOAT32
) -> jax.Array:
    """The part of `conv` that needs only the input's shape: do it once for fixed weights."""
    if policy.cpu_paths:
        return convolution.prepare_kernel(kernel, shape, stride, policy.bfloat16)
    return kernel.astype(policy.operands)


def matmul(x: jax.Array, weights: jax.Array, policy: Policy = FLOAT32) -> jax.Array:
    """`x[..., inputs] @ weights[inputs, outputs]`."""
    flat, weights = x.reshape(-1, x.shape[-1]), weights.astype(policy.operands)
    if policy.cpu_paths:
        flat = products.product(flat.astype(policy.activations), weights)
    else:
        flat = jnp.matmul(flat.astype(policy.operands), weights, precision=policy.precision)
    return flat.reshape(*x.shape[:-1], -1)


def dense(x: jax.Array, weights: jax.Array, policy: Policy) -> jax.Array:
    """`matmul`, for weights that may be far larger than `x`."""
    if policy.cpu_paths and not policy.bfloat16 and x.ndim == 2 and is_large(weights):
        return blocked(x, weights)
    return matmul(x, weights, policy)


def add_to_each(x: jax.Array, shared: jax.Array, policy: Policy = FLOAT32) -> jax.Array:
    """`x + shared[None]` in the type of `x`, for a float32 bias or map."""
    if policy.cpu_paths and shared.ndim > 1:
        return convolution.add_to_each(x, shared)
    return x + shared if x.dtype == shared.dtype else accelerator.add_rounded(x, shared)


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    """Its gradient reads its output, not its input, so cuDNN can apply it within a convolution."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _relu_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    y = relu(*primals)
    return y, jnp.where(y != 0, tangents[0], 0)  # XLA would turn `y > 0` back into `x > 0`


def silu(x: jax.Array, policy: Policy = FLOAT32) -> jax.Array:
    """`x * sigmoid(x)`."""
    return activations.rational_silu(x) if policy.cpu_paths else jax.nn.silu(x)


def store(x: jax.Array, policy: Policy = FLOAT32) -> jax.Array:
    """Keep `x` in memory in the operands' type. XLA would add a chain of residuals up at each use."""
    return products.rounded(x) if policy.cpu_paths and policy.bfloat16 else x
