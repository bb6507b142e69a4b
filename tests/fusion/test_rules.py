import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from jaxcovid import fusion
from jaxcovid.fusion import learning
from tests.fusion import definitions


def ensemble(samples=300, skills=(3.0, 1.0, 0.0), classes=3, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=samples)
    logits = rng.normal(size=(len(skills), samples, classes)) * 1.5
    odds = np.exp(logits + np.multiply.outer(skills, np.eye(classes)[labels]))
    return odds / odds.sum(-1, keepdims=True), labels


def test_baselines_follow_their_definitions():
    scores, _ = ensemble(40, classes=4)
    kept = np.where(scores.argsort(-1).argsort(-1) >= 2, scores, 0)
    cost = (1 - np.exp(-np.exp(-2 * kept))).sum(0) * (1 - kept.mean(0))
    expected = {
        "mean": scores.mean(0),
        "product": np.cbrt(scores.prod(0)),
        "max": scores.max(0),
        "min": scores.min(0),
        "median": np.median(scores, 0),
        "majority_vote": np.eye(4)[scores.argmax(-1)].mean(0),
        "gompertz": 1 - cost / (3 * (1 - np.exp(-1))),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(fusion.RULES[name](scores), values, atol=1e-6, err_msg=name)
    weighted = np.average(scores, 0, [3, 2, 1])
    np.testing.assert_allclose(fusion.weighted_mean(scores, [3, 2, 1]), weighted, atol=1e-6)


def test_stacking_is_logistic_regression():
    scores, labels = ensemble()
    peer = (
        LogisticRegression(tol=1e-8).fit(np.hstack(scores), labels).predict_proba(np.hstack(scores))
    )
    np.testing.assert_allclose(
        fusion.stacking(scores, *fusion.fit_stacking(scores, labels)), peer, atol=2e-3
    )


def test_ties_go_to_the_mean_and_never_to_the_first_class():
    scores = np.array([[[0.55, 0.45]], [[0.1, 0.9]]])
    assert fusion.decide(fusion.majority_vote(scores), scores).tolist() == [1]
    assert fusion.decide(np.ones((2000, 2)), np.ones((2, 2000, 2))).mean() == pytest.approx(
        0.5, abs=0.05
    )


@pytest.mark.parametrize("integral", ["sugeno", "choquet"])
def test_search_scores_each_candidate_as_the_integral_would(integral):
    scores, labels = ensemble(70)
    candidates = np.random.default_rng(1).uniform(0.05, 0.95, (300, 3))
    fitness = fusion.score_densities(scores, labels, candidates, integral=integral)
    for index in (0, 255, 299):
        g = definitions.lambda_worth(candidates[index])
        fused = np.apply_along_axis(getattr(definitions, integral), 0, scores, g)
        assert fitness.accuracy[index] == pytest.approx(fusion.accuracy(fused, labels, scores))
        share = fusion.normalise(fused)[np.arange(70), labels]
        assert fitness.squared_error[index] == pytest.approx(np.mean((1 - share) ** 2), abs=1e-5)


@pytest.mark.parametrize("name", ["sugeno", "choquet", "choquet_learned", "choquet_accuracy"])
def test_fits_favour_the_best_member_and_beat_the_mean_on_new_rows(name):
    rule, (new, labels) = fusion.RULES[name], ensemble(3000, seed=1)
    parameters = rule.fitted(*ensemble())
    assert fusion.shapley(rule.measure(**parameters)).argmax() == 0
    assert fusion.accuracy(rule(new, parameters), labels, new) > fusion.accuracy(
        new.mean(0), labels
    )


def test_a_learned_capacity_stays_near_the_mean_on_few_samples():
    even = np.bitwise_count(np.arange(8)) / 3
    few, many = (fusion.learn_capacity(*ensemble(n)).values - even for n in (5, 300))
    assert np.abs(few).max() < np.abs(many).max() / 2


def test_cross_fitting_never_scores_a_row_that_was_fitted():
    def recall(scores, seen, labels):
        fused = np.ones(scores.shape[1:])
        for row, label in zip(seen, labels, strict=True):
            fused[(scores[0] == row).all(1), label] = 9
        return fused

    memoriser = fusion.Rule(recall, lambda scores, labels: {"seen": scores[0], "labels": labels})
    scores, labels = ensemble(50)
    assert memoriser(scores, memoriser.fitted(scores, labels)).max() == 9
    assert fusion.cross_fit(memoriser, scores, labels).max() == 1


def test_fits_refuse_what_is_not_probabilities():
    scores, labels = ensemble(10)
    with pytest.raises(ValueError, match="logits"):
        fusion.search_densities(np.log(scores), labels)
    with pytest.raises(ValueError, match="class indices"):
        fusion.accuracy_densities(scores, labels + 1)


@pytest.mark.parametrize("members", [1, 2, 5, 6, 12, 13])
def test_median_of_any_number_of_members(members):
    scores = np.random.default_rng(members).random((members, 50, 3), np.float32).round(1)
    np.testing.assert_allclose(fusion.median(scores), np.median(scores, 0), rtol=1e-6)


@pytest.mark.parametrize("classes", [2, 5, 13])
def test_gompertz_keeps_every_class_that_ties_for_the_top_two(classes):
    scores = np.random.default_rng(classes).random((3, 50, classes), np.float32).round(1)
    kept = np.where(scores >= np.sort(scores)[..., -2:-1], scores, 0)
    cost = (1 - np.exp(-np.exp(-2 * kept))).sum(0) * (1 - kept.mean(0))
    np.testing.assert_allclose(fusion.gompertz(scores), 1 - cost / (3 - 3 / np.e), atol=1e-6)


def test_a_learned_capacity_does_not_depend_on_how_its_integral_is_computed(monkeypatch):
    scores, labels = ensemble()
    as_matrix = fusion.learn_capacity(scores, labels).table
    monkeypatch.setattr(learning, "MAX_DENSE_MEMBERS", 0)
    learning._descend.clear_cache()
    np.testing.assert_allclose(fusion.learn_capacity(scores, labels).table, as_matrix, atol=5e-3)
    learning._descend.clear_cache()
