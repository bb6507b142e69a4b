"""Grouped, stratified folds."""

from typing import Any

import numpy as np


def assign_folds(labels: np.ndarray, groups: Any, folds: int, seed: int) -> np.ndarray:
    """A fold for each row. Whole groups are dealt out in turn: class by class, the largest first."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(first))
    order = shuffled[np.lexsort((-np.bincount(group)[shuffled], labels[first][shuffled]))]
    return (np.argsort(order) % folds)[group]
