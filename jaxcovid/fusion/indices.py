"""What a measure says about its members. Computed on the host, in float64."""

import itertools

import numpy as np

from jaxcovid.fusion.measures import Measure

# How close a measure must come to a simple rule to count as that rule.
NEAR = 0.05


def shapley(measure: Measure) -> np.ndarray:
    """Each member's average gain over all orders of joining: `[members]`, summing to 1.

    Example:
        >>> from jaxcovid.fusion import lambda_measure
        >>> shapley(lambda_measure([0.4, 0.25, 0.37, 0.2])).round(4)
        array([0.3332, 0.2013, 0.3061, 0.1593])
    """
    return np.stack([measure.interaction((member,)) for member in range(measure.members)])


def interactions(measure: Measure) -> np.ndarray:
    """Interaction indices of pairs, `[members, members]`, with 0 on the diagonal.

    Positive: the two are worth more together than apart. Negative: they are redundant.
    """
    result = np.zeros((measure.members, measure.members, *measure.class_shape))
    for i, j in itertools.combinations(range(measure.members), 2):
        result[i, j] = result[j, i] = measure.interaction((i, j))
    return result


def collapse(measure: Measure) -> str | int | None:
    """The simple rule that a measure amounts to, in every class, or None.

    One of "max", "min", "mean", "weighted mean", or the index of the only member that counts.
    The means are what the Choquet integral gives; for Sugeno's they say that no members interact.
    """
    alone = np.eye(measure.members, dtype=bool).reshape(2 * (measure.members,) + (1,))
    singles = np.asarray(measure.worth(list(alone)))
    all_but_one = np.asarray(measure.worth(list(~alone)))
    for member in range(measure.members):
        if np.all(singles[member] >= 1 - NEAR) and np.all(all_but_one[member] <= NEAR):
            return member
    if np.all(singles >= 1 - NEAR):
        return "max"
    if np.all(all_but_one <= NEAR):
        return "min"
    # An additive measure's members gain the same first, last and on average.
    spread = np.ptp([singles, 1 - all_but_one, shapley(measure).reshape(singles.shape)], axis=0)
    if np.all(spread.sum(0) <= 2 * NEAR):
        even = np.all(np.abs(singles - 1 / measure.members).sum(0) <= 2 * NEAR)
        return "mean" if even else "weighted mean"
    return None
