"""The examples, the notebooks and the code in the docs all run."""

import doctest
import runpy

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import jaxcovid
from tests.helpers import ROOT, command, probabilities, rows_of, start

EXAMPLES = ROOT / "examples"


def test_own_parts_train_and_load_only_when_trusted(images, tmp_path):
    command("train", images, "--out", tmp_path, "--recipe", EXAMPLES / "own_parts.toml")
    stored = rows_of(tmp_path / "predictions.csv")
    paths = [row["path"] for row in stored]
    assert "power_mean" in (tmp_path / "report.html").read_text(encoding="utf-8")
    flags = start("predict", tmp_path, *paths).communicate()[1].split("add: ")[1].split()
    predicted = rows_of(command("predict", tmp_path, *paths, *flags))
    np.testing.assert_allclose(probabilities(predicted), probabilities(stored), atol=1e-2)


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


@pytest.mark.parametrize("page", ["fusion.md", "api.md"])
def test_docs(page, run, images):
    names = {"RUN": run, "DATA": images}
    result = doctest.testfile(str(ROOT / "docs" / page), False, globs=names, encoding="utf-8")
    assert result.attempted > result.failed == 0
