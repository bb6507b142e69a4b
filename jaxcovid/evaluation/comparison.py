"""Classifiers on the same images, each under one seed or several: estimates and paired tests."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxcovid.evaluation import summary, uncertainty
from jaxcovid.evaluation.summary import Json
from jaxcovid.tasks.metrics import SMALLEST_PROBABILITY

METRICS = ("accuracy", "balanced_accuracy", "auroc", "log_loss")
TESTED = ("accuracy", "auroc")


class Estimate(NamedTuple):
    """A metric, and each group's share of its error to first order, which gives its variance."""

    value: float
    errors: np.ndarray

    @property
    def variance(self) -> float:
        count = len(self.errors)
        return float(np.square(self.errors).sum() * count / max(count - 1, 1))

    @property
    def interval(self) -> list[float]:
        reach = uncertainty.Z * math.sqrt(self.variance)
        return [max(self.value - reach, 0.0), self.value + reach]


@dataclass(frozen=True)
class Contender:
    """`called[seed, image]` and `probabilities[seed, image, class]`, with the images' truth.

    Attributes:
        groups: Numbers from 0 without gaps. Images with one number are not independent.
    """

    labels: np.ndarray
    groups: np.ndarray
    called: np.ndarray
    probabilities: np.ndarray

    @functools.cached_property
    def estimates(self) -> dict[str, list[Estimate]]:
        """For each seed. With images of one class only, there is no AUROC."""
        truth = self.probabilities[:, np.arange(len(self.labels)), self.labels]
        losses = -np.log(truth.astype(float).clip(SMALLEST_PROBABILITY))
        areas = self.areas if len(set(self.labels)) > 1 else []
        return {
            "accuracy": [self._mean(own == self.labels) for own in self.called],
            "log_loss": [self._mean(own) for own in losses],
            "auroc": [_average(list(own.values())) for own in areas],
        }

    @functools.cached_property
    def areas(self) -> list[dict[int, Estimate]]:
        """Each seed's AUROC for each class against the rest."""
        return [
            {label: self._area(own[:, label], self.labels == label) for label in set(self.labels)}
            for own in self.probabilities
        ]

    def describe(self) -> Json:
        """Each metric's mean and standard deviation over the seeds, and their mean interval."""
        seeds = [summary.accuracies(self.labels, self.groups, own) for own in self.called]
        for seed, entry in enumerate(seeds):
            loss = self.estimates["log_loss"][seed]
            entry |= {"log_loss": loss.value, "log_loss_interval": loss.interval}
            if areas := self.estimates["auroc"]:
                entry |= {"auroc": areas[seed].value, "auroc_interval": self._area_interval(seed)}
        result: Json = {"seeds": len(seeds)}
        for key in METRICS:
            values = [entry[key] for entry in seeds if key in entry]
            bounds = [entry[f"{key}_interval"] for entry in seeds if key in entry]
            result |= {
                key: float(np.mean(values)) if values else None,
                f"{key}_interval": np.mean(bounds, axis=0).tolist() if values else None,
                f"{key}_spread": float(np.std(values, ddof=1)) if len(values) > 1 else None,
                f"{key}_by_seed": values,
            }
        return result

    def _mean(self, values: np.ndarray) -> Estimate:
        return Estimate(
            float(values.mean()), np.bincount(self.groups, values - values.mean()) / len(values)
        )

    def _area(self, scores: np.ndarray, positive: np.ndarray) -> Estimate:
        """DeLong's placements, summed within groups as by Obuchowski (1997)."""
        places = np.empty(len(scores))
        for rows, sign in ((positive, 1), (~positive, -1)):
            others = np.sort(sign * scores[~rows])
            below = [
                np.searchsorted(others, sign * scores[rows], side) for side in ("left", "right")
            ]
            places[rows] = np.mean(below, axis=0) / len(others)
        area = float(places[positive].mean())
        sizes = np.where(positive, positive.sum(), (~positive).sum())
        return Estimate(area, np.bincount(self.groups, (places - area) / sizes))

    def _area_interval(self, seed: int) -> uncertainty.Interval:
        """Widened to Newcombe's, which does not shrink to a point at a perfect score."""
        bounds = [
            uncertainty.auroc_interval(area.value, *self.sides(label))
            for label, area in self.areas[seed].items()
        ]
        normal = np.minimum(self.estimates["auroc"][seed].interval, 1).tolist()
        return uncertainty.widest(normal, np.mean(bounds, axis=0).tolist())

    def sides(self, label: int) -> tuple[int, int]:
        """How many groups have this class, and how many another."""
        own = self.labels == label
        return len(np.unique(self.groups[own])), len(np.unique(self.groups[~own]))


