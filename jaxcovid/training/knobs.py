"""Which of a recipe's settings decide a member's training, and which of those are only data."""

from typing import Any, NamedTuple

import numpy as np

from jaxcovid import settings

# Of `[train]`: the optimiser's numbers, and the keys that shape only the batches and the loop.
RATES = ("learning_rate", "backbone_learning_rate", "layer_decay", "weight_decay")
OUTSIDE_THE_STEP = ("epochs", "patience", "label_smoothing", "balance")


class Knobs(NamedTuple):
    """The numbers that a compiled step takes as data."""

    seed: Any
    updates: Any
    learning_rate: Any
    backbone_learning_rate: Any
    layer_decay: Any
    weight_decay: Any

    @classmethod
    def of(cls, spec: settings.Train, steps: int = 1, seed: int = 0) -> "Knobs":
        """For a run of this many steps."""
        numbers = (max(steps // spec.accumulate, 1), *(getattr(spec, key) for key in RATES))
        return cls(np.uint32(seed), *map(np.float32, numbers))


def settings_of(
    recipe: settings.Recipe, member: str, *, as_program: bool = False
) -> dict[str, Any]:
    """All in a recipe that decides what a member learns from given weights and a given split.

    Args:
        as_program: Only what its compiled programs depend on.
    """
    spec, train = recipe.members[member], recipe.train.table()
    del train["checkpoint_seconds"]
    if as_program:
        train = {key: value for key, value in train.items() if key not in RATES + OUTSIDE_THE_STEP}
        train["has_layer_decay"] = recipe.train.layer_decay < 1
    return {
        "member": spec.table() | {"head": recipe.head_of(member).table()},
        "inputs": [settings_of(recipe, part, as_program=as_program) for part in spec.inputs],
        "images": [recipe.data.size, recipe.data.enhance, recipe.augment.table()],
        "train": train,
    } | ({} if as_program else {"name": member, "seeds": [recipe.seed, recipe.data.seed]})
