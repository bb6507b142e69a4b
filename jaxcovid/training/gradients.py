"""The gradient of one device's share of the loss."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxcovid import ops
from jaxcovid.backbones import Variables
from jaxcovid.backbones.layers import PREPARED
from jaxcovid.heads.layers import DENSE_KERNEL, FACTORS, PROBES
from jaxcovid.models.networks import BACKBONE, Arrays, Network
from jaxcovid.training.optimiser import Factors, Params

# From this size on, a dense kernel's gradient is kept, and exchanged, as its two factors.
FACTORED_SIZE = 1 << 20


class Rows(NamedTuple):
    """Everything in a step that has one entry for each image."""

    inputs: Arrays
    labels: jax.Array
    weights: jax.Array
    mask: jax.Array
    keys: jax.Array


class Gradients(NamedTuple):
    plain: Params
    factored: dict[str, Factors]
    losses: jax.Array
    logits: jax.Array
    batch_stats: Any


def is_factored(name: str, shape: tuple[int, ...]) -> bool:
    return name.endswith(DENSE_KERNEL) and math.prod(shape) >= FACTORED_SIZE


def local_gradients(
    network: Network,
    params: Params,
    batch_stats: Any,
    rows: Rows,
    batch: ops.Batch,
    losses_of: Callable[[jax.Array, Rows], jax.Array],
) -> Gradients:
    """Differentiate `losses_of(logits, rows).sum()`.

    Where no layer mixes the images, a CPU takes a few at a time, so that their activations are
    still in cache for the backward pass. The result is the same.
    """
    factored = [name for name, value in params.items() if is_factored(name, value.shape)]
    plain = {name: value for name, value in params.items() if name not in factored}

    def forward(plain: Params, more: Variables, rows: Rows, mutable: str) -> Any:
        return network.apply(
            {"params": unflatten_dict(params | plain, "/"), "batch_stats": batch_stats, **more},
            rows.inputs,
            batch._replace(mask=rows.mask, keys=rows.keys),
            mutable=["batch_stats", mutable],
            rngs={"dropout": rows.keys[0]},
        )

    def backward(prepared: Variables, rows: Rows) -> tuple[Any, Any, Any]:
        def loss(weights: tuple[Params, Variables], probes: Params) -> tuple[jax.Array, Any]:
            more = {**weights[1], PROBES: unflatten_dict(probes, "/")}
            output, changed = forward(weights[0], more, rows, FACTORS)
            losses = losses_of(output.logits, rows)
            return losses.sum(), (losses, output.logits, changed)

        probes = {name: jnp.zeros((len(rows.mask), params[name].shape[1])) for name in factored}
        gradient = jax.grad(loss, (0, 1), has_aux=True)
        (summed, probed), (losses, logits, changed) = gradient((plain, prepared), probes)
        inputs = flatten_dict(changed.get(FACTORS, {}), sep="/")
        factors = {name: Factors(inputs[name], probed[name]) for name in factored}
        return summed, (factors, losses, logits), changed["batch_stats"]

    def prepare(plain: Params) -> Variables:
        _, changed = forward(plain, {}, jax.tree.map(lambda x: x[:1], rows), PREPARED)
        pairs = zip(*map(jax.tree.leaves, (batch_stats, changed["batch_stats"])), strict=True)
        mixes.extend(old is not new for old, new in pairs)
        return {PREPARED: changed.get(PREPARED, {})}

    mixes: list[bool] = []
    tunes = any(BACKBONE in name.split("/") for name in params)
    size = tunes and ops.micro_batch(len(rows.mask), sum(value.size for value in plain.values()))
    prepared, unprepare = jax.vjp(prepare, plain) if size else ({}, None)
    if not size or unprepare is None or any(mixes) or not jax.tree.leaves(prepared):
        (gradients, _), (factors, losses, logits), new_stats = backward({}, rows)
        return Gradients(gradients, factors, losses, logits, new_stats)

    def accumulate(totals: Any, rows: Rows) -> tuple[Any, Any]:
        summed, by_row, _ = backward(prepared, rows)
        return jax.tree.map(jnp.add, totals, summed), by_row

    parts = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), rows)
    # Prepared kernels may be bfloat16, in which a long sum would lose its small terms.
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (plain, prepared))
    (direct, through_prepared), by_row = jax.lax.scan(accumulate, zeros, parts)
    through_prepared = jax.tree.map(lambda x, y: x.astype(y.dtype), through_prepared, prepared)
    gradients = jax.tree.map(jnp.add, direct, unprepare(through_prepared)[0])
    factors, losses, logits = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), by_row)
    return Gradients(gradients, factors, losses, logits, batch_stats)
