import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcovid import fusion
from tests.fusion.test_rules import ensemble

MEASURE = fusion.lambda_measure([0.3, 0.4])
RULES = {
    "sugeno": lambda scores: fusion.sugeno(scores, MEASURE),
    "choquet": lambda scores: fusion.choquet(scores, MEASURE),
    "weighted_mean": lambda scores: fusion.weighted_mean(scores, [1, 2]),
    "stacking": lambda scores: fusion.stacking(scores, np.ones((2, 3, 3)), np.ones(3)),
    "a plugin's": fusion.Rule(lambda scores: np.exp(scores[0])),
    **{
        name: getattr(fusion, name)
        for name in ("mean", "product", "maximum", "minimum", "median", "majority_vote", "gompertz")
    },
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("samples", [5, 20_000])
def test_rules_refuse_one_member_of_logits_or_percentages(name, samples):
    scores, _ = ensemble(samples, (1.0, 1.0))
    for wrong in (np.log(scores[1]), 100 * scores[1]):
        for array in (np.stack, jnp.stack):
            with pytest.raises(ValueError, match=r"\[0, 1\]"):
                RULES[name](array([scores[0], wrong]))


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y[:, None],
        lambda y: y[:1],
        lambda y: y.astype(str),
        lambda y: y + 1,
        lambda y: y + 0.5,
        lambda y: np.eye(3)[y],
    ],
)
def test_accuracy_refuses_what_are_not_class_indices(change):
    scores, labels = ensemble(20, (1.0,))
    with pytest.raises(ValueError, match="labels"):
        fusion.accuracy(scores[0], change(labels))


def test_a_measure_needs_no_cpu_backend(monkeypatch):
    devices = jax.local_devices()

    def without_cpu(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return devices

    monkeypatch.setattr(jax, "local_devices", without_cpu)
    assert fusion.lambda_measure([0.3, 0.4]).lam == pytest.approx((1 - 0.7) / 0.12)
