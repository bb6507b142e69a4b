"""Seeded, stratified splits that keep each patient and each set of copies on one side."""

from collections.abc import Sequence

import numpy as np

from jaxcovid.data.duplicates import connect
from jaxcovid.data.manifest import TEST, TRAIN, VALIDATION

# The split of an image that is left out, because it would leak into a collection's own test set.
LEAKED = "leaked"


def join_groups(copies: np.ndarray, patients: Sequence[str] | np.ndarray) -> np.ndarray:
    """Group numbers that tie images through copies, patients, or any chain of the two."""
    known = np.flatnonzero([bool(patient) for patient in patients])
    _, patient = np.unique(np.array(patients, object)[known], return_inverse=True)
    count = len(copies)
    return connect(2 * count, copies[known], count + patient)[copies]


def assign_splits(
    labels: np.ndarray,
    groups: np.ndarray,
    given: Sequence[str] | np.ndarray,
    *,
    validation: float,
    test: float,
    seed: int,
) -> np.ndarray:
    """A split for each image, with about these fractions of every class.

    A given test set is kept whole: images that share a group with it join it if they had no split,
    and are `LEAKED` if they had. A given validation set is topped up if it is under half the size.
    The fractions are of the images outside a given test set.
    """
    splits = np.array(given, object)
    free, rng = splits == "", np.random.default_rng(seed)
    for name in (TEST, VALIDATION):
        tied = np.isin(groups, groups[splits == name]) & ~np.isin(splits, (name, TEST, LEAKED))
        splits[tied] = np.where(free[tied] | (name == VALIDATION), name, LEAKED)
    splits[np.isin(groups, groups[splits == TRAIN])] = TRAIN
    # A given test set may be most of the data, and must not swell the validation set.
    sizes = np.bincount(labels, ~np.isin(splits, (TEST, LEAKED)))
    # Where no test set is given, the given training images must supply one.
    pool = free if TEST in splits else np.ones_like(free)
    for name, wanted, sources in (
        (
            TEST,
            test * np.bincount(labels[pool], minlength=len(sizes)),
            ("",) if TEST in splits else ("", TRAIN),
        ),
        (VALIDATION, validation * sizes, ("", TRAIN)),
    ):
        held = np.bincount(labels[(splits == name) & (pool | (name != TEST))], minlength=len(sizes))
        if name == VALIDATION and held.all() and held.sum() >= wanted.sum() / 2:
            continue
        missing = np.where(wanted > 0, np.maximum(np.round(wanted), 1), 0) - held
        rows = np.flatnonzero(np.isin(splits, sources))
        splits[rows[_draw(labels[rows], groups[rows], missing, rng)]] = name
    splits[splits == ""] = TRAIN
    return splits


def _draw(
    labels: np.ndarray, groups: np.ndarray, wanted: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Whole groups, at random, that come close to the wanted count of each class."""
    names, group = np.unique(groups, return_inverse=True)
    counts = np.zeros((len(names), len(wanted)), int)
    np.add.at(counts, (group, labels), 1)
    taken, remaining, missing = np.zeros(len(names), bool), counts.sum(0), wanted.copy()
    order = rng.permutation(len(names))
    for last_resort in (False, True):
        for index in order[~taken[order]]:
            count = counts[index]
            if last_resort:  # a class that has only large groups still needs one
                useful = np.any((count > 0) & (missing == wanted) & (wanted > 0))
            else:
                useful = np.abs(missing - count).sum() < np.abs(missing).sum()
            if useful and np.all((count == 0) | (count < remaining)):
                taken[index] = True
                missing, remaining = missing - count, remaining - count
    return taken[group]
