import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import FrozenDict
from scipy.special import softmax

from jaxcovid.models import Output
from jaxcovid.tasks import SingleLabel
from jaxcovid.training import Batch
from jaxcovid.training.objectives import Adversarial, CrossEntropy, Focal, GroupDRO

TASK, RNG = SingleLabel(("a", "b")), np.random.default_rng(0)
LABELS, SOURCES = np.arange(12) % 2, np.repeat([0, 1], [8, 4])
OUTPUT = Output(*(jnp.asarray(RNG.normal(size=(12, size))) for size in (2, 5)))
SHARES = np.full(12, 1 / 12)
LEVELS = FrozenDict(source=("east", "west"))
BATCH = Batch(LABELS, TASK.targets(LABELS), SHARES, SHARES, {"source": SOURCES}, TASK, LEVELS)
RIGHT = softmax(OUTPUT.logits, axis=1)[range(12), LABELS]


def run(objective, output=OUTPUT, batch=BATCH, variables=None):
    variables = variables or objective.init(jax.random.key(0), OUTPUT, BATCH)
    return objective.apply(variables, output, batch, mutable="state")


@pytest.mark.parametrize(
    ("objective", "gamma"), [(CrossEntropy(), 0), (Focal(), 2), (Focal(0.5), 0.5)]
)
def test_cross_entropy_and_focal_loss_follow_their_definitions(objective, gamma):
    assert run(objective)[0][0] == pytest.approx(
        -np.mean((1 - RIGHT) ** gamma * np.log(RIGHT)), 1e-5
    )
    sure = OUTPUT._replace(logits=200 * jnp.asarray(BATCH.targets))
    assert np.isfinite(jax.grad(lambda output: run(objective, output)[0][0])(sure).logits).all()


def test_group_dro_is_exponentiated_gradient_ascent_on_the_groups_losses():
    losses = np.array([-np.log(RIGHT[group == 2 * SOURCES + LABELS]).mean() for group in range(4)])
    state = None
    for step in (1, 2, 3):
        (loss, _), state = run(GroupDRO(step_size=0.7), variables=state)
        assert loss == pytest.approx(softmax(0.7 * step * losses) @ losses, 1e-5)


def test_the_adversary_descends_and_the_features_ascend_its_loss():
    variables = Adversarial().init(jax.random.key(0), OUTPUT, BATCH)

    def gradients(strength):
        def loss(params, features):
            output, own = OUTPUT._replace(features=features), variables | {"params": params}
            return run(Adversarial(strength=strength), output, variables=own)[0][0]

        return jax.grad(loss, (0, 1))(variables["params"], OUTPUT.features)

    # A strength of -1 is no reversal.
    (own, features), (plain_own, plain_features) = gradients(2.0), gradients(-1.0)
    np.testing.assert_allclose(features, -2 * plain_features, atol=1e-6)
    assert optax.tree.norm(optax.tree.sub(own, plain_own)) < 1e-5 < np.abs(features).max()


@pytest.mark.parametrize("objective", [CrossEntropy(), Focal(), GroupDRO(), Adversarial()])
def test_padding_changes_no_loss(objective):
    output, batch = jax.tree.map(lambda x: jnp.concatenate([x, x[:3]]), (OUTPUT, BATCH))
    shares = np.append(SHARES, np.zeros(3))
    padded = run(objective, output, batch.replace(shares=shares, weights=shares))
    assert padded[0][0] == pytest.approx(float(run(objective)[0][0]), 1e-5)
