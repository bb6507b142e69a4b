import json

import numpy as np
import pytest

from tests.helpers import ROOT, TINY, command, probabilities, rows_of

# Frozen, tuned with stored statistics, and tuned with the batch's under a factored dense layer.
SETTINGS = [
    "train.precision=bfloat16",
    "members.plain.tune=block2",
    "members.pooled={backbone='resnet50', stage='stem', tune='all', head={}}",
    "members.mobile.head={readout='flatten', dense=[1024, 1024], convlstm=0, se_ratio=0}",
    "train.learning_rate=3e-3",
    "train.epochs=8",
    "train.batch_size=7",
]


def guarded(*arguments):
    options = {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(ROOT)}
    return command(*arguments, module="tests.accelerator.guarded", **options)


def test_every_member_learns_and_predicts_the_same_on_a_cpu(images, tmp_path):
    flags = ["--out", tmp_path, "--recipe", TINY, "--json", *(f"--set={s}" for s in SETTINGS)]
    result = json.loads(guarded("train", images, *flags))
    accuracies = {name: own["accuracy"] for name, own in result["members"].items()}
    assert accuracies == pytest.approx({"mobile": 1, "plain": 1, "pooled": 1}, abs=0.1)
    stored = rows_of(tmp_path / "predictions.csv")
    on_a_cpu = rows_of(
        command("predict", tmp_path, *(row["path"] for row in stored), JAX_PLATFORMS="cpu")
    )
    np.testing.assert_allclose(probabilities(on_a_cpu), probabilities(stored), atol=0.05)


def test_every_stacked_fit_of_a_study_learns(images, tmp_path):
    member = "--set=members={a={backbone='small_cnn', stage='block2'}}"
    flags = ["--recipe", TINY, "--set=train.precision=bfloat16", member, "--folds=3", "--seeds=2"]
    result = json.loads(guarded("study", images, "--out", tmp_path, "--json", *flags))
    (only,) = result["results"].values()
    assert only["accuracy_by_seed"] == pytest.approx([1, 1], abs=0.05)
