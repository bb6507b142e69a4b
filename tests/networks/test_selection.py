import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from jaxcovid import settings
from jaxcovid.models.selected import FITTED, Selected
from jaxcovid.training import moth_flame, selection


def planted(samples=300, columns=60):
    """Only the first six columns tell the classes apart."""
    rng, labels = np.random.default_rng(0), np.arange(samples) % 3
    features = rng.normal(size=(samples, columns))
    features[:, :6] += 1.6 * np.tile(np.eye(3), 2)[labels]
    return np.float32((features - features.mean(0)) / features.std(0)), labels


def test_the_spiral_follows_its_definition():
    moths, flames, draws = np.random.default_rng(0).random((3, 5, 4))
    iteration, total = 6, 10
    count, a = round(5 - iteration * 4 / total), -1 - iteration / total
    moved = moth_flame.fly(
        jnp.asarray(moths), jnp.asarray(flames), jnp.float32(iteration / total), draws
    )
    for i in range(5):
        flame, t = flames[min(i, count - 1)], (a - 1) * draws[i] + 1
        expected = np.abs(flame - moths[i]) * np.exp(t) * np.cos(2 * np.pi * t) + flame
        np.testing.assert_allclose(moved[i], expected.clip(0, 1), atol=1e-5)


def test_selection_finds_the_planted_features():
    mask = moth_flame.select_features(*planted(), iterations=40)
    assert mask[:6].sum() >= 5
    assert mask[6:].mean() < 0.7


def test_fusion_keeps_the_strongest_features_of_each_part():
    parts = [np.array([[1.0, -9, 5]]), np.array([[0.1, 0.3, 0.2]])]
    assert selection.maximum_value_fusion(parts).tolist() == [1, 2, 4, 5]


@pytest.mark.parametrize(
    ("classifier", "peer"),
    [
        ("quadratic_svm", SVC(kernel="poly", degree=2, coef0=1, gamma="auto")),
        ("cubic_svm", SVC(kernel="poly", degree=3, coef0=1, gamma="auto")),
        ("gaussian_svm", SVC(gamma="auto")),
        ("network", MLPClassifier(random_state=0)),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_saved_classifiers_compute_what_scikit_learn_does(classifier, peer):
    class OnFeatures(Selected):
        def features(self, maps):
            return maps

    features, labels = planted(90, 12)
    spec = settings.Selection(classifier=classifier, iterations=0)
    fitted = selection.fit_selected([features], labels, 3, spec, 0)
    output = OnFeatures((), classifier).apply({FITTED: fitted}, (features,), method="classify")
    kept = np.asarray(output.features)
    if classifier == "network":
        log_p = output.logits - np.logaddexp.reduce(output.logits, axis=1, keepdims=True)
        np.testing.assert_allclose(
            np.exp(log_p), peer.fit(kept, labels).predict_proba(kept), atol=1e-3
        )
    else:
        margins = peer.fit(kept, labels == 1).decision_function(kept)
        np.testing.assert_allclose(
            output.logits[:, 1] / selection.MARGIN_TO_LOGIT, margins, atol=5e-3
        )
