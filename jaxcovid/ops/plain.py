"""XLA's own convolution and pooling, channels last."""

from collections.abc import Callable

import jax


def plain_conv(
    x: jax.Array,
    kernel: jax.Array,
    stride: int = 1,
    padding: tuple[int, int] = (0, 0),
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


def plain_pool(
    x: jax.Array,
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    identity: float,
    size: int,
    stride: int,
    padding: int,
) -> jax.Array:
    sides = ((0, 0), (padding, padding), (padding, padding), (0, 0))
    return jax.lax.reduce_window(
        x, identity, combine, (1, size, size, 1), (1, stride, stride, 1), sides
    )
