"""Training and fusing on one split, and the protocols that repeat it on others."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcovid import settings, training
from jaxcovid.data import splits
from jaxcovid.data.dataset import Dataset
from jaxcovid.data.loading import SplitData
from jaxcovid.data.manifest import SPLITS, TEST, TRAIN, VALIDATION, LeftOut
from jaxcovid.errors import InputError
from jaxcovid.evaluation import summary
from jaxcovid.fusion.folds import assign_folds
from jaxcovid.inference.model import Model, finish
from jaxcovid.models import Ensemble
from jaxcovid.runtime import storage
from jaxcovid.runtime.progress import log
from jaxcovid.training.features import Features
from jaxcovid.training.loop import Folders

UNSEEN, UNUSED = "unseen", "unused"
REASONS = {
    splits.LEAKED: "shares a patient or a copy with a held-out image",
    UNSEEN: "of a class that is not in training",
    UNUSED: "nothing is left to learn or to test",
}
# The keys of a round's counts, which add up to all the images.
COUNTED = {
    TRAIN: "trained_on",
    VALIDATION: "validated_on",
    TEST: "images",
    splits.LEAKED: "tied_to_held_out",
    UNSEEN: "of_unseen_classes",
    UNUSED: "unused",
}


class Fitted(NamedTuple):
    model: Model
    trained: training.Trained
    outcome: summary.Outcome


def fit_split(ensemble: Ensemble, data: SplitData, features: Features, folders: Folders) -> Fitted:
    """Train on one split's training rows, fuse on its validation rows, and score its test rows."""
    trained = training.fit(ensemble, data, features=features, folders=folders)
    model = finish(ensemble, data, trained.variables, trained.scores[VALIDATION])
    groups = data.dataset.groups(ensemble.recipe.data.keep_copies_together)[data.rows(TEST)]
    scores = model.fuser.calibrated(trained.scores[TEST])
    return Fitted(model, trained, summary.Outcome.of(model, scores, data.labels(TEST), groups))


def require_possible(dataset: Dataset, recipe: settings.Recipe) -> None:
    if recipe.evaluation.protocol == "sources" and len(set(dataset.column("source"))) < 2:
        raise InputError(
            "Leaving a source out needs two or more. Give several DATA, or a source column."
        )
    if recipe.evaluation.protocol == "folds":
        for name, assigned in _rounds(dataset, recipe):
            if not {TRAIN, VALIDATION, TEST} <= set(assigned):
                raise InputError(f"There are too few images for {name}. Lower evaluation.folds.")


def run_protocol(
    ensemble: Ensemble, dataset: Dataset, features: Features, folders: Folders
) -> tuple[dict[str, Any], list[LeftOut]]:
    """The metrics of the recipe's extra protocol, and the images that its rounds could not use.

    Every round reuses the cached features.
    """
    protocol, labels = ensemble.recipe.evaluation.protocol, dataset.labels
    rounds, outcomes, left_out = {}, [], []
    for name, assigned in _rounds(dataset, ensemble.recipe):
        known = np.unique(labels[assigned == TRAIN])
        # A class that only the held-out part has cannot be learned, and says nothing of transfer.
        assigned[(assigned == TEST) & ~np.isin(labels, known)] = UNSEEN
        if len(known) < 2 or not {VALIDATION, TEST} <= set(assigned):
            log.warning("Holding out %s leaves nothing to learn or to test.", name)
            assigned[np.isin(assigned, SPLITS)] = UNUSED
        counts = {key: int((assigned == split).sum()) for split, key in COUNTED.items()}
        rounds[name] = {"accuracy": None, **counts}
        left_out += [
            LeftOut(example.path, f"holding out {name}: {REASONS[split]}")
            for example, split in zip(dataset.examples, assigned, strict=True)
            if split in REASONS
        ]
        if not counts["images"]:
            continue
        log.info("Holding out %s.", name)
        place = f"_{protocol}-{storage.digest(name)[:8]}"
        outcome = fit_split(
            ensemble, SplitData(dataset, assigned), features, folders.below(place)
        ).outcome
        outcomes.append(outcome)
        whole = summary.by_source(outcome, np.full(len(outcome.labels), name, object))[name]
        rounds[name] |= whole | summary.compare(outcome)
    if protocol == "holdout":
        return {}, []
    pooled = summary.summarise(_pool(outcomes), ensemble.recipe.seed) if protocol == "folds" else {}
    return {"protocol": {"name": protocol, "rounds": rounds, "pooled": pooled}}, left_out


def _rounds(dataset: Dataset, recipe: settings.Recipe) -> Iterator[tuple[str, np.ndarray]]:
    spec, groups = recipe.evaluation, dataset.groups(recipe.data.keep_copies_together)
    held_out = {}
    if spec.protocol == "folds":
        fold = assign_folds(dataset.labels, groups, spec.folds, recipe.seed)
        held_out = {f"fold {number + 1}": fold == number for number in range(spec.folds)}
    elif spec.protocol == "sources":
        sources = dataset.column("source")
        held_out = {source or "unknown": sources == source for source in sorted(set(sources))}
    for name, rows in held_out.items():
        given = np.where(rows, TEST, TRAIN).tolist()
        fractions = {"validation": recipe.data.validation, "test": 0.0}
        yield (
            name,
            splits.assign_splits(dataset.labels, groups, given, **fractions, seed=recipe.seed),
        )


def _pool(outcomes: list[summary.Outcome]) -> summary.Outcome:
    def joined(field: str, key: str | None = None) -> np.ndarray:
        parts = [getattr(outcome, field) for outcome in outcomes]
        return np.concatenate([part if key is None else part[key] for part in parts])

    first = outcomes[0]
    members, rules = (
        {key: joined(side, key) for key in getattr(first, side)} for side in ("members", "rules")
    )
    return summary.Outcome(
        first.task,
        joined("labels"),
        joined("groups"),
        members,
        rules,
        joined("probabilities"),
        first.sole_member,
    )
