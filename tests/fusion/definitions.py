"""The textbook definitions, one vector at a time in float64. `g` takes a set of members."""

import itertools
import math

import numpy as np
from scipy.optimize import brentq


def lambda_of(densities):
    densities = np.asarray(densities, np.float64)
    excess = math.fsum([*densities, -1])
    if abs(excess) < 1e-14:
        return 0.0
    # Dividing the polynomial by lambda removes its root at 0.
    coefficients = np.poly(-densities)[1:]
    coefficients[0] = excess

    def reduced(lam):
        return np.polynomial.polynomial.polyval(lam, coefficients)

    if excess > 0:
        return brentq(reduced, -1, 0, xtol=1e-300) if reduced(-1) < 0 else -1.0
    high = next(2.0**k for k in range(200) if reduced(2.0**k) > 0)
    return brentq(reduced, 0, high, xtol=1e-300)


def lambda_worth(densities, lam=None):
    lam = lambda_of(densities) if lam is None else lam

    def g(members):
        if lam == 0:
            return sum(densities[i] for i in members)
        return (math.prod(1 + lam * densities[i] for i in members) - 1) / lam

    return g


def table_worth(values):
    return lambda members: values[sum(1 << i for i in members)]


def sugeno(x, g):
    return max(min(score, g({j for j, other in enumerate(x) if other >= score})) for score in x)


def choquet(x, g):
    levels = [0, *sorted(x)]
    return sum(
        (high - low) * g({j for j, score in enumerate(x) if score >= high})
        for low, high in itertools.pairwise(levels)
    )


def interaction(subset, g, members):
    rest, s = [i for i in range(members) if i not in subset], len(subset)
    return sum(
        math.factorial(members - k - s) * math.factorial(k) / math.factorial(members - s + 1)
        * (-1) ** (s - len(part)) * g({*others, *part})
        for k in range(len(rest) + 1)
        for others in itertools.combinations(rest, k)
        for size in range(s + 1)
        for part in itertools.combinations(subset, size)
    )  # fmt: skip


def random_table(members, rng):
    values = np.zeros(1 << members)
    for mask in range(1, len(values)):
        values[mask] = max(values[mask & ~(1 << i)] for i in range(members)) + rng.random()
    return values / values[-1]
