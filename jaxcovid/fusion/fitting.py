"""Fits that need no search. Give every fit validation scores, never test scores."""

from typing import Any

import numpy as np

from jaxcovid.fusion.checks import check_fit_data
from jaxcovid.fusion.decisions import accuracy

MAX_STACKING_WEIGHTS = 1_000_000


class TooLargeError(ValueError):
    """A fit that is past its stated size limit."""


def accuracy_densities(scores: Any, labels: Any) -> np.ndarray:
    """`accuracy_i / sum(accuracy)`, as in the papers.

    These sum to 1, so lambda is 0 and their Choquet integral is a weighted mean.
    """
    scores, labels = check_fit_data(scores, labels)
    accuracies = np.array([accuracy(member, labels) for member in scores])
    accuracies = accuracies if accuracies.any() else np.ones_like(accuracies)
    return accuracies / accuracies.sum()


def fit_stacking(scores: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The `weights` and `bias` of `stacking`: multinomial logistic regression with an L2 penalty."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    scores, labels = check_fit_data(scores, labels)
    members, samples, classes = scores.shape
    if members * classes**2 > MAX_STACKING_WEIGHTS:
        raise TooLargeError(f"stacking has at most {MAX_STACKING_WEIGHTS:,} weights")
    inputs = np.column_stack([*scores.astype(np.float64), np.ones(samples)])
    targets = np.eye(classes)[labels]
    penalised = np.append(np.ones(members * classes), 0)[:, None]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, classes)
        log_p = log_softmax(inputs @ weights, axis=1)
        value = (penalised * weights**2).sum() / 2 - (targets * log_p).sum()
        gradient = inputs.T @ (np.exp(log_p) - targets) + penalised * weights
        return value / samples, gradient.ravel() / samples

    start = np.zeros(inputs.shape[1] * classes)
    best = minimize(loss, start, jac=True, method="L-BFGS-B").x.reshape(-1, classes)
    return best[:-1].reshape(members, classes, classes), best[-1]
