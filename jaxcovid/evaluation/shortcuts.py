"""How far a classifier gets without seeing the lungs, and what that says of the data."""

from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from jaxcovid.data.dataset import Dataset
from jaxcovid.evaluation.uncertainty import wilson_interval

# The share of the way from guessing to a perfect score at which a shortcut is called plain.
STRONG, SOME = 0.5, 0.15
MAX_TRAINING_IMAGES = 20_000


def shortcut_baselines(dataset: Dataset, train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
    """Test accuracy of gradient boosting on an 8 x 8 thumbnail, and on the outer eighth alone."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    labels, small = dataset.labels, dataset.facts["thumbnail"]
    train = np.random.default_rng(0).permutation(train)[:MAX_TRAINING_IMAGES]
    side = small.shape[1]
    border = np.ones((side, side), bool)
    border[side // 8 : -side // 8, side // 8 : -side // 8] = False
    views = {
        "thumbnail": small.reshape(-1, 8, side // 8, 8, side // 8).mean((2, 4)).reshape(-1, 64),
        "border": small[:, border],
    }
    result: dict[str, Any] = {}
    for name, features in views.items():
        model = HistGradientBoostingClassifier(
            learning_rate=0.2,
            max_iter=60,
            max_bins=63,
            min_samples_leaf=int(np.clip(len(train) // 20, 1, 20)),
            early_stopping=False,
            random_state=0,
        )
        # OpenMP's threads spin while they wait, which stalls them beside other work.
        with threadpool_limits(1, "openmp"):
            model.fit(features[train], labels[train])
            result[name] = float(model.score(features[test], labels[test]))
    result["guess"] = float(np.bincount(labels[test]).max() / len(test))
    best = max(result["thumbnail"], result["border"])
    beats_guessing = wilson_interval(best, len(test))[0] > result["guess"]
    result["strength"] = _strength(best, result["guess"]) if beats_guessing else "none"
    result["verdict"] = _verdict(result, len(test))
    return result


def _strength(best: float, guess: float) -> str:
    gained = (best - guess) / (1 - guess)
    return "strong" if gained >= STRONG else "some" if gained >= SOME else "none"


def _verdict(result: dict[str, Any], images: int) -> str:
    facts = (
        f"An 8 x 8 thumbnail scores {result['thumbnail']:.1%} and the border alone "
        f"{result['border']:.1%}, where guessing scores {result['guess']:.1%}"
    )
    meanings = {
        "strong": "framing, exposure or gross shape gives the class away, so high accuracy on "
        "this data is no evidence that a model sees disease",
        "some": "framing, exposure or gross shape partly gives the class away, so some of a "
        "model's accuracy may not come from disease",
        "none": f"{images:,} test images show no such shortcut, though subtler ones may remain",
    }
    return f"{facts}: {meanings[result['strength']]}."
