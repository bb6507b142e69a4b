"""A recipe's optimiser, schedule, decay and parameter groups, as one Optax transformation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxcovid import settings
from jaxcovid.errors import InputError

WARMUP_FRACTION = 0.05

Build = Callable[..., optax.GradientTransformation]
OPTIMISERS: dict[str, Build] = {
    # With the constants of Keras, which the papers use.
    "rmsprop": functools.partial(optax.rmsprop, eps=1e-7, eps_in_sqrt=False),
    "sgd": functools.partial(optax.sgd, momentum=0.9),
}


def register_optimiser(name: str, build: Build) -> None:
    """Make `build(learning_rate, **train.optimiser_options)` known to recipes as `train.optimiser`."""
    if hasattr(optax, name):
        raise ValueError(f"{name!r} is a name of Optax's: choose another")
    OPTIMISERS[name] = build


def build_optimiser(
    spec: settings.Train, steps: int, pretrained: Mapping[tuple[str, ...], int]
) -> optax.GradientTransformation:
    """For a run of this many steps.

    Args:
        pretrained: The paths of the parameters that are already trained, each with the number of
            tuned blocks above it.
    """
    rates = {"new": spec.learning_rate} | {
        str(depth): spec.backbone_learning_rate * spec.layer_decay**depth
        for depth in set(pretrained.values())
    }

    def group(path: tuple[Any, ...], _: Any) -> str:
        return str(pretrained.get(tuple(part.key for part in path), "new"))

    groups: Any = {name: _at_rate(spec, rate) for name, rate in rates.items()}
    optimiser = optax.chain(
        optax.clip_by_global_norm(spec.clip) if spec.clip else optax.identity(),
        optax.partition(groups, functools.partial(jax.tree.map_with_path, group)),
        optax.scale_by_schedule(schedule(spec, max(steps // spec.accumulate, 1))),
    )
    if spec.accumulate > 1:
        return optax.MultiSteps(optimiser, spec.accumulate).gradient_transformation()
    return optimiser


def schedule(spec: settings.Train, updates: int) -> optax.Schedule:
    """The share of the learning rate at each update. Plateaus are the loop's to notice."""
    if spec.schedule != "cosine":
        return optax.constant_schedule(1.0)
    warmup = optax.linear_schedule(0.0, 1.0, max(WARMUP_FRACTION * updates, 1))  # type: ignore[arg-type]
    cosine = optax.cosine_decay_schedule(1.0, updates)
    return lambda count: warmup(count + 1) * cosine(count)


def _at_rate(spec: settings.Train, rate: float) -> optax.GradientTransformation:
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
    if not spec.weight_decay:
        return optimiser
    kernels = functools.partial(jax.tree.map, lambda value: value.ndim > 1)
    return optax.chain(optimiser, optax.add_decayed_weights(-rate * spec.weight_decay, kernels))
