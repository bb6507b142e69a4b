"""The layers that backbones are written in, over variables that carry timm's tensor names."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid import ops

Activation = Callable[[jax.Array], jax.Array]
Shape = tuple[int, ...]

# Variable collection: kernels with batch norm folded in, in the form that `ops.conv` is fastest on.
PREPARED = "prepared"


def initial_value(name: str, shape: Shape, normal: Callable[[Shape], Any]) -> Any:
    """He-normal kernels, and batch norm that starts as the identity."""
    if len(shape) == 4:
        return normal(shape) * math.sqrt(2 / math.prod(shape[:3]))
    return np.full(shape, name.endswith(("weight", "running_var")), np.float32)


@dataclass(frozen=True)
class Layers:
    """Applies layers with a bound module's variables.

    With a `batch`, batch norm uses and records that batch's statistics.
    Without one it uses the stored statistics, folded into the kernel. Each layer's weights are
    made ready once, into `prepared`.
    """

    module: nn.Module
    policy: ops.Policy
    epsilon: float
    batch: ops.Batch | None
    prepared: dict[str, Any]

    def conv(
        self,
        x: jax.Array,
        name: str,
        features: int | None,
        size: int | tuple[int, int] = 1,
        *,
        stride: int = 1,
        padded: bool = True,
        norm: str | None = None,
        bias: bool = True,
        act: Activation | None = None,
    ) -> jax.Array:
        """Convolve, apply the batch norm named `norm` or else a bias, then `act`.

        `features=None` is depthwise. Padding is PyTorch's: half the kernel on every side.
        """
        rows, columns = (size, size) if isinstance(size, int) else size
        channels = x.shape[-1]
        shape = (rows, columns, *((channels, features) if features else (1, channels)))
        padding = (rows // 2, columns // 2) if padded else (0, 0)
        learns = norm is not None and self.batch is not None
        if name not in self.prepared:
            kernel, offset = self._param(f"{name}.weight", shape), None
            if norm is None and bias:
                offset = self._param(f"{name}.bias", shape[-1:])
            elif norm is not None and not learns:
                scale, offset = self._affine(norm, *self._stored(norm, shape[-1:]))
                kernel = kernel * scale
            kernel = ops.prepare_kernel(kernel, x.shape, stride=stride, policy=self.policy)
            self.prepared[name] = kernel, offset
        kernel, offset = self.prepared[name]
        y = ops.conv(x, kernel, stride=stride, padding=padding, policy=self.policy)
        y = y if offset is None else y + offset.astype(y.dtype)
        y = self.norm(y, norm) if norm and learns else y
        return y if act is None else act(y)

    def norm(self, x: jax.Array, name: str) -> jax.Array:
        """Batch norm on its own."""
        if self.batch is not None:
            self.prepared[name] = self._affine(name, *self._observe(x, name, self.batch))
        elif name not in self.prepared:
            self.prepared[name] = self._affine(name, *self._stored(name, x.shape[-1:]))
        scale, offset = self.prepared[name]
        return x * scale.astype(x.dtype) + offset.astype(x.dtype)

    def max_pool(self, x: jax.Array, size: int, stride: int, padding: int = 0) -> jax.Array:
        return ops.max_pool(x, size, stride=stride, padding=padding, policy=self.policy)

    def average_pool(self, x: jax.Array, size: int, stride: int, padding: int = 0) -> jax.Array:
        return ops.average_pool(x, size, stride=stride, padding=padding, policy=self.policy)

    def _affine(
        self, norm: str, mean: jax.Array, variance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        scale = self._param(f"{norm}.weight", mean.shape) * jax.lax.rsqrt(variance + self.epsilon)
        return scale, self._param(f"{norm}.bias", mean.shape) - mean * scale

    def _stored(self, norm: str, shape: Shape) -> list[jax.Array]:
        return [self._variable("batch_stats", name, shape) for name in _statistics(norm)]

    def _observe(self, y: jax.Array, norm: str, batch: ops.Batch) -> tuple[jax.Array, jax.Array]:
        moments = batch.moments(y)
        stored = self._stored(norm, y.shape[-1:])
        if not self.module.is_initializing():
            for name, old, new in zip(_statistics(norm), stored, moments, strict=True):
                self.module.put_variable("batch_stats", name, batch.blend(old, new))
        return moments

    def _param(self, name: str, shape: Shape) -> jax.Array:
        return self._variable("params", name, shape)

    def _variable(self, collection: str, name: str, shape: Shape) -> jax.Array:
        # `Module.param` traces the initialiser at every use, which triples the time to trace a net.
        module = self.module
        if module.is_initializing() and not module.has_variable(collection, name):
            value = initial_value(
                name, shape, lambda shape: jax.random.normal(module.make_rng("params"), shape)
            )
            module.put_variable(collection, name, jnp.asarray(value, jnp.float32))
        if not module.has_variable(collection, name):
            raise KeyError(f"the variables have no {collection}[{name!r}]")
        return module.get_variable(collection, name)


def _statistics(norm: str) -> tuple[str, str]:
    return f"{norm}.running_mean", f"{norm}.running_var"
