"""Fits that need no search. Give every fit validation scores, never test scores."""

from typing import Any

import numpy as np

from jaxcovid.fusion.checks import check_fit_data
from jaxcovid.fusion.decisions import accuracy

MAX_STACKING_WEIGHTS = 1_000_000
# The logit of a class that the fit never saw.
NEVER = -30.0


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
    from sklearn.linear_model import LogisticRegression

    scores, labels = check_fit_data(scores, labels)
    members, _, classes = scores.shape
    if members * classes**2 > MAX_STACKING_WEIGHTS:
        raise TooLargeError(f"stacking has at most {MAX_STACKING_WEIGHTS:,} weights")
    present = np.unique(labels)
    weights, bias = np.zeros((members * classes, classes)), np.full(classes, NEVER)
    bias[present] = 0
    if len(present) > 1:
        # For two classes it has one output, the second's logit against the first's 0.
        model = LogisticRegression(C=2.0 if len(present) == 2 else 1.0, tol=1e-6, max_iter=1000)
        model.fit(np.hstack(list(scores.astype(np.float64))), labels)
        outputs = present[-len(model.coef_) :]
        weights[:, outputs], bias[outputs] = model.coef_.T, model.intercept_
    return weights.reshape(members, classes, classes), bias
