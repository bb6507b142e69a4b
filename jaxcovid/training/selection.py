"""Fitting a `Selected` member: fuse features, select among them, and fit a classifier."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from jaxcovid import settings
from jaxcovid.models.selected import DEGREES
from jaxcovid.runtime.progress import log
from jaxcovid.training.moth_flame import select_features

# The paper keeps 980 of 1,480 features at this step.
FUSED_SHARE = 980 / 1480
HIDDEN_UNITS = 100
# Margins of 1 for and 1 against become odds of about 50 to 1.
MARGIN_TO_LOGIT = 2.0

Arrays = dict[str, np.ndarray]


def fit_selected(
    parts: Sequence[np.ndarray],
    labels: np.ndarray,
    classes: int,
    spec: settings.Selection,
    seed: int,
) -> Arrays:
    """The variables of the classifier, from each input member's features of the training images."""
    columns, features = maximum_value_fusion(parts), np.hstack(parts)
    mean, deviation = features.mean(0), np.maximum(features.std(0), 1e-6)
    features = (features - mean) / deviation
    options = {key: value for key, value in spec.table().items() if key != "classifier"}
    kept = columns[select_features(features[:, columns], labels, **options, seed=seed)]
    log.info(
        "Of %d features, fusion keeps %d and selection %d.", len(mean), len(columns), len(kept)
    )
    if spec.classifier == "network":
        fitted = _fit_network(features[:, kept], labels, classes, seed)
    else:
        fitted = _fit_svm(features[:, kept], labels, classes, spec.classifier)
    fitted |= {"mean": mean[kept], "deviation": deviation[kept]}
    return {name: value.astype(np.float32) for name, value in fitted.items()} | {
        "columns": kept.astype(np.int32)
    }


def maximum_value_fusion(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Columns of the joined features: those of each part that reach the largest magnitudes."""
    starts = np.cumsum([0, *(part.shape[1] for part in parts)])
    ranked = (np.argsort(-np.abs(part).max(0), kind="stable") for part in parts)
    return np.sort(
        np.concatenate(
            [
                start + order[: round(len(order) * FUSED_SHARE)]
                for start, order in zip(starts, ranked, strict=False)
            ]
        )
    )


def _fit_svm(x: np.ndarray, labels: np.ndarray, classes: int, kind: str) -> Arrays:
    """One machine for each class against the rest, over their pooled support vectors."""
    kernel = {"kernel": "poly", "degree": DEGREES[kind], "coef0": 1} if kind in DEGREES else {}
    weights, bias = np.zeros((len(x), classes)), np.full(classes, -1e4)
    for label in np.unique(labels):
        machine = SVC(gamma="auto", **kernel).fit(x, labels == label)
        weights[machine.support_, label], bias[label] = machine.dual_coef_[0], machine.intercept_[0]
    support = weights.any(1)
    return {
        "basis": x[support],
        "weights": MARGIN_TO_LOGIT * weights[support],
        "bias": MARGIN_TO_LOGIT * bias,
    }


def _fit_network(x: np.ndarray, labels: np.ndarray, classes: int, seed: int) -> Arrays:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        network = MLPClassifier((HIDDEN_UNITS,), random_state=seed).fit(x, labels)
    weights, bias = np.zeros((HIDDEN_UNITS, classes)), np.full(classes, -1e4)
    # For two classes it has one output, the second's logit against the first's 0.
    bias[network.classes_] = 0
    outputs = network.classes_[-network.n_outputs_ :]
    weights[:, outputs], bias[outputs] = network.coefs_[1], network.intercepts_[1]
    return {
        "basis": network.coefs_[0].T,
        "basis_bias": network.intercepts_[0],
        "weights": weights,
        "bias": bias,
    }
