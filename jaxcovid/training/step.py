"""The one train step, and the loop that runs many of them in one call to the devices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict

from jaxcovid import ops, settings
from jaxcovid.backbones import Variables
from jaxcovid.data.augment import augment
from jaxcovid.heads.layers import DENSE_KERNEL
from jaxcovid.models.networks import Arrays, Network, Output
from jaxcovid.runtime.devices import AXIS
from jaxcovid.training.batches import Batch
from jaxcovid.training.knobs import Knobs
from jaxcovid.training.objectives import Objective

RUNNING_AVERAGE_RATE = 0.1
LARGE_KERNEL = 1 << 20
# Its multiples lie far apart among the 32-bit numbers.
GOLDEN_RATIO = np.uint32(0x9E3779B9)
NETWORK, OBJECTIVE = "network", "objective"


class State(NamedTuple):
    """`params` and `collections`, which are the other variables, have a network's and an objective's.

    Attributes:
        totals: The number of images, and each metric summed over them, in the latest call.
        rate_scale: Lowered on a plateau.
        large: Within a step only, the large dense kernels in the type that they are multiplied in.
    """

    params: Variables
    collections: Variables
    optimiser: Any
    average: Any
    totals: dict[str, jax.Array]
    step: jax.Array
    rate_scale: jax.Array
    knobs: Knobs
    large: Any = None


class Rows(NamedTuple):
    """One device's images in a step."""

    inputs: Arrays
    batch: Batch
    keys: jax.Array


class Shard(NamedTuple):
    """One device's part of some steps: `data[indices[step]]` are that step's inputs."""

    data: Arrays
    indices: jax.Array
    batches: Batch


class Report(NamedTuple):
    """What the host reads of a call, once the state has gone into the next one."""

    totals: dict[str, jax.Array]
    step: jax.Array


class Extras(NamedTuple):
    """What a loss gives besides itself. The devices' `metrics` add up to the batch's."""

    metrics: dict[str, jax.Array]
    collections: Variables


def plain_gradients(step: "Step", state: State, rows: Rows) -> tuple[Variables, Extras]:
    gradients, extras = jax.grad(step.loss, has_aux=True)(state.params, state, rows)
    return jax.lax.psum(gradients, AXIS), extras