def compare(contenders: Mapping[str, Contender]) -> Json:
    """`results` by name, and `tests` of every pair."""
    labels = next(iter(contenders.values())).labels
    tests = [
        {"first": first, "second": second, **paired_test(metric, one, other)}
        for (first, one), (second, other) in itertools.combinations(contenders.items(), 2)
        for metric in TESTED
        if one.estimates[metric]
    ]
    for test, corrected in zip(tests, holm([test["p_value"] for test in tests]), strict=True):
        test["p_corrected"] = corrected
    return {
        "images": len(labels),
        "uneven": summary.is_uneven(labels),
        "guess": float(np.bincount(labels).max() / len(labels)),
        "results": {name: own.describe() for name, own in contenders.items()},
        "tests": tests,
    }


def paired_test(metric: str, first: Contender, second: Contender) -> Json:
    """Of the difference between their means over the seeds. It must stand out from two noises.

    One comes from the choice of patients. The other, known only from several seeds, from training.
    """
    ours, theirs = first.estimates[metric], second.estimates[metric]
    means = _average(ours), _average(theirs)
    difference = Estimate(means[0].value - means[1].value, means[0].errors - means[1].errors)
    groups = len(difference.errors)
    if metric == "auroc":
        groups = min(min(first.sides(label)) for label in first.areas[0])
    values = [np.array([estimate.value for estimate in own]) for own in (ours, theirs)]
    # Two settings under one seed start from the same weights and meet the same batches.
    samples = [values[0] - values[1]] if len(ours) == len(theirs) else values
    noises = [(difference.variance, max(groups - 1, 1))]
    noises += [(own.var(ddof=1) / len(own), len(own) - 1) for own in samples if len(own) > 1]
    p_value = _t_test(difference.value, noises) if len(noises) > 1 or metric == "auroc" else 0.0
    if metric == "accuracy":
        scale = math.lcm(len(ours), len(theirs))
        right = [
            (own.called == own.labels).sum(0) * scale // len(own.called) for own in (first, second)
        ]
        p_value = max(p_value, uncertainty.paired_p_value(right[0], right[1], first.groups))
    # No test on so few groups can be surer than that all of them agree.
    p_value = max(p_value, 2.0 ** (1 - len(difference.errors)))
    return {"metric": metric, "difference": difference.value, "p_value": p_value}


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected so that the chance of any false finding among them all is at most the level."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    scaled = np.sort(p_values) * np.arange(len(order), 0, -1)
    corrected[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return corrected.tolist()


def _t_test(difference: float, noises: list[tuple[float, int]]) -> float:
    """Two-sided, for a sum of variances, each with its degrees of freedom (Satterthwaite)."""
    from scipy.special import stdtr

    variance = sum(part for part, _ in noises)
    if variance < 1e-24:
        return float(abs(difference) < 1e-12)
    freedom = variance**2 / sum(part**2 / count for part, count in noises)
    return float(2 * stdtr(freedom, -abs(difference) / math.sqrt(variance)))


def _average(estimates: Sequence[Estimate]) -> Estimate:
    values, errors = zip(*estimates, strict=True)
    return Estimate(float(np.mean(values)), np.mean(errors, axis=0))
