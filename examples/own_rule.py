"""A rule of your own: `jaxcovid fuse SCORES --plugin own_rule.py`, or `fusion.rule = "power_mean"`."""

import numpy as np

from jaxcovid import fusion


def power_mean(scores, power):
    """`scores[members, samples, classes]` to `[samples, classes]`."""
    return np.mean(np.maximum(scores, 1e-6) ** power, axis=0) ** (1 / power)


def fit(scores, labels):
    """Sees validation scores only. What it returns is saved with the model."""
    powers = (1.0, 0.5, 2.0, -1.0, 4.0)
    return {"power": max(powers, key=lambda p: fusion.accuracy(power_mean(scores, p), labels))}


fusion.register_rule("power_mean", power_mean, fit=fit)
