import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxcovid
from jaxcovid.data import splits
from jaxcovid.fusion.folds import assign_folds
from tests.helpers import class_folders, picture, rows_of, save


def assign(labels, groups, given=None, seed=0):
    given = given or [""] * len(labels)
    return splits.assign_splits(
        np.array(labels), np.array(groups), given, validation=0.1, test=0.2, seed=seed
    )


def test_splits_are_stratified_and_seeded():
    labels = np.repeat([0, 1], [100, 30])
    assigned = assign(labels, np.arange(130))
    assert np.bincount(labels[assigned == "test"]).tolist() == [20, 6]
    assert np.bincount(labels[assigned == "validation"]).tolist() == [10, 3]
    assert (assigned == assign(labels, np.arange(130))).all()
    assert (assigned != assign(labels, np.arange(130), seed=1)).any()


@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.integers(0, 15),
            st.sampled_from(["", "", "train", "validation", "test"]),
        ),
        min_size=1,
    )
)
def test_no_group_crosses_and_a_given_test_set_is_kept(rows):
    labels, groups, given = map(list, zip(*rows, strict=True))
    assigned, folds = (
        assign(labels, groups, given),
        assign_folds(np.array(labels), np.array(groups), 3, 0),
    )
    for group in set(groups):
        within = np.array(groups) == group
        assert len(set(assigned[within]) - {splits.LEAKED}) == len(set(folds[within])) == 1
    assert all(
        ours == "test" for ours, theirs in zip(assigned, given, strict=True) if theirs == "test"
    )


def test_folds_share_out_classes_and_large_groups():
    sizes = np.array([9] * 5 + [1] * 105)
    groups = np.repeat(np.arange(110), sizes)
    labels = (groups >= 100).astype(int)
    folds = assign_folds(labels, groups, 5, 0)
    assert [np.bincount(folds[labels == label]).tolist() for label in (0, 1)] == [[28] * 5, [2] * 5]


def test_chains_of_patients_and_copies_are_one_group():
    groups = splits.join_groups(np.array([0, 1, 1, 3, 4, 5]), ["a", "a", "b", "b", "", ""])
    assert len(set(groups[:4])) == 1
    assert len(set(groups)) == 3


def test_a_large_given_test_set_leaves_the_rest_to_train_on():
    assigned = assign([0, 1] * 220, np.arange(440), ["train"] * 40 + ["test"] * 400)
    assert [(assigned == split).sum() for split in ("train", "validation")] == [36, 4]


def test_audit_names_what_is_wrong(call, tmp_path):
    data = tmp_path / "data"
    class_folders(data / "train", 10)
    class_folders(data / "test", 3, first=9)  # number 9 of each class is in both
    save(data / "train" / "Normal" / "relabelled.jpg", picture(0), quality=90)
    (data / "train" / "COVID" / "broken.png").write_bytes(b"")
    status, out, _ = call(
        "audit", data, "--json", "--out", tmp_path / "out", "--set", "data.size=48"
    )
    result = json.loads(out)
    assert (status, result["images"], len(result["duplicates"])) == (1, 37, 4)
    assert result["classes"] == {"COVID": 12, "Normal": 13, "Viral Pneumonia": 12}
    assert result["rejected"] == [
        {"path": str(data / "train" / "COVID" / "broken.png"), "reason": "empty file"}
    ]
    assert result["splits"]["test"] == {"COVID": 3, "Normal": 3, "Viral Pneumonia": 3}
    assert result["shortcuts"]["thumbnail"] > 0.8
    for finding in ("several labels", "split leaks: 3 images", "cannot be verified"):
        assert any(finding in warning for warning in result["warnings"])
    assert Image.open(tmp_path / "out" / "contact_sheet.png").height > 600


def test_real_collections_overlap_and_do_not_leak(real_data, tmp_path):
    result = jaxcovid.audit(
        [real_data / "radiography", real_data / "hospitals" / "manifest.csv"], tmp_path
    )
    shared = [
        group
        for group in result["duplicates"]
        if len({"radiography" in path for path in group}) == 2
    ]
    assert len(shared) >= 61
    assert result["shortcuts"]["strength"] == "strong"
    rows = rows_of(tmp_path / "manifest.csv")
    split_of, patients = {row["path"]: row["split"] for row in rows}, {}
    assert all(len({split_of[path] for path in group}) == 1 for group in result["duplicates"])
    assert all(
        patients.setdefault(row["patient"], row["split"]) == row["split"]
        for row in rows
        if row["patient"]
    )