@dataclass(frozen=True)
class Step:
    """How one network is trained.

    Attributes:
        averaging: The decay of a running average of the weights, which is then what is kept.
        gradients: `plain_gradients`, or a faster way to the same.
        micro_batch: To save memory, differentiate this many of a device's images at a time.
        recompute: To save memory, compute each tuned block again in the backward pass.
    """

    network: Network
    objective: Objective
    optimiser: Callable[[Knobs], optax.GradientTransformation]
    policy: ops.Policy
    augment: settings.Augment = field(default_factory=settings.Augment)
    averaging: float = 0.0
    gradients: Callable[["Step", State, Rows], tuple[Variables, Extras]] = plain_gradients
    micro_batch: int | None = None
    recompute: bool = False

    def __call__(self, state: State, inputs: Arrays, batch: Batch) -> State:
        places = jax.lax.axis_index(AXIS) * len(batch.shares) + jnp.arange(len(batch.shares))
        keys = row_keys(state.knobs.seed, state.step, places)
        rows = Rows(augmented(self.network, inputs, keys, self.augment), batch, keys)
        gradients, extras = self.gradients(self, state, rows)
        metrics, images = jax.lax.psum((extras.metrics, (batch.shares > 0).sum()), AXIS)
        updates, optimiser = optax.with_extra_args_support(self.optimiser(state.knobs)).update(
            gradients, state.optimiser, state.params, value=metrics["loss"]
        )
        params = optax.apply_updates(state.params, optax.tree.scale(state.rate_scale, updates))
        average = (
            state.average and optax.ema(self.averaging).update(params[NETWORK], state.average)[1]
        )
        totals = optax.tree.add_scale(state.totals, images, metrics | {"images": 1})
        learned = params, extras.collections, optimiser, average
        return State(*learned, totals, state.step + 1, state.rate_scale, state.knobs)

    def loss(self, params: Variables, state: State, rows: Rows) -> tuple[jax.Array, Extras]:
        """This device's share of the batch's loss."""
        output, changed = self.forward(params, state, rows, list(state.collections[NETWORK]))
        batch, share = rows.batch, 1.0
        if not self.objective.rowwise:
            output, batch = jax.lax.all_gather((output, batch), AXIS, tiled=True)
            share = 1 / jax.lax.axis_size(AXIS)
        own = state.collections[OBJECTIVE]
        (loss, metrics), own = self.objective.apply(
            {"params": params[OBJECTIVE], **own},
            output,
            batch,
            mutable=list(own),
            rngs=jax.random.fold_in(jax.random.key(state.knobs.seed + 1), state.step),
        )
        accuracy = (batch.shares * batch.task.is_right(output.logits, batch.labels)).sum()
        metrics = optax.tree.scale(share, metrics | {"loss": loss, "accuracy": accuracy})
        return metrics["loss"], Extras(metrics, {NETWORK: changed, OBJECTIVE: own})

    def forward(
        self, params: Variables, state: State, rows: Rows, mutable: list[str]
    ) -> tuple[Output, Variables]:
        # Early on this is a plain mean of the batches so far, so short runs have sound statistics.
        rate = jnp.maximum(1 / (state.step + 1), RUNNING_AVERAGE_RATE)
        context = ops.BatchContext(
            (rows.batch.shares > 0) * 1.0, rows.keys, AXIS, rate, self.recompute
        )
        variables = {"params": params[NETWORK], **state.collections[NETWORK]}
        # Flax draws every stream that is not given, such as "dropout", from this one.
        return self.network.apply(
            variables, rows.inputs, context, mutable=mutable, rngs=rows.keys[0]
        )  # type: ignore[return-value]

    def start(self, variables: Variables, batch: Batch, knobs: Knobs) -> State:
        """From the network's variables, and any batch."""
        width, classes = variables["params"]["output"][DENSE_KERNEL].shape
        output = Output(*(jnp.zeros((len(batch.shares), size)) for size in (classes, width)))
        (_, metrics), own = self.objective.init_with_output(
            jax.random.key(knobs.seed), output, batch
        )
        both = {NETWORK: dict(variables), OBJECTIVE: dict(own)}
        params = {name: collections.pop("params", {}) for name, collections in both.items()}
        average = optax.ema(self.averaging).init(params[NETWORK]) if self.averaging else None
        totals = {name: jnp.float32(0) for name in (*metrics, "loss", "accuracy", "images")}
        optimiser = self.optimiser(knobs).init(params)
        return State(params, both, optimiser, average, totals, jnp.int32(0), jnp.float32(1), knobs)

    def variables(self, state: State) -> Variables:
        """The network's, to validate and to keep."""
        params = state.params[NETWORK]
        if state.average:
            count = jnp.maximum(state.average.count, 1)
            params = optax.tree.bias_correction(state.average.ema, self.averaging, count)
        return {"params": params, **state.collections[NETWORK]}

    def large_kernels(self, state: State) -> dict[tuple[str, ...], jax.Array]:
        """By the path of their layers."""
        return {
            path[:-1]: kernel.astype(self.policy.for_heads.operands)
            for path, kernel in flatten_dict(state.params[NETWORK]).items()
            if path[-1] == DENSE_KERNEL and kernel.size >= LARGE_KERNEL
        }

    def repeat(self, state: State, count: jax.Array, shard: Shard) -> tuple[State, Report]:
        """The first `count` steps of a shard. Stops after a step whose loss is not finite."""

        def advance(number: jax.Array, now: State, large: Any) -> State:
            indices, batch = jax.tree.map(lambda x: x[number], (shard.indices, shard.batches))
            inputs = tuple(x.at[indices].get(mode="promise_in_bounds") for x in shard.data)
            return self(now._replace(large=large), inputs, batch)

        end = state.step + count
        state = ops.repeat_while(
            lambda now: (now.step < end) & jnp.isfinite(now.totals["loss"]),
            advance,
            self.large_kernels,
            state._replace(totals=optax.tree.zeros_like(state.totals)),
            len(shard.indices),
            self.policy,
        )
        return state, Report(state.totals, state.step)


def row_keys(seed: Any, step: Any, places: Any) -> jax.Array:
    """A key for each place of a step's batch.

    Threefry needs its keys only to differ, and each `fold_in` would be a loop of its own to compile.
    """
    words = jnp.uint32(step), jnp.uint32(seed) * GOLDEN_RATIO + jnp.uint32(places)
    return jax.random.wrap_key_data(
        jnp.stack(jnp.broadcast_arrays(*words), -1), impl="threefry2x32"
    )


def augmented(network: Network, inputs: Arrays, keys: jax.Array, spec: settings.Augment) -> Arrays:
    """Images are changed afresh in every step. Features come from a few fixed views instead."""
    return tuple(
        augment(x, keys, spec) if spec.changes and reader and reader.after is None else x
        for x, reader in zip(inputs, network.backbones(), strict=True)
    )
