"""An objective of your own: `plugins = ["own_objective.py"]`, `train.objective = "contrastive"`."""

import flax.linen as nn
import jax.numpy as jnp

from jaxcovid import training


class Contrastive(training.Objective):
    """Cross-entropy, plus the supervised contrastive loss of Khosla et al. 2020.

    `train.objective_options` sets the fields.
    """

    weight: float = 0.5
    temperature: float = 0.2

    @nn.compact
    def __call__(self, output, batch):
        # A layer of the objective's own. It is trained with the network, and is not saved with it.
        z = nn.Dense(32)(output.features)
        z /= jnp.sqrt(jnp.square(z).sum(1, keepdims=True) + 1e-6)

        # This is the whole batch, on any number of devices. Rows with no share are padding.
        real = batch.shares > 0
        others = real[None] & ~jnp.eye(len(z), dtype=bool)
        alike = others & (batch.labels[:, None] == batch.labels[None])
        log_p = nn.log_softmax(jnp.where(others, z @ z.T / self.temperature, -1e4))
        contrast = batch.mean(-(alike * log_p).sum(1) / jnp.maximum(alike.sum(1), 1))

        cross_entropy = batch.mean(batch.task.losses(output.logits, batch.targets))
        # The metrics go to logs/ and to metrics.json, as means over each epoch.
        metrics = {"contrast": contrast, "cross_entropy": cross_entropy}
        return cross_entropy + self.weight * contrast, metrics


training.register_objective("contrastive", Contrastive)
