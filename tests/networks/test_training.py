import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from hypothesis import given
from hypothesis import strategies as st

from jaxcovid import backbones, heads, ops, settings
from jaxcovid.models.networks import Single
from jaxcovid.training import batches, feeding, gradients, parallel
from jaxcovid.training.optimiser import Optimiser
from jaxcovid.training.step import Shard, Trainer
from tests.helpers import relative_error


def network(policy, head):
    backbone = backbones.lookup("mobilenet_v2").module.clone(until="blocks.1.0", policy=policy)
    return Single(backbone, heads.StandardHead(head, policy), heads.Dense(3, policy), 2)


@pytest.mark.parametrize("convlstm", [0, 4], ids=["images independent", "batch norm in the head"])
def test_a_step_is_plain_gradient_descent(convlstm, monkeypatch):
    """Micro-batches, folded weights, factored gradients and padding must change nothing."""
    monkeypatch.setattr(gradients, "FACTORED_SIZE", 100)
    head = settings.Head(convlstm=convlstm, readout="flatten", dense=(16,))
    images = np.random.default_rng(0).integers(0, 256, (6, 40, 40), np.uint8)
    labels, weights = np.array([0, 1, 2, 0, 1, 2]), np.float32([1, 2, 1, 0.5, 1, 0])
    plain = network(ops.STOCK, head)
    variables = jax.device_get(jax.jit(plain.init)(jax.random.key(0), (images,)))
    before = flatten_dict(variables["params"], sep="/")

    def loss(params):
        whole = {**variables, "params": unflatten_dict(params, "/")}
        output, _ = plain.apply(whole, (images[:5],), ops.Batch(np.ones(5)), mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(output.logits, labels[:5])
        return (losses * weights[:5]).mean()

    expected_loss, expected = jax.jit(jax.value_and_grad(loss))(before)
    optimiser = Optimiser(
        settings.Train(optimiser="sgd", learning_rate=1), 1, frozenset(), ops.FLOAT32
    )
    trainer = Trainer(network(ops.FLOAT32, head), optimiser, settings.Augment(), 0)
    shard = Shard(
        (images[None],), np.arange(6)[None, None], labels[None, None], weights[None, None]
    )
    start = parallel.replicate(jax.jit(trainer.start)(variables))
    state, totals = parallel.map_training(trainer.steps)(start, np.int32(1), shard)
    assert totals.loss / totals.images == pytest.approx(float(expected_loss), rel=1e-5)
    ours = np.concatenate([np.ravel(before[name] - state.params[name]) for name in before])
    assert (
        relative_error(ours, np.concatenate([np.ravel(expected[name]) for name in before])) < 1e-4
    )
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(start.params)), "the state is donated"


@given(st.integers(1, 70), st.integers(1, 16), st.integers(1, 5))
def test_each_epoch_has_every_row_once_in_batches_that_ignore_the_devices(count, size, devices):
    lanes = batches.Lanes.deal(np.arange(count), size, 1, seed=0)
    (alone,), _ = lanes.epoch(3, 1)
    spread, _ = lanes.epoch(3, devices)
    assert sorted(alone[alone != batches.GAP]) == list(range(count))
    for step, rows in enumerate(alone):
        assert set(rows) - {batches.GAP} == set(spread[:, step].ravel()) - {batches.GAP} != set()


def test_prefetched_batches_are_the_resident_ones(monkeypatch):
    lanes = batches.Lanes.deal(np.arange(23), 4, 3, seed=0)

    def inputs():
        def take(rows, views):
            return (np.float32(rows + 100 * views)[:, None],)

        feeder = feeding.Feeder(lanes, take, np.zeros(23, int), np.ones(1, np.float32), 4)
        shards = ((count, jax.device_get(shard)) for count, shard in feeder.epoch(1, 0))
        return np.concatenate(
            [s.data[0][0][s.indices[0, :n], 0][s.weights[0, :n] > 0] for n, s in shards]
        )

    resident = inputs()
    monkeypatch.setattr(parallel, "room_for_data", lambda: 0)
    np.testing.assert_array_equal(inputs(), resident)
    assert sorted(resident % 100) == list(range(23))
    assert set(resident // 100) == {0, 1, 2}


def test_balancing():
    labels = np.repeat([0, 1, 2], [50, 7, 20])
    sampled = batches.oversample(np.arange(77), labels, 0)
    assert np.bincount(labels[sampled]).tolist() == [50] * 3
    assert set(sampled) == set(range(77))
    np.testing.assert_allclose(
        np.bincount(labels, batches.class_weights(labels, 3)[labels]), 77 / 3, rtol=1e-6
    )
