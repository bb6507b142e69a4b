"""Classification metrics for many weightings of the images at once, as a bootstrap needs.

`weights` is `[weightings, images]`, and each result has that first axis. Undefined values are NaN.
"""

import numpy as np

CALIBRATION_BINS = 15
SMALLEST_PROBABILITY = 1e-15

Metrics = dict[str, np.ndarray]


def confusion(
    labels: np.ndarray, predicted: np.ndarray, classes: int, weights: np.ndarray
) -> np.ndarray:
    """`[weightings, true class, predicted class]`."""
    return _totals(labels * classes + predicted, classes**2, weights).reshape(-1, classes, classes)


def from_confusion(counts: np.ndarray) -> tuple[Metrics, Metrics]:
    """Overall and per-class metrics. Balanced accuracy averages the classes that are present."""
    right = np.einsum("...ii->...i", counts)
    actual, called, total = counts.sum(-1), counts.sum(-2), counts.sum((-1, -2))[..., None]
    sensitivity = _ratio(right, actual)
    overall = {
        "accuracy": _ratio(right.sum(-1), total[..., 0]),
        "balanced_accuracy": _mean_of_defined(sensitivity),
    }
    return overall, {
        "precision": _ratio(right, called),
        "sensitivity": sensitivity,
        "specificity": _ratio(total - actual - called + right, total - actual),
        "f1": _ratio(2 * right, actual + called),
    }


def from_probabilities(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
) -> tuple[Metrics, Metrics]:
    """Overall and per-class metrics. AUROC and AUPRC are each class against the rest, then averaged."""
    truth = np.eye(probabilities.shape[1], dtype=bool)[labels]
    areas = np.array(
        [_areas(*pair, weights) for pair in zip(truth.T, probabilities.T, strict=True)]
    )
    auroc, auprc = areas.transpose(1, 2, 0)
    total = weights.sum(1)
    top = probabilities.argmax(1) == labels, probabilities.max(1)
    overall = {
        "auroc": _mean_of_defined(auroc),
        "auprc": _mean_of_defined(auprc),
        "log_loss": weights @ -np.log(probabilities[truth].clip(SMALLEST_PROBABILITY)) / total,
        "brier": weights @ np.square(probabilities - truth).sum(1) / total,
        "calibration_error": _calibration_error(*top, weights),
    }
    errors = [_calibration_error(*p, weights) for p in zip(truth.T, probabilities.T, strict=True)]
    return overall, {
        "auroc": auroc,
        "auprc": auprc,
        "prevalence": weights @ truth / total[:, None],
        "mean_probability": weights @ probabilities / total[:, None],
        "calibration_error": np.transpose(errors),
    }


def positives_found(
    positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """True and false positives as the threshold falls through each distinct score, from none."""
    order = np.argsort(-scores, kind="stable")
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    ordered = weights[:, order]
    true, called = (np.cumsum(w, axis=1)[:, ends] for w in (ordered * positive[order], ordered))
    return np.pad(true, ((0, 0), (1, 0))), np.pad(called - true, ((0, 0), (1, 0)))


def _calibration_error(
    happened: np.ndarray, probability: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    bins = np.minimum((probability * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    gaps = _totals(bins, CALIBRATION_BINS, weights * (happened - probability))
    return np.abs(gaps).sum(1) / weights.sum(1)


def _areas(positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    true, false = positives_found(positive, scores, weights)
    pairs = true[:, -1] * false[:, -1]
    precision = np.nan_to_num(_ratio(true, true + false)[:, 1:])
    average_precision = _ratio((np.diff(true) * precision).sum(1), true[:, -1])
    return [
        _ratio(np.trapezoid(true, false), pairs),
        np.where(pairs > 0, average_precision, np.nan),
    ]


def _totals(bins: np.ndarray, length: int, weights: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(bins, row, length) for row in weights])


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(-1))
