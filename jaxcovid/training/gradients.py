"""Faster ways to a step's gradients, each used only where it is known to give the plain ones."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxcovid import ops
from jaxcovid.backbones import Backbone, Variables
from jaxcovid.backbones.layers import PREPARED
from jaxcovid.heads import Dense, StandardHead
from jaxcovid.heads.layers import DENSE_KERNEL
from jaxcovid.runtime.devices import AXIS
from jaxcovid.training.step import NETWORK, OBJECTIVE, Extras, Rows, State, Step, plain_gradients

Path = tuple[str, ...]


def fastest_gradients(step: Step, state: State, rows: Rows) -> tuple[Variables, Extras]:
    """Only the built-in parts are known well enough: any other head gets `plain_gradients`."""
    if step.micro_batch:
        return in_micro_batches(step.micro_batch, step, state, rows)
    params, policy = flatten_dict(state.params[NETWORK]), step.policy
    layers = [
        (*path, "head", f"dense{number + 1}")
        for path, head in _heads(step).items()
        if type(head) is StandardHead
        for number in range(len(head.spec.dense))
    ]
    if large := [path for path in layers if path in (state.large or ())]:
        return factored(large, policy.for_heads, step, state, rows)
    size = ops.micro_batch(len(rows.keys), sum(value.size for value in params.values()), policy)
    if size and allows_micro_batches(step):
        return in_micro_batches(size, step, state, rows)
    return plain_gradients(step, state, rows)


def allows_micro_batches(step: Step) -> bool:
    """Whether a backbone is tuned, and it is known that nothing mixes a batch's images."""
    tuned = [backbone for backbone in step.network.backbones() if backbone]
    return (
        bool(tuned)
        and step.objective.rowwise
        and all(
            type(head) is StandardHead and not (head.spec.standardise or head.spec.convlstm)
            for head in _heads(step).values()
        )
        and all(isinstance(own, Backbone) and not own.batch_statistics for own in tuned)
    )


def factored(
    layers: list[Path], policy: ops.Policy, step: Step, state: State, rows: Rows
) -> tuple[Variables, Extras]:
    """For dense layers that are called once, and whose kernels nothing else reads.

    Such a kernel's gradient is `inputs^T @ output gradients`. Devices exchange those thin factors.
    """

    def loss(params: Variables, probes: dict[Path, jax.Array]) -> tuple[jax.Array, Any]:
        inputs = {}

        def probe(call: Callable[..., Any], arguments: Any, options: Any, where: Any) -> Any:
            if type(where.module) is not Dense or where.module.path not in probes:
                return call(*arguments, **options)
            inputs[where.module.path] = arguments[0]
            return call(*arguments, **options) + probes[where.module.path]

        with nn.intercept_methods(probe):
            value, extras = step.loss(params, state, rows)
        return value, (extras, inputs)

    kernels, count = flatten_dict(state.params[NETWORK]), len(rows.keys)
    zeros = {path: jnp.zeros((count, kernels[*path, DENSE_KERNEL].shape[1])) for path in layers}
    kernels |= {(*path, DENSE_KERNEL): state.large[path] for path in layers}
    params = state.params | {NETWORK: unflatten_dict(kernels)}
    (whole, outputs), (extras, inputs) = jax.grad(loss, (0, 1), has_aux=True)(params, zeros)
    # The large kernels' own gradients are dropped here, so XLA never computes them.
    small = flatten_dict(whole[NETWORK])
    for path in layers:
        del small[*path, DENSE_KERNEL]
    flat, objective = jax.lax.psum((small, whole[OBJECTIVE]), AXIS)
    inputs, outputs = jax.lax.all_gather((inputs, outputs), AXIS, tiled=True)
    # Waiting for every other gradient lets the large kernels be updated in place, not in a copy.
    wait = 0 * sum(own.ravel()[0] for own in jax.tree.leaves((flat, outputs)))
    for path in layers:
        gradient = ops.matmul(inputs[path].T, outputs[path] + wait, policy)
        flat[*path, DENSE_KERNEL] = gradient.astype(jnp.float32)
    return {NETWORK: unflatten_dict(flat), OBJECTIVE: objective}, extras


def in_micro_batches(size: int, step: Step, state: State, rows: Rows) -> tuple[Variables, Extras]:
    """For steps in which nothing mixes the images.

    A few at a time, their activations are still in a CPU's cache for the backward pass. The work on
    the weights alone, such as folding batch norm into them, is done once.
    """

    def loss(weights: tuple[Variables, Variables], rows: Rows) -> tuple[jax.Array, Extras]:
        collections = state.collections | {NETWORK: state.collections[NETWORK] | weights[1]}
        return step.loss(weights[0], state._replace(collections=collections), rows)

    def add(totals: Any, rows: Rows) -> tuple[Any, Any]:
        gradients, extras = jax.grad(loss, has_aux=True)((state.params, prepared), rows)
        return optax.tree.add(totals, gradients), extras.metrics

    first = jax.tree.map(lambda x: x[:1], rows)
    prepared, unprepare = jax.vjp(
        lambda p: step.forward(p, state, first, [PREPARED])[1], state.params
    )
    # Prepared kernels may be bfloat16, in which a long sum would lose its small terms.
    zeros = optax.tree.zeros_like((state.params, prepared), jnp.float32)
    parts = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), rows)
    (direct, indirect), metrics = jax.lax.scan(add, zeros, parts)
    gradients = optax.tree.add(direct, *unprepare(optax.tree.cast_like(indirect, prepared)))
    metrics = jax.tree.map(functools.partial(jnp.sum, axis=0), metrics)
    return jax.lax.psum(gradients, AXIS), Extras(metrics, state.collections)


def _heads(step: Step) -> dict[Path, Any]:
    return {path: getattr(own, "head", None) for path, own in step.network.walk()}
