"""A recipe's optimiser, schedule, decay and parameter groups, as one Optax transformation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcovid import settings
from jaxcovid.errors import InputError
from jaxcovid.training.knobs import Knobs

WARMUP_FRACTION = 0.05

Build = Callable[..., optax.GradientTransformation]
_ADAPTED: dict[str, Build] = {
    # With the constants of Keras, which the papers use.
    "rmsprop": functools.partial(optax.rmsprop, eps=1e-7, eps_in_sqrt=False),
    "sgd": functools.partial(optax.sgd, momentum=0.9),
}
OPTIMISERS = dict(_ADAPTED)


def register_optimiser(name: str, build: Build) -> None:
    """Make `build(learning_rate, **train.optimiser_options)` known to recipes as `train.optimiser`."""
    if hasattr(optax, name):
        raise ValueError(f"{name!r} is a name of Optax's: choose another")
    OPTIMISERS[name] = build


def is_registered(spec: settings.Train) -> bool:
    """Whether the optimiser is a user's own, which is promised its rate as a plain number."""
    return OPTIMISERS.get(spec.optimiser) is not _ADAPTED.get(spec.optimiser)


def build_optimiser(
    spec: settings.Train, pretrained: Mapping[tuple[str, ...], int], knobs: Knobs
) -> optax.GradientTransformation:
    """The knobs may be traced.

    Args:
        pretrained: The paths of the parameters that are already trained, each with the number of
            tuned blocks above it.
    """
    source: Any = spec if is_registered(spec) else knobs
    rates = {"new": source.learning_rate} | {
        str(depth): source.backbone_learning_rate * source.layer_decay**depth
        for depth in set(pretrained.values())
    }

    def group(path: tuple[Any, ...], _: Any) -> str:
        return str(pretrained.get(tuple(part.key for part in path), "new"))

    groups: Any = {name: _at_rate(spec, rate, knobs.weight_decay) for name, rate in rates.items()}
    optimiser = optax.chain(
        optax.clip_by_global_norm(spec.clip) if spec.clip else optax.identity(),
        optax.partition(groups, functools.partial(jax.tree.map_with_path, group)),
        optax.scale_by_schedule(schedule(spec, knobs.updates)),
    )
    if spec.accumulate > 1:
        return optax.MultiSteps(optimiser, spec.accumulate).gradient_transformation()
    return optimiser


def schedule(spec: settings.Train, updates: Any) -> optax.Schedule:
    """The share of the learning rate at each update. Plateaus are the loop's to notice."""
    if spec.schedule != "cosine":
        return optax.constant_schedule(1.0)

    def share(count: Any) -> jax.Array:
        warmup = jnp.minimum((count + 1) / jnp.maximum(WARMUP_FRACTION * updates, 1), 1)
        return warmup * (1 + jnp.cos(jnp.pi * jnp.minimum(count / updates, 1))) / 2

    return share


def _at_rate(spec: settings.Train, rate: Any, decay: Any) -> optax.GradientTransformation:
    build = OPTIMISERS.get(spec.optimiser) or getattr(optax, spec.optimiser, None)
    try:
        optimiser = build(rate, **spec.optimiser_options)  # type: ignore[misc]
        trial, update = np.zeros(1, np.float32), optax.with_extra_args_support(optimiser).update
        jax.eval_shape(lambda: update(trial, optimiser.init(trial), trial, value=1.0))
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"Cannot use the optimiser {spec.optimiser!r}: {error if build else 'there is none'}. "
            "Name one of Optax's that needs no line search, such as adam, sgd or lion, and check "
            "train.optimiser_options; or add its plugin."
        ) from error
    kernels = functools.partial(jax.tree.map, lambda value: value.ndim > 1)
    return optax.chain(optimiser, optax.add_decayed_weights(-rate * decay, kernels))
