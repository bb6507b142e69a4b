import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcovid import fusion
from jaxcovid.fusion import kernels, layout
from tests.fusion import definitions

INTEGRALS = [(fusion.sugeno, definitions.sugeno), (fusion.choquet, definitions.choquet)]
KINDS = ["lambda", "capacity", "symmetric", "2-additive"]


def draw_measure(kind, members, rng, classes=()):
    """A measure, and its set function for each class."""
    count = classes[0] if classes else 1

    def stacked(columns):
        return np.stack(columns, -1) if classes else columns[0]

    if kind == "lambda":
        drawn = rng.uniform(0.02, min(1, 3 / members), (count, members))
        return fusion.lambda_measure(stacked(drawn)), [definitions.lambda_worth(d) for d in drawn]
    if kind == "capacity":
        drawn = [definitions.random_table(members, rng) for _ in range(count)]
        return fusion.capacity(stacked(drawn)), [definitions.table_worth(t) for t in drawn]
    if kind == "symmetric":
        drawn = [np.r_[0, np.sort(rng.random(members - 1)), 1] for _ in range(count)]
        return fusion.symmetric_measure(stacked(drawn)), [lambda a, d=d: d[len(a)] for d in drawn]
    subsets = [(i,) for i in range(members)] + [(i, i + 1) for i in range(members - 1)]
    drawn = np.hstack(
        [rng.uniform(1, 2, (count, members)), rng.uniform(-0.5, 1, (count, members - 1))]
    )
    drawn /= drawn.sum(1, keepdims=True)
    worths = [
        lambda a, d=d: sum(m for s, m in zip(subsets, d, strict=True) if set(s) <= a) for d in drawn
    ]
    return fusion.k_additive_measure(dict(zip(subsets, stacked(drawn), strict=True))), worths


def tied_scores(rng, *shape):
    return np.where(rng.random(shape) < 0.5, rng.integers(0, 3, shape) / 2, rng.random(shape))


def by_definition(definition, scores, worths):
    result = np.empty(scores.shape[1:])
    for place in np.ndindex(result.shape):
        result[place] = definition(scores[(slice(None), *place)], worths[place[-1] % len(worths)])
    return result


@pytest.mark.parametrize("kind", KINDS)
@given(members=st.sampled_from([2, 3, 6]), seed=st.integers(0, 2**31))
def test_properties_in_float64(kind, members, seed):
    rng = np.random.default_rng(seed)
    scores = tied_scores(rng, members, 4, 3)
    with jax.enable_x64(True):
        measure, worths = draw_measure(kind, members, rng)
        for integral, definition in INTEGRALS:
            fused = np.asarray(integral(scores, measure))
            np.testing.assert_allclose(fused, by_definition(definition, scores, worths), atol=1e-11)
            assert np.all((scores.min(0) - 1e-12 <= fused) & (fused <= scores.max(0) + 1e-12))
            raised = np.minimum(scores + rng.random(scores.shape) / 4, 1)
            assert np.all(np.asarray(integral(raised, measure)) >= fused - 1e-12)
            agreed = np.broadcast_to(scores[0], scores.shape)
            np.testing.assert_allclose(integral(agreed, measure), scores[0], atol=1e-12)


@given(members=st.sampled_from([3, 6]), seed=st.integers(0, 2**31))
def test_member_order_does_not_matter(members, seed):
    rng = np.random.default_rng(seed)
    scores, densities, order = (
        tied_scores(rng, members, 4, 3),
        rng.random(members),
        rng.permutation(members),
    )
    with jax.enable_x64(True):
        for integral, _ in INTEGRALS:
            shuffled = integral(scores[order], fusion.lambda_measure(densities[order]))
            np.testing.assert_allclose(
                shuffled, integral(scores, fusion.lambda_measure(densities)), atol=1e-12
            )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("classes", [(), (3,)], ids=["shared", "per class"])
