"""The one train step, and the loop that runs many of them in one call to the devices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxcovid import ops, settings
from jaxcovid.backbones import Variables
from jaxcovid.data.augment import augment
from jaxcovid.models.networks import Arrays, Network
from jaxcovid.training.gradients import Rows, local_gradients
from jaxcovid.training.optimiser import Optimiser, Params
from jaxcovid.training.parallel import AXIS

RUNNING_AVERAGE_RATE = 0.1


class State(NamedTuple):
    params: Params  # by path, joined with "/"
    batch_stats: Any
    moments: dict[str, Any]
    step: jax.Array
    rate_scale: jax.Array  # lowered on a plateau

    @property
    def variables(self) -> Variables:
        return {"params": unflatten_dict(self.params, "/"), "batch_stats": self.batch_stats}


class Shard(NamedTuple):
    """One device's part of some steps: `data[indices[step]]` are that step's inputs."""

    data: Arrays
    indices: jax.Array
    labels: jax.Array
    weights: jax.Array  # 0 for padding


class Totals(NamedTuple):
    loss: jax.Array
    right: jax.Array
    images: jax.Array


@dataclass(frozen=True)
class Trainer:
    """The steps that train one network.

    Attributes:
        augment: Applied afresh in every step to the inputs that are images.
    """

    network: Network
    optimiser: Optimiser
    augment: settings.Augment
    seed: int

    def start(self, variables: Variables) -> State:
        params = flatten_dict(variables["params"], sep="/")
        moments = self.optimiser.init(params)
        return State(
            params, variables.get("batch_stats", {}), moments, jnp.int32(0), jnp.float32(1)
        )

    def steps(self, state: State, count: jax.Array, shard: Shard) -> tuple[State, Totals]:
        """The first `count` steps of a shard. Stops after a step whose loss is not finite."""

        def unfinished(carry: tuple[jax.Array, State, Totals]) -> jax.Array:
            return (carry[0] < count) & jnp.isfinite(carry[2].loss)

        def advance(carry: tuple[jax.Array, State, Totals]) -> tuple[jax.Array, State, Totals]:
            i, state, totals = carry
            inputs = tuple(x.at[shard.indices[i]].get(mode="promise_in_bounds") for x in shard.data)
            state, added = self.step(state, inputs, shard.labels[i], shard.weights[i])
            return i + 1, state, jax.tree.map(jnp.add, totals, added)

        start = (jnp.int32(0), state, Totals(*jnp.zeros(3, jnp.float32)))
        return jax.lax.while_loop(unfinished, advance, start)[1:]

    def step(
        self, state: State, inputs: Arrays, labels: jax.Array, weights: jax.Array
    ) -> tuple[State, Totals]:
        rows, device = len(labels), jax.lax.axis_index(AXIS)
        key = jax.random.fold_in(jax.random.key(self.seed), state.step)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, device * rows + jnp.arange(rows))
        if self.augment.changes:
            inputs = tuple(augment(x, keys, self.augment) if x.ndim == 3 else x for x in inputs)
        mask = (weights > 0).astype(jnp.float32)
        images = jax.lax.psum(mask.sum(), AXIS)
        # Early on this is a plain mean of the batches so far, so short runs have sound statistics.
        rate = jnp.maximum(1 / (state.step + 1), RUNNING_AVERAGE_RATE)
        batch = ops.Batch(mask, keys, AXIS, rate)

        def losses_of(logits: jax.Array, own: Rows) -> jax.Array:
            targets = jax.nn.one_hot(own.labels, logits.shape[-1])
            targets = optax.smooth_labels(targets, self.optimiser.spec.label_smoothing)
            return optax.softmax_cross_entropy(logits, targets) * own.weights / images

        own = Rows(inputs, labels, weights, mask, keys)
        local = local_gradients(
            self.network, state.params, state.batch_stats, own, batch, losses_of
        )
        right = ((local.logits.argmax(-1) == labels) * mask).sum()
        gradients, loss, right = jax.lax.psum((local.plain, local.losses.sum(), right), AXIS)
        gradients |= jax.lax.all_gather(local.factored, AXIS, tiled=True)
        scale = state.rate_scale * self.optimiser.schedule(state.step)
        if local.factored:
            # Waiting for every gradient lets the large kernels be updated in place, not in a copy.
            scale += 0 * sum(gradient.ravel()[0] for gradient in jax.tree.leaves(gradients))
        params, moments = self.optimiser.update(state.params, state.moments, gradients, scale)
        new = State(params, local.batch_stats, moments, state.step + 1, state.rate_scale)
        return new, Totals(loss * images, right, images)
