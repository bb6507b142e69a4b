"""Scores and decisions to the numbers of `metrics.json`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcovid.evaluation import uncertainty
from jaxcovid.tasks import Task, metrics

if TYPE_CHECKING:
    from jaxcovid.inference.fusing import Fuser, Scores

Json = dict[str, Any]
SIGNIFICANT = 0.05
# Classes are uneven if the largest is more than this many times the smallest.
UNEVEN = 2


@dataclass(frozen=True)
class Outcome:
    """What an ensemble made of some labelled images, one row an image.

    Attributes:
        groups: Images with one number are not independent: a patient's, or copies.
        members, rules: Each one's decisions. The first rule is the model's own.
        probabilities: That rule's, calibrated.
        sole_member: The member that is the model, where only one is fused.
    """

    task: Task
    labels: np.ndarray
    groups: np.ndarray
    members: Mapping[str, np.ndarray]
    rules: Mapping[str, np.ndarray]
    probabilities: np.ndarray | None = None
    sole_member: str = ""

    @classmethod
    def of(
        cls, task: Task, fuser: "Fuser", scores: "Scores", labels: np.ndarray, groups: np.ndarray
    ) -> "Outcome":
        """From the members' calibrated scores."""
        members = {name: task.decide(own) for name, own in scores.items()}
        sole = fuser.members[0] if len(fuser.members) == 1 else ""
        rules = fuser.decisions(scores, task)
        return cls(task, labels, groups, members, rules, fuser.probabilities(scores), sole)

    @property
    def classes(self) -> list[str]:
        return list(self.task.classes)

    @property
    def rule(self) -> str:
        return next(iter(self.rules))

    @property
    def predicted(self) -> np.ndarray:
        return self.rules[self.rule]


def summarise(outcome: Outcome, seed: int = 0) -> Json:
    """Every metric of the model's rule with its interval, and the accuracy of all the others."""
    labels, count = outcome.labels, len(outcome.classes)

    def measure(weights: np.ndarray) -> dict[tuple[str, ...], np.ndarray]:
        overall, by_class = outcome.task.measure(
            labels, outcome.predicted, outcome.probabilities, weights
        )
        return {(key,): values for key, values in overall.items()} | {
            (key, name): values[:, index]
            for index, name in enumerate(outcome.classes)
            for key, values in by_class.items()
        }

    values, replicates = _bootstrap(measure, outcome.groups, seed)
    result: Json = {"images": len(labels), "classes": outcome.classes, "rule": outcome.rule}
    result["per_class"] = {
        name: {"images": int((labels == index).sum())} for index, name in enumerate(outcome.classes)
    }
    for key, value in values.items():
        entry = result["per_class"][key[1]] if len(key) > 1 else result
        interval = None if np.isnan(value) else _interval(key, values, replicates[key], outcome)
        entry |= {key[0]: None if np.isnan(value) else value, f"{key[0]}_interval": interval}
    # Taken from the table of rules, so that the two show one interval.
    comparison = compare(outcome, seed)
    result |= comparison["rules"][outcome.rule]
    result |= against_guessing(outcome, result)
    counts = metrics.confusion(labels, outcome.predicted, count, np.ones((1, len(labels))))
    result["confusion"] = counts[0].astype(int).tolist()
    result |= comparison
    result["tests"] = _paired_tests(outcome, result["members"])
    result["fusion_verdict"] = fusion_verdict(
        outcome.sole_member or outcome.rule, result["tests"][0]
    )
    return result


def compare(outcome: Outcome, seed: int = 0) -> Json:
    """`members` and `rules`, each with its accuracy and balanced accuracy, and their intervals."""
    sides = {"members": outcome.members, "rules": outcome.rules}
    truth = outcome.labels, outcome.groups
    return {"uneven": is_uneven(outcome.labels)} | {
        side: {name: accuracies(*truth, called, seed) for name, called in decisions.items()}
        for side, decisions in sides.items()
    }


def is_uneven(labels: np.ndarray) -> bool:
    sizes = np.unique(labels, return_counts=True)[1]
    return bool(sizes.max() > UNEVEN * sizes.min())


def against_guessing(outcome: Outcome, result: Json) -> Json:
    """What the classes' shares alone score, and whether the model is surely better."""
    present, sizes = np.unique(outcome.labels, return_counts=True)
    guess = {
        "class": outcome.classes[present[sizes.argmax()]],
        "accuracy": float(sizes.max() / sizes.sum()),
        "balanced_accuracy": 1 / len(present),
        "log_loss": float(-sizes @ np.log(sizes / sizes.sum()) / sizes.sum()),
    }
    ranks = (result.get("auroc_interval") or [1])[0] > 0.5
    better = ranks and result["balanced_accuracy_interval"][0] > 1 / len(present)
    return {"guess": guess, "beats_guessing": better if len(present) > 1 else None}


def accuracy_of(right: np.ndarray, groups: np.ndarray, seed: int = 0) -> Json:
    replicates = uncertainty.resampled_shares(right, groups, seed)
    interval = uncertainty.share_interval(replicates, float(right.mean()), groups)
    return {
        "accuracy": float(right.mean()),
        "accuracy_interval": interval,
        "right": int(right.sum()),
    }


