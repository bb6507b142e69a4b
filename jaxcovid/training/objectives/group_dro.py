"""Group distributionally robust optimisation (Sagawa et al. 2020)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxcovid.models.networks import Output
from jaxcovid.training.batches import Batch
from jaxcovid.training.objectives.base import STATE, LossAndMetrics
from jaxcovid.training.objectives.groups import Grouped


class GroupDRO(Grouped):
    """A mean of the groups' losses, whose weights move towards the worst at `step_size`."""

    step_size: float = 0.01

    @nn.compact
    def __call__(self, output: Output, batch: Batch) -> LossAndMetrics:
        weights, met = self.group_weights(batch)
        losses = (batch.task.losses(output.logits, batch.targets)[:, None] * weights).sum(0)
        log_weights = self.variable(STATE, "log_weights", jnp.zeros, len(losses))
        if not self.is_initializing():
            log_weights.value += self.step_size * jax.lax.stop_gradient(losses)
        mixture = nn.softmax(log_weights.value, where=met)
        return (mixture * losses).sum(), {"heaviest_group": mixture.max()}
