"""The examples, the notebooks and the code in the docs all run."""

import doctest
import pkgutil
import re
import runpy

import chex
import nbformat
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from nbclient import NotebookClient
from safetensors.numpy import save_file

import jaxcovid
from tests.helpers import ROOT, TINY, command, probabilities, rows_of, start

EXAMPLES = ROOT / "examples"


def test_own_parts_train_and_load_only_when_trusted(images, tmp_path):
    command("train", images, "--out", tmp_path, "--recipe", EXAMPLES / "own_parts.toml")
    stored = rows_of(tmp_path / "predictions.csv")
    paths = [row["path"] for row in stored]
    assert "power_mean" in (tmp_path / "report.html").read_text(encoding="utf-8")
    flags = start("predict", tmp_path, *paths).communicate()[1].split("add: ")[1].split()
    predicted = rows_of(command("predict", tmp_path, *paths, *flags))
    np.testing.assert_allclose(probabilities(predicted), probabilities(stored), atol=1e-2)


def test_own_objective_and_transformer(images, tmp_path):
    plugins = [str(EXAMPLES / name) for name in ("own_objective.py", "own_transformer.py")]
    members = {"cut": {"backbone": "vit", "tune": "block1"}, "frozen": {"backbone": "vit"}}
    overrides = {"plugins": plugins, "members": members, "train.objective": "contrastive"}
    overrides |= {"augment.mirror": True, "augment.views": 1}
    metrics = jaxcovid.train(images, tmp_path / "run", TINY, overrides=overrides)
    assert min(member["accuracy"] for member in metrics.members.values()) > 0.9
    contrast = [epoch["contrast"] for epoch in metrics.training["cut"]]
    assert contrast[-1] < contrast[0]
    stored = rows_of(tmp_path / "run" / "predictions.csv")
    predicted = jaxcovid.load(tmp_path / "run").predict([row["path"] for row in stored])
    np.testing.assert_allclose(predicted, probabilities(stored), atol=1e-4)

    variables = jaxcovid.backbones.load("vit", False, size=48)[1]
    tensors = flatten_dict(variables["params"], sep=".")
    save_file({k.replace("block", "blocks."): v for k, v in tensors.items()}, tmp_path / "weights")
    read = jaxcovid.backbones.load("vit", weights=tmp_path / "weights", size=48)[1]
    chex.assert_trees_all_equal(read, variables)


def test_own_loop(images, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(images), str(tmp_path), str(TINY)])
    runpy.run_path(str(EXAMPLES / "own_loop.py"))
    result = jaxcovid.evaluate(tmp_path, images)
    assert (result.images, result.accuracy > 0.9) == (12, True)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_examples_use_public_names_only(path):
    text = path.read_text()
    packages = set(jaxcovid.__all__) & {own.name for own in pkgutil.iter_modules(jaxcovid.__path__)}
    for package, name in re.findall(rf"\b({'|'.join(packages - {'data'})})\.(\w+)\(", text):
        assert name in getattr(jaxcovid, package).__all__
    assert not re.search(r"(from|import) jaxcovid\.\w+\.", text)


def test_own_flax_model_learns():
    result = runpy.run_path(str(EXAMPLES / "own_flax_model.py"))
    assert result["loss"] < 0.1
    assert np.all(result["params"]["params"]["densities"] != 0)


@pytest.mark.parametrize("name", ["quick_start", "fuzzy_fusion", "extending"])
def test_notebooks(name):
    if name == "quick_start":
        try:
            jaxcovid.backbones.locate_weights("mobilenet_v2")
        except jaxcovid.InputError:
            pytest.skip("the weights do not download")
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    shown = {
        kind
        for cell in notebook.cells
        for out in cell.get("outputs", ())
        for kind in out.get("data", ())
    }
    assert shown & {"image/png", "image/svg+xml"}


@pytest.mark.parametrize("page", ["fusion.md", "api.md", "extending.md", "studies.md"])
def test_docs(page, run, images):
    names = {"RUN": run, "DATA": images}
    result = doctest.testfile(str(ROOT / "docs" / page), False, globs=names, encoding="utf-8")
    assert result.attempted > result.failed == 0
