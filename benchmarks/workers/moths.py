"""Moth-flame selection. Both subsets are judged by one SVM on rows that neither search saw."""

import numpy as np
from sklearn.datasets import make_classification
from sklearn.svm import SVC

from benchmarks.workers.protocol import once

TRAINING, COLUMNS, THRESHOLD = 1500, 980, 0.4


def ours(case):
    from jaxcovid.training.moth_flame import select_features

    return _judged(
        lambda x, y: select_features(x, y, moths=case["moths"], iterations=case["iterations"])
    )


def loop(case):
    def select(x, y):
        rng, count, cut = np.random.default_rng(0), case["moths"], 2 * len(x) // 3
        moths, flames, costs = rng.random((count, COLUMNS)), np.empty((0, COLUMNS)), []
        for number in range(1, case["iterations"] + 1):
            for mask in moths > THRESHOLD:
                error = 1 - _svm().fit(x[:cut, mask], y[:cut]).score(x[cut:, mask], y[cut:])
                costs.append(error + 0.01 * mask.mean())
            best, progress = np.argsort(costs)[:count], number / case["iterations"]
            flames, costs = np.vstack([flames, moths])[best], [costs[i] for i in best]
            targets = flames[np.minimum(range(count), round(count - progress * (count - 1)) - 1)]
            t = rng.uniform(-1 - progress, 1, moths.shape)
            moths = (np.abs(targets - moths) * np.exp(t) * np.cos(2 * np.pi * t) + targets).clip(
                0, 1
            )
        return flames[0] > THRESHOLD

    return _judged(select)


def _svm():
    return SVC(kernel="poly", degree=2, coef0=1, gamma="auto")


def _judged(select):
    # Many correlated columns and well-separated classes, as a network's features have.
    x, y = make_classification(
        TRAINING + 3000,
        COLUMNS,
        n_informative=30,
        n_redundant=500,
        n_classes=3,
        class_sep=1.5,
        random_state=0,
    )
    x, masks = np.float32((x - x.mean(0)) / x.std(0)), []
    result = once(lambda: masks.append(select(x[:TRAINING], y[:TRAINING])))
    x = x[:, masks[0]]
    accuracy = _svm().fit(x[:TRAINING], y[:TRAINING]).score(x[TRAINING:], y[TRAINING:])
    return result | {"notes": {"features": x.shape[1], "accuracy": round(accuracy, 4)}}
