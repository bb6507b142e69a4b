import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcovid import fusion
from tests.fusion import definitions
from tests.fusion.test_integrals import KINDS, draw_measure

HARD_DENSITIES = [
    [0.5, 0.3, 0.2 + 1e-6],
    [0.5, 0.3, 0.2 - 1e-6],
    [0.25, 0.25, 0.5],
    [0.97, 0.98, 0.99],
    [0.0, 0.2, 0.3],
    [1.0, 0.2, 0.0],
    [1.0, 0.0, 0.0],
    [1e-6, 1e-6, 1e-6],
    [0.999999, 1e-7, 1e-7],
    [1e-4] * 64,
]


@pytest.mark.parametrize("densities", HARD_DENSITIES, ids=lambda d: str(d[:3]))
def test_lambda_is_accurate(densities):
    assert float(fusion.lambda_measure(densities).lam) == pytest.approx(
        definitions.lambda_of(densities), rel=1e-6
    )
    single = np.float32(densities)
    traced = jax.jit(fusion.lambda_measure)(single)
    assert float(traced.lam) == pytest.approx(definitions.lambda_of(single), rel=1e-5)
    assert np.isfinite(jax.grad(lambda d: fusion.lambda_measure(d).lam)(single)).all()


def test_lambdas_gradient_where_the_densities_sum_to_one():
    # For two members, lam = (1 - a - b) / (a b).
    slope = jax.grad(lambda d: fusion.lambda_measure(d).lam)(jnp.array([0.25, 0.75]))
    np.testing.assert_allclose(slope, -1 / (0.25 * 0.75), rtol=1e-5)


@pytest.mark.parametrize(
    ("build", "values", "fault"),
    [
        (fusion.lambda_measure, [0.5, 1.2], r"densities\[1\] = 1.2 is outside \[0, 1\]"),
        (fusion.lambda_measure, [-0.1, 0.5], "outside"),
        (fusion.lambda_measure, [0.5, np.nan], "NaN"),
        (fusion.lambda_measure, [0.5, 0, 0], "two must be above 0"),
        (fusion.lambda_measure, [], "vector"),
        (fusion.capacity, [0, 0.5, 1], "each subset"),
        (fusion.capacity, [0.1, 0.5, 0.5, 1], "empty set"),
        (fusion.capacity, [0, 0.5, 0.5, 0.9], "all members"),
        (
            fusion.capacity,
            [0, 0.6, 0.1, 0.5, 0.1, 0.7, 0.7, 1],
            r"not monotone: adding member 1 to \[0\]",
        ),
        (fusion.symmetric_measure, [0, 0.6, 0.5, 1], "not monotone"),
        (fusion.k_additive_measure, {(0,): 0.2, (1,): 1.3, (0, 1): -0.5}, "not monotone"),
        (
            fusion.k_additive_measure,
            {(0,): 0.1, (1,): 0.7, (2,): 0.7, (0, 1, 2): -0.5},
            "not monotone",
        ),
        (fusion.k_additive_measure, {(0,): 0.2, (1,): 0.3}, "all members"),
    ],
)
def test_invalid_measures_are_named(build, values, fault):
    with pytest.raises(ValueError, match=fault):
        build(values)


def test_invalid_densities_under_jit_give_nan():
    assert np.isnan(jax.jit(fusion.lambda_measure)(jnp.array([0.5, 1.2])).lam)


def test_moebius_both_ways():
    table = definitions.random_table(4, np.random.default_rng(0))
    masses = fusion.mobius(table)
    for mask in range(16):
        assert sum(masses[part] for part in range(16) if part & mask == part) == pytest.approx(
            table[mask]
        )
    np.testing.assert_allclose(jax.jit(fusion.inverse_mobius)(masses), table, atol=1e-6)
    subsets = [tuple(i for i in range(4) if mask >> i & 1) for mask in range(1, 16)]
    rebuilt = fusion.k_additive_measure(dict(zip(subsets, masses[1:], strict=True)))
    np.testing.assert_allclose(rebuilt.table, table, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_shapley_and_interaction_follow_their_definition(kind):
    measure, worths = draw_measure(kind, 4, np.random.default_rng(0), (2,))
    shapley, pairs = fusion.shapley(measure), fusion.interactions(measure)
    for column, g in enumerate(worths):
        for i, j in itertools.permutations(range(4), 2):
            assert shapley[i, column] == pytest.approx(
                definitions.interaction((i,), g, 4), abs=1e-6
            )
            assert pairs[i, j, column] == pytest.approx(
                definitions.interaction((i, j), g, 4), abs=1e-6
            )
        triple = measure.interaction((0, 1, 3))[column]
        assert triple == pytest.approx(definitions.interaction((0, 1, 3), g, 4), abs=1e-6)


@pytest.mark.parametrize(
    ("densities", "rule"),
    [
        ([0.97, 0.98, 0.99], "max"),
        ([1e-6] * 3, "min"),
        ([0.33, 0.33, 0.34], "mean"),
        ([0.6, 0.3, 0.1], "weighted mean"),
        ([0.01, 0.98, 0.01], 1),
        ([0.6, 0.5, 0.4], None),
    ],
)
def test_collapse(densities, rule):
    assert fusion.collapse(fusion.lambda_measure(densities)) == rule
