"""Fused scores to probabilities: `p` proportional to `score ** power`, fitted on validation."""

import numpy as np

from jaxcovid import fusion

# Added to normalised scores, since a vote or a minimum can be exactly 0.
FLOOR = 1e-6
POWERS = np.geomspace(0.02, 200, 401)


def fit_power(fused: np.ndarray, labels: np.ndarray) -> float:
    """The power with the least log loss.

    As in Platt's method the targets stop short of 0 and 1, by as much as the validation set's
    size leaves in doubt. A set with no errors would otherwise ask for infinite confidence.
    """
    samples, classes = fused.shape
    targets = (np.eye(classes)[labels] * samples + 1) / (samples + classes)
    losses = [-(targets * _log_probabilities(fused, power)).sum() for power in POWERS]
    return float(POWERS[np.argmin(losses)])


def calibrate(fused: np.ndarray, power: float, winners: np.ndarray) -> np.ndarray:
    """Probabilities whose largest is the winner's, also where the fused scores tie."""
    probabilities = np.exp(_log_probabilities(fused, power))
    probabilities[np.arange(len(winners)), winners] *= 1 + 1e-6
    return fusion.normalise(probabilities)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """In float64. SciPy's would add its import to every `predict`."""
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _log_probabilities(fused: np.ndarray, power: float) -> np.ndarray:
    return log_softmax(power * np.log(fusion.normalise(fused) + FLOOR))
