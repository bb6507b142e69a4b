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
from jaxcovid.heads.layers import DENSE_KERNEL, FACTORS, PROBES
from jaxcovid.models.networks import Arrays, Network
from jaxcovid.training.optimiser import Factors, Optimiser, Params
from jaxcovid.training.parallel import AXIS

# From this size on, a dense kernel's gradient is kept, and exchanged, as its two factors.
FACTORED_SIZE = 1 << 20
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
    """Attributes:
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
        if self.augment.active:
            inputs = tuple(augment(x, keys, self.augment) if x.ndim == 3 else x for x in inputs)
        mask = (weights > 0).astype(jnp.float32)
        images = jax.lax.psum(mask.sum(), AXIS)
        # Early on this is a plain mean of the batches so far, so short runs have sound statistics.
        rate = jnp.maximum(1 / (state.step + 1), RUNNING_AVERAGE_RATE)
        batch = ops.Batch(mask, keys, AXIS, rate)

        factored = [name for name, value in state.params.items() if is_factored(name, value.shape)]
        plain = {name: value for name, value in state.params.items() if name not in factored}
        probes = {name: jnp.zeros((rows, state.params[name].shape[1])) for name in factored}

        def local_loss(plain: Params, probes: Params) -> tuple[jax.Array, Any]:
            variables = state._replace(params={**state.params, **plain}).variables
            output, changed = self.network.apply(
                {**variables, PROBES: unflatten_dict(probes, "/")},
                inputs,
                batch,
                mutable=["batch_stats", FACTORS],
                rngs={"dropout": keys[0]},
            )
            losses = cross_entropy(output.logits, labels, self.optimiser.spec.label_smoothing)
            return (losses * weights).sum() / images, (output.logits, changed)

        (loss, (logits, changed)), (gradients, probed) = jax.value_and_grad(
            local_loss, (0, 1), has_aux=True
        )(plain, probes)
        right = ((logits.argmax(-1) == labels) * mask).sum()
        gradients, loss, right = jax.lax.psum((gradients, loss, right), AXIS)
        layer_inputs = flatten_dict(changed.get(FACTORS, {}), sep="/")
        for name in factored:
            pair = Factors(layer_inputs[name], probed[name])
            gradients[name] = jax.lax.all_gather(pair, AXIS, tiled=True)
        scale = state.rate_scale * self.optimiser.schedule(state.step)
        params, moments = self.optimiser.update(state.params, state.moments, gradients, scale)
        batch_stats = changed.get("batch_stats", state.batch_stats)
        new = State(params, batch_stats, moments, state.step + 1, state.rate_scale)
        return new, Totals(loss * images, right, images)


def is_factored(name: str, shape: tuple[int, ...]) -> bool:
    return name.endswith(DENSE_KERNEL) and shape[0] * shape[1] >= FACTORED_SIZE


def cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, targets)
