"""Training all the members of a model on one split."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax

from jaxcovid.backbones import Variables
from jaxcovid.data.loading import SplitData
from jaxcovid.data.manifest import TEST, VALIDATION
from jaxcovid.models.ensemble import Ensemble
from jaxcovid.runtime import hosts
from jaxcovid.runtime.progress import log
from jaxcovid.training import member_work
from jaxcovid.training.features import Features
from jaxcovid.training.history import Epoch
from jaxcovid.training.loop import Folders
from jaxcovid.training.members import MemberTrainer
from jaxcovid.training.objectives import Objective, build_objective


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
    """Train each member in turn, on all devices, and keep its best epoch.

    Args:
        objective: In place of the recipe's.
        optimiser: In place of the recipe's, with its schedule, decay and rates. It is given the
            parameters as `{"network": ..., "objective": ...}`.
        features: The trunks' outputs, to share them with other calls.
        folders: For checkpoints and logs, by default temporary. Work found there is resumed, so it
            must be this very job's. Several hosts must share them.
    """
    objective = objective or build_objective(model.recipe.train)
    features = features or Features(model, data.dataset)
    result = Trained({}, {}, {VALIDATION: {}, TEST: {}})
    with contextlib.ExitStack() as stack:
        if folders is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folders = Folders(scratch / "checkpoints", scratch / "logs")
        for name in model.members:
            member, own = (
                MemberTrainer(model, name, data, features, result.variables),
                folders.below(name),
            )
            done = member_work.read_finished(own.checkpoints)
            if all(hosts.gather_json(done is not None)) and done:
                log.info("%s is already trained.", name)
            else:
                done = member.train(objective, optimiser, own)
                hosts.on_leader(functools.partial(member_work.keep, own.checkpoints, *done))
            result.variables[name], result.epochs[name] = done
            for split, scores in result.scores.items():
                scores[name] = member.probabilities(done[0], split)
    return result