def test_every_kernel_and_layout(kind, classes, monkeypatch):
    monkeypatch.setattr(layout, "BLOCK", 2000)
    rng = np.random.default_rng(0)
    measure, worths = draw_measure(kind, 4, rng, classes)
    scores = np.float32(tied_scores(rng, 4, 521, 3))  # a prime, so that there is a remainder
    for integral, (_, definition) in zip((kernels.SUGENO, kernels.CHOQUET), INTEGRALS, strict=True):
        expected = by_definition(definition, scores, worths)
        for kernel in (kernels.unrolled, kernels.stacked, kernels.by_sorting):
            fuse = jax.jit(functools.partial(layout.integrate, integral, kernel=kernel))
            np.testing.assert_allclose(fuse(scores, measure), expected, atol=2e-6)


@pytest.mark.parametrize(("kind", "members"), [("lambda", 30), ("lambda", 130), ("2-additive", 64)])
def test_many_members_and_leading_axes(kind, members):
    rng = np.random.default_rng(0)
    (measure, worths), scores = draw_measure(kind, members, rng), tied_scores(rng, members, 2, 1, 2)
    for integral, definition in INTEGRALS:
        np.testing.assert_allclose(
            integral(scores, measure), by_definition(definition, scores, worths), atol=2e-5
        )


@pytest.mark.parametrize("offset", [0, 1, 7])
def test_large_host_arrays_at_any_address(offset):
    scores = (
        np.random.default_rng(0).random(3 * 30_011 + offset, np.float32)[offset:].reshape(3, -1, 1)
    )
    measure = fusion.lambda_measure([0.2, 0.3, 0.5])
    expected = np.tensordot([0.2, 0.3, 0.5], scores, 1)
    for form in (scores, scores.astype(np.float64), np.asfortranarray(scores)):
        np.testing.assert_allclose(fusion.choquet(form, measure), expected, atol=1e-6)


def test_outside_values():
    """From mohupy's documentation."""
    densities = np.array([0.4, 0.25, 0.37, 0.2])
    with jax.enable_x64(True):
        measure = fusion.lambda_measure(densities)
        assert float(measure.lam) == pytest.approx(-0.4403002498696, abs=1e-12)
        assert float(measure.table[0b11]) == pytest.approx(0.60596997501, abs=1e-10)
        assert float(fusion.choquet(densities, measure)) == pytest.approx(
            0.34044280478185, abs=1e-12
        )
        assert float(fusion.sugeno(densities, measure)) == 0.4
    np.testing.assert_allclose(
        fusion.shapley(measure), [0.33322906, 0.2013346, 0.30610416, 0.15933218], atol=1e-8
    )


@pytest.mark.parametrize(("integral", "definition"), INTEGRALS)
def test_under_jit_vmap_and_grad(integral, definition):
    rng = np.random.default_rng(0)
    scores, densities = rng.random((3, 200, 3)), rng.uniform(0.1, 0.6, (2, 3))

    def total(scores, densities):
        return integral(scores, fusion.lambda_measure(densities)).sum()

    def exact(scores, densities):
        return by_definition(definition, scores, [definitions.lambda_worth(densities)]).sum()

    with jax.enable_x64(True):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1)), (None, 0)))(
            scores, densities
        )
    values, slopes = jax.device_get((values, slopes))
    ways = rng.normal(size=scores.shape) * 1e-7, rng.normal(size=3) * 1e-7
    for i, own in enumerate(densities):
        assert values[i] == pytest.approx(exact(scores, own))
        change = (
            exact(scores + ways[0], own + ways[1]) - exact(scores - ways[0], own - ways[1])
        ) / 2
        assert sum(
            (s[i] * way).sum() for s, way in zip(slopes, ways, strict=True)
        ) == pytest.approx(change, rel=1e-4)


@pytest.mark.parametrize("integral", [fusion.sugeno, fusion.choquet])
def test_wrong_input(integral):
    measure = fusion.lambda_measure([0.5, 0.4, 0.3])
    assert np.isnan(integral(np.where(np.eye(3), np.nan, 0.5), measure)).all()
    assert integral(jnp.zeros((3, 0, 2)), measure).shape == (0, 2)
    with pytest.raises(ValueError, match="3 members"):
        integral(np.ones((2, 5, 3)), measure)
