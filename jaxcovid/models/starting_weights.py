"""The variables that training starts from."""

import dataclasses
import zlib

import jax
import numpy as np

from jaxcovid import backbones, settings
from jaxcovid.backbones import Variables
from jaxcovid.errors import InputError
from jaxcovid.models.ensemble import Ensemble, build_ensemble, is_pretrained
from jaxcovid.models.networks import Network
from jaxcovid.runtime.target import Target
from jaxcovid.tasks import Task


def build_model(recipe: settings.Recipe, task: Task, target: Target | None = None) -> Ensemble:
    """A recipe's networks, with the backbones' weights that training starts from.

    Args:
        target: The hardware to write its programs for. By default, the one at hand.
    """
    return dataclasses.replace(build_ensemble(recipe, task, target), weights=load_backbones(recipe))


def load_backbones(recipe: settings.Recipe) -> dict[str, Variables]:
    """Each member's backbone, up to its stage. Members that name the same one share it."""
    loaded: dict[tuple[str, str, str], Variables] = {}
    result = {}
    for name, spec in recipe.members.items():
        if not spec.backbone:
            continue
        key = (spec.backbone, spec.stage, spec.weights)
        if key not in loaded:
            try:
                _, loaded[key] = backbones.load(
                    spec.backbone,
                    is_pretrained(spec, recipe),
                    weights=spec.weights or None,
                    stage=spec.stage or None,
                    seed=recipe.seed,
                    size=recipe.data.size,
                )
            except InputError as error:
                raise InputError(str(error).replace("members.NAME.", f"members.{name}.")) from error
        result[name] = loaded[key]
    return result


def nest(children: dict[str, Variables]) -> Variables:
    """The variables of a module's children, as that module's."""
    groups = {group for variables in children.values() for group in variables}
    return {
        group: {name: own[group] for name, own in children.items() if group in own}
        for group in groups
    }


def initialise(
    name: str, network: Network, inputs: tuple[np.ndarray, ...], given: Variables, seed: int
) -> Variables:
    """Seeded variables for a network, with those in `given` taken as they are."""

    def fresh(key: jax.Array, inputs: tuple[jax.Array, ...], given: Variables) -> Variables:
        return _overlay(dict(network.init(key, inputs)), given)

    # By name, so that adding a member changes no other.
    key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
    # It runs once, so compiling it well costs more than it saves.
    return jax.jit(fresh, compiler_options={"xla_backend_optimization_level": 1})(
        key, inputs, given
    )


def _overlay(tree: Variables, given: Variables) -> Variables:
    return {
        name: _overlay(value, given.get(name, {}))
        if isinstance(value, dict)
        else given.get(name, value)
        for name, value in tree.items()
    }
