"""Dense, batch norm and dropout that give the same result on any number of devices."""

import zlib

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxcovid import ops

DENSE_KERNEL = "dense_kernel"


class Dense(nn.Module):
    features: int
    policy: ops.Policy = ops.FLOAT32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (x.shape[-1], self.features)
        kernel = self.param(DENSE_KERNEL, nn.initializers.glorot_uniform(), shape)
        bias = self.param("bias", nn.initializers.zeros, shape[1:])
        return ops.dense(x, kernel, self.policy).astype(jnp.float32) + bias


class BatchNorm(nn.Module):
    affine: bool = True
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: jax.Array, batch: ops.BatchContext | None = None) -> jax.Array:
        shape = x.shape[-1:]
        running = [
            self.variable("batch_stats", "mean", jnp.zeros, shape),
            self.variable("batch_stats", "variance", jnp.ones, shape),
        ]
        values = [stored.value for stored in running]
        mean, variance = values if batch is None else batch.moments(x, values)
        if batch is not None and not self.is_initializing():
            for stored, observed in zip(running, (mean, variance), strict=True):
                stored.value = batch.blend(stored.value, observed)
        x = (x - mean) * jax.lax.rsqrt(variance + self.epsilon)
        if not self.affine:
            return x
        scale = self.param("scale", nn.initializers.ones, shape)
        return x * scale + self.param("bias", nn.initializers.zeros, shape)


class Dropout(nn.Module):
    rate: float

    def __call__(self, x: jax.Array, batch: ops.BatchContext | None = None) -> jax.Array:
        if batch is None or batch.keys is None or self.rate == 0:
            return x
        layer = jnp.uint32(zlib.crc32("/".join(self.path).encode()))

        def draw(key: jax.Array) -> jax.Array:
            own = jax.random.wrap_key_data(
                jax.random.key_data(key) ^ layer, impl=jax.random.key_impl(key)
            )
            return jax.random.bernoulli(own, 1 - self.rate, x.shape[1:])

        return jnp.where(jax.vmap(draw)(batch.keys), x / (1 - self.rate), 0)
