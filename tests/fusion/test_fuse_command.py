import json

import numpy as np
import pytest

import jaxcovid
from jaxcovid import InputError, fusion
from jaxcovid.evaluation.score_sets import read_score_set
from tests.fusion.test_rules import ensemble

SCORES, LABELS = ensemble(30, (2.0, 1.0))


def write(path, rows, delimiter=","):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(delimiter.join(map(str, row)) for row in rows))
    return path


def plain_files(folder, scores=SCORES, labels=LABELS):
    write(folder / "a.csv", scores[0])
    np.save(folder / "b.npy", scores[1])
    write(folder / "labels.csv", labels[:, None])
    return folder


def wide_file(folder):
    header = [
        "",
        "Unnamed: 0",
        "True Label",
        *(f"{m}_class{k}" for m in "ab" for k in range(3)),
        "",
        "",
    ]
    body = [[i, i, LABELS[i], *SCORES[0, i], *SCORES[1, i], "", ""] for i in range(30)]
    write(folder / "wide.csv", [header, *body])


def files_with_ids(folder):
    names = np.array(["x", "y", "z"])
    for member, rows, columns in ((0, range(30), [0, 1, 2]), (1, range(29, -1, -1), [2, 0, 1])):
        body = [[f"im{i}", *SCORES[member, i, columns]] for i in rows]
        write(folder / f"{'ab'[member]}.csv", [["id", *names[columns]], *body])
    write(
        folder / "labels.csv",
        [["label", "id"], *([names[LABELS[i]], f"im{i}"] for i in np.roll(range(30), 3))],
    )


def spreadsheet_files(folder):
    plain_files(folder)
    rows = [[str(value).replace(".", ",") for value in row] for row in SCORES[0]]
    write(folder / "a.csv", [["\ufeffScores of a"], [], *rows, ["", "", ""]], ";")


def pandas_files(folder):
    plain_files(folder)
    write(folder / "a.csv", [["", 0, 1, 2], *([i, *row] for i, row in enumerate(SCORES[0]))])
    np.savetxt(folder / "labels.csv", LABELS)


def with_index(path, header, values, order):
    write(path, [["", *header], *([i, *np.atleast_1d(values[i])] for i in order)])


def shuffled_by_pandas(folder):
    with_index(folder / "a.csv", range(3), SCORES[0], range(30))
    with_index(folder / "b.csv", range(3), SCORES[1], np.roll(range(30), 7))
    with_index(folder / "labels.csv", [0], LABELS, range(29, -1, -1))


def labels_with_their_old_index(folder):
    pandas_files(folder)
    write(folder / "labels.csv", [["", "y"], *([500 - 3 * i, y] for i, y in enumerate(LABELS))])


def series_without_index(folder):
    write(plain_files(folder) / "labels.csv", [[0], *LABELS[:, None]])


def accents_in_two_forms(folder):
    for member in (0, 1):
        write(folder / f"{'ab'[member]}.csv", [["x", "\u00e9", "z"], *SCORES[member]])
    write(folder / "labels.csv", np.array(["x", "e\u0301", "z"])[LABELS, None])


@pytest.mark.parametrize(
    "form",
    [
        *(plain_files, wide_file, files_with_ids, spreadsheet_files, pandas_files),
        *(shuffled_by_pandas, labels_with_their_old_index, series_without_index),
        accents_in_two_forms,
    ],
)
def test_every_form_gives_the_same_scores(form, tmp_path):
    form(tmp_path)
    data = read_score_set([tmp_path])
    assert data.members == ["a", "b"]
    np.testing.assert_allclose(data.scores, SCORES)
    np.testing.assert_array_equal(data.labels, LABELS)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (SCORES[0, :-1], "29"),
        (np.log(SCORES[0]), "logits"),
        (100 * SCORES[0], "percentages"),
        ([*SCORES[0, :-1], ["nan", 0.5, 0.5]], "line 30.*nan"),
        ([*SCORES[0, :-1], [0.5, "", 0.5]], "line 30.*empty"),
        ([[0.5, "n/a", 0.5], *SCORES[0, 1:]], "line 1.*n/a"),
        ([["", "", 0.5], *SCORES[0, 1:]], "line 1.*empty"),
        (SCORES[0, :, :2], "classes"),
    ],
)
def test_what_is_not_probabilities_is_refused(rows, cause, tmp_path):
    write(plain_files(tmp_path) / "a.csv", rows)
    with pytest.raises(InputError, match=cause):
        read_score_set([tmp_path])


