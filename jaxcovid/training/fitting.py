"""Training all the members of a model, on one split or on several."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax

from jaxcovid.backbones import Variables
from jaxcovid.data.loading import SplitData
from jaxcovid.data.manifest import TEST, VALIDATION
from jaxcovid.errors import TrainingError
from jaxcovid.models.ensemble import Ensemble
from jaxcovid.training.features import Features
from jaxcovid.training.fits import Fit, Result, training
from jaxcovid.training.history import Epoch
from jaxcovid.training.lanes import Folders
from jaxcovid.training.objectives import Objective

# The name of the split whose weights are wanted. Of any other, only the scores are.
MAIN = ""


class Trained(NamedTuple):
    """Each field is by member. `scores` has their own probabilities for validation and for test."""

    variables: dict[str, Variables]
    epochs: dict[str, list[Epoch]]
    scores: dict[str, dict[str, np.ndarray]]


def fit(
    model: Ensemble,
    data: SplitData,
    *,
    objective: Objective | None = None,
    optimiser: optax.GradientTransformation | None = None,
    features: Features | None = None,
    folders: Folders | None = None,
) -> Trained:
    """Train each member, on all cores or devices, and keep its best epoch.

    Args:
        objective: In place of the recipe's.
        optimiser: In place of the recipe's, with its schedule, decay and rates. It is given the
            parameters as `{"network": ..., "objective": ...}`.
        features: The trunks' outputs, to share them with other calls.
        folders: For checkpoints and logs, by default temporary. Work found there is resumed, so it
            must be this very job's. Several hosts must share them.
    """
    features = features or Features(model, data.dataset.cache)
    with contextlib.ExitStack() as stack:
        if folders is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folders = Folders(scratch / "checkpoints", scratch / "logs")
        splits = {MAIN: (data, folders)}
        trained = stack.enter_context(fitting(model, splits, features, objective, optimiser))
    return trained[MAIN]


@contextlib.contextmanager
def fitting(
    model: Ensemble,
    splits: Mapping[str, tuple[SplitData, Folders]],
    features: Features,
    objective: Objective | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Iterator[dict[str, Trained]]:
    """Train on each named split. The block runs beside the last fits, and the result is whole after."""
    fits: dict[tuple[str, str], Fit] = {}
    for split, (data, folders) in splits.items():
        for name, spec in model.recipe.members.items():
            title = name if split == MAIN else f"{name} without {split}"
            inputs = tuple(fits[split, part] for part in spec.inputs)
            fits[split, name] = Fit(title, model, name, data, features, folders.below(name), inputs)
    results: dict[Fit, Result] = {}

    def done(fit: Fit, result: Result | TrainingError) -> None:
        if isinstance(result, TrainingError):
            raise result
        results[fit] = result if fit is fits[MAIN, fit.name] else result._replace(variables={})

    trained = {split: Trained({}, {}, {VALIDATION: {}, TEST: {}}) for split in splits}
    with training(list(fits.values()), done, objective, optimiser):
        yield trained
    for (split, name), fit in fits.items():
        trained[split].variables[name], trained[split].epochs[name], scores = results[fit]
        for part, by_member in trained[split].scores.items():
            by_member[name] = scores[part]
