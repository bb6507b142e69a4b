"""The ConvLSTM, squeeze-and-excitation and a Choquet integral inside an ordinary Flax model."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxcovid import fusion
from jaxcovid.heads import ConvLSTM, SqueezeExcite


class VideoClassifier(nn.Module):
    @nn.compact
    def __call__(self, video):  # [batch, time, height, width, channels]
        maps = SqueezeExcite(ratio=4)(ConvLSTM(8, kernel_sizes=(3,), peepholes=True)(video))
        scores = jnp.stack(
            [nn.softmax(nn.Dense(2)(pool(maps, (1, 2)))) for pool in (jnp.mean, jnp.max)]
        )
        # The densities are learned with everything else, through the solver for lambda.
        densities = nn.sigmoid(self.param("densities", nn.initializers.zeros, (2,)))
        fused = fusion.choquet(scores, fusion.lambda_measure(densities))
        return fused / fused.sum(-1, keepdims=True)


labels = jnp.arange(16) % 2
videos = jax.random.normal(jax.random.key(0), (16, 3, 8, 8, 1)).at[1::2, 0].add(2)
model, optimiser = VideoClassifier(), optax.adam(0.03)
params = jax.jit(model.init)(jax.random.key(1), videos)


@jax.jit
def step(params, state):
    def loss(params):
        return -jnp.log(model.apply(params, videos)[jnp.arange(16), labels]).mean()

    value, gradients = jax.value_and_grad(loss)(params)
    updates, state = optimiser.update(gradients, state)
    return optax.apply_updates(params, updates), state, value


state = optimiser.init(params)
for _ in range(40):
    params, state, loss = step(params, state)
print(f"loss {loss:.3f}")