def test_a_shuffled_file_is_not_read_in_row_order(tmp_path):
    with_index(plain_files(tmp_path) / "a.csv", range(3), SCORES[0], np.roll(range(30), 7))
    with pytest.raises(InputError, match="order of their own"):
        read_score_set([tmp_path])


def with_patients(folder, scores, labels, patients):
    for name, own in zip("ab", scores, strict=True):
        rows = ([p, y, *row] for p, y, row in zip(patients, labels, own, strict=True))
        write(folder / f"{name}.csv", [["Patient ID", "label", 0, 1, 2], *rows])
    return folder


def test_a_patients_rows_count_once_and_stay_in_one_fold(tmp_path, monkeypatch):
    fitted_on = []

    def fit(scores, _):
        fitted_on.append(np.unique(scores[0], axis=0, return_counts=True)[1])
        return {}

    monkeypatch.setitem(fusion.RULES, "spy", fusion.Rule(fusion.mean, fit))
    tests = [
        jaxcovid.fuse(
            with_patients(
                tmp_path / str(n), SCORES.repeat(n, 1), LABELS.repeat(n), np.arange(30).repeat(n)
            ),
            rules=["spy"],
        )["rules"]["spy"]["test"]
        for n in (1, 6)
    ]
    assert tests[1]["gained"] + tests[1]["lost"] > 0
    assert tests[1]["p_value"] == pytest.approx(tests[0]["p_value"])
    assert set(np.concatenate(fitted_on[5:])) == {6}
    others = with_patients(tmp_path / "fit", *ensemble(40, (2, 1), seed=1), range(25, 65))
    with pytest.raises(InputError, match="5 patients are in both"):
        jaxcovid.fuse(tmp_path / "1", fit=others)


def test_fit_files(call, tmp_path):
    test, fit = (
        plain_files(tmp_path / "t", SCORES / 2),
        plain_files(tmp_path / "f", *ensemble(40, (2, 1), seed=1)),
    )
    options = ("--rule", "choquet_accuracy", "--json", "--out", tmp_path / "out")
    status, out, _ = call("fuse", test, "--fit", *sorted(fit.iterdir()), *options)
    result, data = json.loads(out), read_score_set([fit])
    assert (status, result["samples"], result["unnormalised_rows"]) == (0, 30, 60)
    densities = list(result["rules"]["choquet_accuracy"]["densities"].values())
    np.testing.assert_allclose(
        densities, fusion.accuracy_densities(data.scores, data.labels), atol=1e-6
    )
    assert (tmp_path / "out" / "tables" / "measures.tex").exists()
    status, _, message = call("fuse", test, "--fit", test)
    assert status == 2
    assert "30 samples are in both" in message


def test_published_ct_result(real_data, call):
    """Kundu et al. 2021 report 98.93%."""
    folder = real_data / "scores" / "ct-three-models"
    result = json.loads(
        call("fuse", *folder.glob("*.csv"), "--labels", folder / "labels.csv", "--json")[1]
    )
    assert sorted(member["right"] for member in result["members"].values()) == [706, 733, 734]
    assert (
        result["samples"],
        result["rules"]["gompertz"]["right"],
        result["rules"]["mean"]["right"],
    ) == (745, 737, 737)


def test_says_when_fusion_loses(real_data, call):
    out = call("fuse", real_data / "scores" / "cxr-three-models" / "scores.csv")[1]
    assert all(f"{right} of 399" in out for right in (373, 389, 393, 386))
    assert "does not beat the best member" in out
