import json

import numpy as np
import pytest
from scipy import stats

import jaxcovid
from tests.helpers import TINY, rows_of, table

HEADER = "path,label,patient,p_no,p_yes"


def scores(path, wrong, rows=range(40), folder="x", header=HEADER):
    """Pairs of images share a patient. The first `wrong` images are missed."""
    lines = [
        (
            f"{folder}/{n}.png",
            ("no", "yes")[n % 2],
            n // 2,
            *(0.8, 0.2)[:: 1 - 2 * (n % 2 != (n < wrong))],
        )
        for n in rows
    ]
    return table(path, lines, header)


def accuracy_test(result):
    return next(test for test in result["tests"] if test["metric"] == "accuracy")


def test_files_are_joined_by_image_and_tested_by_patient(tmp_path):
    good = scores(tmp_path / "good.csv", 0)
    bad = scores(tmp_path / "bad.csv", 12, range(39, -1, -1), "moved/y")
    result = jaxcovid.compare([good, bad], tmp_path / "out")
    assert [own["accuracy"] for own in result["results"].values()] == [1, 0.7]
    assert accuracy_test(result)["p_value"] == pytest.approx(stats.binomtest(6, 6).pvalue)
    assert all(test["p_corrected"] >= test["p_value"] for test in result["tests"])
    assert rows_of(tmp_path / "out" / "tables" / "paired_tests.csv")[0]["Ahead"] == str(good)


def test_a_files_own_decisions_are_kept(tmp_path):
    rows = [(f"x/{n}.png", ("no", "yes")[n % 2], "yes", 0.9, 0.1) for n in range(40)]
    eager = table(tmp_path / "eager.csv", rows[1:], "path,label,prediction,p_no,p_yes")
    result = jaxcovid.compare([eager, scores(tmp_path / "good.csv", 0)])
    assert result["results"][str(eager)]["accuracy"] == pytest.approx(20 / 39)
    assert "Only the 39 images" in result["warnings"][0]


def test_runs_a_study_and_predictions(run, images, tmp_path, call):
    jaxcovid.train(images, tmp_path / "other", TINY, overrides={"seed": 1})
    jaxcovid.study(images, tmp_path / "study", TINY, folds=2, seeds=1)
    call("predict", run, images, "--out", tmp_path / "<b>.csv")
    results = [run, *(tmp_path / name for name in ("other", "study", "<b>.csv"))]
    status, out, _ = call("compare", *results, "--json", "--out", tmp_path / "out")
    result, own = json.loads(out), json.loads((run / "metrics.json").read_text())
    assert (status, result["images"], len(result["tests"])) == (0, own["images"], 12)
    first, *_, predicted = result["results"].values()
    for key in ("accuracy", "accuracy_interval", "auroc", "log_loss"):
        np.testing.assert_allclose([first[key], predicted[key]], [own[key]] * 2, atol=1e-3)
    assert "<b>.csv" not in (tmp_path / "out" / "report.html").read_text()
    assert "Paired tests" in call("compare", *results)[1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda path: scores(path, 3, range(5, 45)), "same images"),
        (lambda path: scores(path, 3, header=HEADER.replace("p_no", "p_maybe")), "classes"),
        (lambda path: path.with_name("good.csv"), "given twice"),
        (lambda path: path.parent, "Has it finished"),
        (lambda path: path, "does not exist"),
    ],
)
def test_results_that_cannot_be_compared(other, message, tmp_path, call):
    status, _, errors = call("compare", scores(tmp_path / "good.csv", 0), other(tmp_path / "b.csv"))
    assert (status, message in errors) == (2, True), errors


def test_notes_and_letter_case_change_nothing(tmp_path):
    good, bad = scores(tmp_path / "good.csv", 0), scores(tmp_path / "bad.csv", 12)
    expected = jaxcovid.compare([good, bad])
    header, *lines = bad.read_text().splitlines()
    table(bad, [(line, 0.5) for line in lines], f"{header.upper()},confidence")
    assert jaxcovid.compare([good, bad]) == expected
