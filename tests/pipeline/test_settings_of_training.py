"""Each setting of `[train]` against the same training written out in plain JAX."""

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import jaxcovid
from jaxcovid import training
from jaxcovid.training.lanes import Folders
from tests.helpers import TINY, picture, save, table

BASE = {
    "head": {"grid": 1},
    "members": {"a": {"backbone": "small_cnn", "stage": "block2", "tune": "all"}},
    "train.optimiser": "sgd",
    "train.optimiser_options": {"momentum": 0.0},
    "train.learning_rate": 0.03,
    "train.backbone_learning_rate": 0.01,
    "train.batch_norm": "stored",
    "train.batch_size": 9,
    "train.epochs": 1,
}
STEPS = 4


def parts(data, overrides):
    recipe = jaxcovid.load_recipe(TINY, BASE | overrides)
    split = jaxcovid.data.load_splits(data, recipe)
    return jaxcovid.models.build_model(recipe, split.task), split


def by_hand(member, rate, decay=0.0, smoothing=0.0, clip=np.inf, every=1, average=0.0):
    variables, history, gathered = member.initialise(), [], []

    @jax.jit
    @jax.grad
    def gradient(params, inputs, labels):
        logits = member.network.apply(variables | {"params": params}, inputs).logits
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 3), smoothing)
        return optax.softmax_cross_entropy(logits, targets).mean()

    params = variables["params"]
    for number, (inputs, batch) in enumerate(member.batches(0)):
        gathered.append(gradient(params, inputs, batch.labels))
        if len(gathered) == every:
            mean, gathered = jax.tree.map(lambda *own: sum(own) / every, *gathered), []
            shrink = min(clip / optax.tree.norm(mean), 1)
            params = jax.tree.map_with_path(
                lambda path, p, g, step=number // every, shrink=shrink: (
                    p - rate(path[-1].key, step) * (shrink * g + decay * (p.ndim > 1) * p)
                ),
                params,
                mean,
            )
        history.append(params)
    weights = average ** np.arange(STEPS)[::-1]
    return jax.tree.map(lambda *own: np.average(own, 0, weights), *history)


def cosine(_, step):
    return 0.03 * (1 + np.cos(np.pi * step / STEPS)) / 2


def by_block(first, second):
    return {"rate": lambda name, _: {"block1": first, "block2": second}.get(name[:6], 0.03)}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"train.schedule": "cosine"}, {"rate": cosine}),
        ({"train.weight_decay": 0.5}, {"decay": 0.5}),
        ({"train.label_smoothing": 0.3}, {"smoothing": 0.3}),
        ({"train.clip": 0.2}, {"clip": 0.2}),
        ({"train.accumulate": 2}, {"every": 2}),
        ({"train.average": 0.5}, {"average": 0.5}),
        ({"pretrained": True}, by_block(0.01, 0.01)),
        ({"pretrained": True, "train.layer_decay": 0.25}, by_block(0.0025, 0.01)),
    ],
)
def test_a_setting_does_what_it_says(overrides, expected, images, monkeypatch):
    if overrides.pop("pretrained", False):
        monkeypatch.setattr("jaxcovid.training.members.is_pretrained", lambda *_: True)
    model, data = parts(images, overrides)
    member = training.MemberTrainer(model, "a", data)
    ours, start = training.fit(model, data).variables["a"], member.initialise()
    written_out = by_hand(member, **{"rate": lambda *_: 0.03} | expected)
    for name, value in flatten_dict(written_out).items():
        moved = np.abs(value - flatten_dict(start["params"])[name]).max()
        assert np.abs(flatten_dict(ours["params"])[name] - value).max() < 0.01 * moved + 1e-6, name


def test_cosine_warms_up_over_a_twentieth():
    share = training.optimisers.schedule(jaxcovid.load_recipe().train, 200)
    assert [float(share(step)) for step in (0, 4, 100)] == pytest.approx([0.1, 0.5, 0.5], rel=2e-3)


def test_any_transformation_and_any_column_can_be_used(tmp_path):
    rows = [
        (save(tmp_path / f"{n}.png", picture(n)), "abc"[n % 3], 20 + 10 * (n % 3))
        for n in range(30)
    ]
    model, data = parts(table(tmp_path / "a.csv", rows, "path,label,Age"), {})

    class ByAge(training.Objective):
        def columns(self):
            return ("age",)

        def __call__(self, output, batch):
            ages = jax.numpy.array(list(map(float, batch.levels["age"])))[batch.columns["age"]]
            return output.logits.sum(), {"gap": batch.mean(abs(ages - 10 * batch.labels))}

    trained = training.fit(model, data, objective=ByAge(), optimiser=optax.set_to_zero())
    assert trained.epochs["a"][0]["gap"] == pytest.approx(20)
    start = training.MemberTrainer(model, "a", data).initialise()
    jax.tree.map(np.testing.assert_array_equal, trained.variables["a"], start)


def test_every_kind_of_state_resumes_from_a_checkpoint(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("jaxcovid.training.members.is_pretrained", lambda *_: True)
    rows = [(save(tmp_path / f"{n}.png", picture(n)), "abc"[n % 3], n % 2) for n in range(45)]
    overrides = {"objective": "adversarial", "optimiser": "adam", "optimiser_options": {}}
    overrides |= {"accumulate": 2, "average": 0.9, "epochs": 3, "checkpoint_seconds": 0}
    model, data = parts(
        table(tmp_path / "a.csv", rows, "path,label,source"),
        {f"train.{key}": value for key, value in overrides.items()},
    )
    folders = Folders(tmp_path / "checkpoints", tmp_path / "logs")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("jaxcovid.training.member_work.keep", None)  # so that the checkpoint stays
        training.fit(model, data, folders=folders)
    resumed = training.fit(model, data, folders=folders)
    assert "resuming in epoch 3" in capfd.readouterr().err
    jax.tree.map(
        np.testing.assert_array_equal, resumed.variables, training.fit(model, data).variables
    )
