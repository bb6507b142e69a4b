"""Training and fusing on one split, and the protocols that repeat it on others."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcovid import settings, storage
from jaxcovid.data import splits
from jaxcovid.data.dataset import Dataset
from jaxcovid.data.manifest import SPLITS, TEST, TRAIN, VALIDATION, LeftOut
from jaxcovid.errors import InputError
from jaxcovid.evaluation import summary
from jaxcovid.pipeline.fusing import Fuser
from jaxcovid.pipeline.members import Trained, Workshop
from jaxcovid.progress import log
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
    members: dict[str, Trained]
    fuser: Fuser
    scores: dict[str, dict[str, np.ndarray]]  # calibrated, by split and member
    outcome: summary.Outcome


def fit_split(shop: Workshop, assigned: np.ndarray, folders: Folders) -> Fitted:
    """Train on one split's training rows, fuse on its validation rows, and score its test rows."""
    dataset, members = shop.dataset, shop.train(assigned, folders)
    validation = {name: member.scores[VALIDATION] for name, member in members.items()}
    rows, groups = assigned == VALIDATION, dataset.groups(shop.recipe.data.keep_copies_together)
    fuser = Fuser.fit(shop.recipe, validation, dataset.labels[rows], groups[rows])
    scores = {
        split: fuser.calibrated({name: member.scores[split] for name, member in members.items()})
        for split in (VALIDATION, TEST)
    }
    rows = assigned == TEST
    outcome = fuser.outcome(scores[TEST], dataset.classes, dataset.labels[rows], groups[rows])
    return Fitted(members, fuser, scores, outcome)


def require_possible(dataset: Dataset, recipe: settings.Recipe) -> None:
    if recipe.evaluation.protocol == "sources" and len(set(dataset.column("source"))) < 2:
        raise InputError(
            "Leaving a source out needs two or more. Give several DATA, or a source column."
        )
    if recipe.evaluation.protocol == "folds":
        for name, assigned in _rounds(dataset, recipe):
            if not {TRAIN, VALIDATION, TEST} <= set(assigned):
                raise InputError(f"There are too few images for {name}. Lower evaluation.folds.")


def run_protocol(shop: Workshop, folders: Folders) -> tuple[dict[str, Any], list[LeftOut]]:
    """The metrics of the recipe's extra protocol, and the images that its rounds could not use.

    Every round reuses the cached features.
    """
    protocol, labels = shop.recipe.evaluation.protocol, shop.dataset.labels
    rounds, outcomes, left_out = {}, [], []
    for name, assigned in _rounds(shop.dataset, shop.recipe):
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
            for example, split in zip(shop.dataset.examples, assigned, strict=True)
            if split in REASONS
        ]
        if not counts["images"]:
            continue
        log.info("Holding out %s.", name)
        place = f"_{protocol}-{storage.digest(name)[:8]}"
        outcome = fit_split(shop, assigned, Folders(*(f / place for f in folders))).outcome
        outcomes.append(outcome)
        whole = summary.by_source(outcome, np.full(len(outcome.labels), name, object))[name]
        rounds[name] |= whole | summary.compare(outcome)
    if protocol == "holdout":
        return {}, []
    pooled = summary.summarise(_pool(outcomes), shop.recipe.seed) if protocol == "folds" else {}
    return {"protocol": {"name": protocol, "rounds": rounds, "pooled": pooled}}, left_out


def _rounds(dataset: Dataset, recipe: settings.Recipe) -> Iterator[tuple[str, np.ndarray]]:
    spec, groups = recipe.evaluation, dataset.groups(recipe.data.keep_copies_together)
    held_out = {}
    if spec.protocol == "folds":
        fold = splits.assign_folds(dataset.labels, groups, spec.folds, recipe.seed)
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
        first.classes,
        joined("labels"),
        joined("groups"),
        members,
        rules,
        joined("probabilities"),
        first.sole_member,
    )
