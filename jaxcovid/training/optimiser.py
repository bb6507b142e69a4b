"""The update of the parameters, from gradients or from a large dense gradient's two factors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcovid import ops, settings

Params = dict[str, jax.Array]
WARMUP_FRACTION = 0.05

DIRECTIONS: dict[str, Callable[[], optax.GradientTransformation]] = {
    "adam": optax.scale_by_adam,
    "nadam": lambda: optax.scale_by_adam(nesterov=True),
    # With the constants of Keras, which the papers use.
    "rmsprop": lambda: optax.scale_by_rms(0.9, eps=1e-7, eps_in_sqrt=False),
    "sgd": lambda: optax.trace(0.9),
}


class Factors(NamedTuple):
    """A dense kernel's gradient, `inputs^T @ outputs`, over the whole batch."""

    inputs: jax.Array
    outputs: jax.Array


@dataclass(frozen=True)
class Optimiser:
    """A recipe's update rule and schedule.

    Attributes:
        slow: The parameters that learn at `backbone_learning_rate`.
    """

    spec: settings.Train
    total_steps: int
    slow: frozenset[str]
    policy: ops.Policy

    def init(self, params: Params) -> dict[str, Any]:
        return {name: self._direction.init(value) for name, value in params.items()}

    def schedule(self, step: jax.Array) -> jax.Array:
        """The share of the learning rate that applies at a step."""
        if self.spec.schedule != "cosine":
            return jnp.ones(())
        warmup = (step + 1) / max(WARMUP_FRACTION * self.total_steps, 1)
        return jnp.minimum(warmup, 1) * (1 + jnp.cos(jnp.pi * step / self.total_steps)) / 2

    def update(
        self, params: Params, moments: dict[str, Any], gradients: dict[str, Any], scale: jax.Array
    ) -> tuple[Params, dict[str, Any]]:
        new_params, new_moments = {}, {}
        for name, gradient in gradients.items():
            spec = self.spec
            rate = scale * (
                spec.backbone_learning_rate if name in self.slow else spec.learning_rate
            )
            if isinstance(gradient, Factors):
                gradient = ops.matmul(gradient.inputs.T, gradient.outputs, self.policy)
            direction, new_moments[name] = self._direction.update(
                gradient.astype(jnp.float32), moments[name]
            )
            if direction.ndim > 1 and spec.weight_decay:
                direction = direction + spec.weight_decay * params[name]
            new_params[name] = params[name] - rate * direction
        return new_params, new_moments

    @property
    def _direction(self) -> Any:
        return DIRECTIONS[self.spec.optimiser]()