def by_source(outcome: Outcome, sources: np.ndarray) -> Json:
    """Accuracy within each source, and what each of its classes was called."""
    right, result = outcome.predicted == outcome.labels, {}
    for source in sorted(set(sources)):
        rows = sources == source
        classes = {}
        for label in np.unique(outcome.labels[rows]):
            own = rows & (outcome.labels == label)
            called = np.bincount(outcome.predicted[own], minlength=len(outcome.classes))
            classes[outcome.classes[label]] = {
                "images": int(own.sum()),
                **accuracy_of(right[own], outcome.groups[own]),
                "called": dict(zip(outcome.classes, called.tolist(), strict=True)),
            } | ({"accuracy_interval": None} if own.sum() == 1 else {})
        overall = accuracy_of(right[rows], outcome.groups[rows])
        result[source or "unknown"] = {"images": int(rows.sum()), **overall, "classes": classes}
    return result


def paired_test(outcome: Outcome, rule: str, name: str, other: np.ndarray) -> Json:
    ours, theirs = outcome.rules[rule] == outcome.labels, other == outcome.labels
    return {
        "against": name,
        "gained": int((ours & ~theirs).sum()),
        "lost": int((~ours & theirs).sum()),
        "p_value": uncertainty.paired_p_value(ours, theirs, outcome.groups),
    }


def is_worse(test: Json) -> bool:
    return test["gained"] < test["lost"] and test["p_value"] < SIGNIFICANT


def fusion_verdict(rule: str, test: Json) -> str:
    counts = f"{test['gained']} gained, {test['lost']} lost, p = {test['p_value']:.2g}"
    best = f"the best member, {test['against']}"
    if is_worse(test):
        return f"Fusion ({rule}) is worse than {best} ({counts})."
    if test["gained"] <= test["lost"]:
        return f"Fusion ({rule}) does not beat {best} ({counts})."
    if test["p_value"] >= SIGNIFICANT:
        return f"Fusion ({rule}) does not beat {best}, by more than chance ({counts})."
    return f"Fusion ({rule}) beats {best} ({counts})."


def _paired_tests(outcome: Outcome, members: Json) -> list[Json]:
    # The best on these very images, which can only make the comparison harder on fusion.
    others = [name for name in members if name != outcome.sole_member] or list(members)
    best = max(others, key=lambda name: members[name]["accuracy"])
    rivals = [(best, outcome.members[best])]
    if outcome.rule != "mean" and "mean" in outcome.rules:
        rivals.append(("mean", outcome.rules["mean"]))
    return [paired_test(outcome, outcome.rule, *rival) for rival in rivals]


def accuracies(labels: np.ndarray, groups: np.ndarray, called: np.ndarray, seed: int = 0) -> Json:
    right = called == labels
    by_class = [
        accuracy_of(right[rows], groups[rows], seed)
        for rows in (labels == label for label in np.unique(labels))
    ]
    shares, intervals = (
        [own[key] for own in by_class] for key in ("accuracy", "accuracy_interval")
    )
    # A bootstrap of all the images would often miss a rare class altogether.
    return accuracy_of(right, groups, seed) | {
        "balanced_accuracy": float(np.mean(shares)),
        "balanced_accuracy_interval": uncertainty.interval_of_mean(shares, intervals),
    }


def _interval(
    key: tuple[str, ...], values: dict[Any, float], replicates: np.ndarray, outcome: Outcome
) -> uncertainty.Interval:
    """The bootstrap's, widened wherever few images or no errors would make it too sure."""
    bootstrap = uncertainty.percentile_interval(replicates)
    if len(key) == 1:
        areas = [(key[0], name) for name in outcome.classes if key[0] in ("auroc", "auprc")]
        bounds = [
            _area_interval(own, values, outcome) for own in areas if not np.isnan(values[own])
        ]
        return uncertainty.widest(bootstrap, np.mean(bounds, axis=0).tolist() if bounds else None)
    index, value = outcome.classes.index(key[1]), values[key]
    actual, called = outcome.labels == index, outcome.predicted == index
    if actual.sum() == 1:
        return None
    if key[0] in ("auroc", "auprc"):
        return uncertainty.widest(bootstrap, _area_interval(key, values, outcome))
    if key[0] == "f1":
        # It rises with the share of true positives among the images that are either.
        groups = outcome.groups[actual | called]
        shares = uncertainty.share_interval(
            replicates / (2 - replicates), value / (2 - value), groups
        )
        return shares and [2 * share / (1 + share) for share in shares]
    among = {"precision": called, "sensitivity": actual, "specificity": ~actual}.get(key[0])
    if among is None:
        return bootstrap
    return uncertainty.share_interval(replicates, value, outcome.groups[among])


def _area_interval(key: tuple[str, ...], values: dict[Any, float], outcome: Outcome) -> list[float]:
    actual = outcome.labels == outcome.classes.index(key[1])
    positives, negatives = (len(np.unique(outcome.groups[rows])) for rows in (actual, ~actual))
    if key[0] == "auroc":
        return uncertainty.auroc_interval(values[key], positives, negatives)
    return uncertainty.wilson_interval(values[key], positives)


def _bootstrap(
    measure: Callable[[np.ndarray], dict[Any, np.ndarray]], groups: np.ndarray, seed: int
) -> tuple[dict[Any, float], dict[Any, np.ndarray]]:
    values = {key: float(value[0]) for key, value in measure(np.ones((1, len(groups)))).items()}
    blocks = [measure(weights) for weights in uncertainty.resamples(groups, seed)]
    return values, {key: np.concatenate([block[key] for block in blocks]) for key in values}
