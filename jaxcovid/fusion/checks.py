"""Refusing scores and labels that would give nonsense."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

HIGHEST = 1 + 1e-5
NOT_SCORES = "scores must lie in [0, 1]"
# Reading every score would take as long as fusing them, and logits or percentages show anywhere.
MAX_EXAMINED = 1 << 14
SAMPLE = 512
_HIGHEST_BITS = np.float32(HIGHEST).view(np.uint32)


def require_scores(scores: Any) -> None:
    """Raise for logits and percentages. NaN passes, and so do values under a JAX transform."""
    if not isinstance(scores, np.ndarray | jax.Array):
        scores = jax.numpy.asarray(scores)
    if scores.size > MAX_EXAMINED:
        scores = (
            scores.flat[_places(scores.size)] if isinstance(scores, np.ndarray) else _sample(scores)
        )
    if isinstance(scores, jax.core.Tracer) or not scores.size:
        return
    values = np.asarray(scores, np.float32)
    # As integers, negative numbers lie above 1 too, so that one pass clears most inputs.
    if values.view(np.uint32).max() > _HIGHEST_BITS:
        wrong = values[(values < 1 - HIGHEST) | (values > HIGHEST)]
        if wrong.size:
            raise ValueError(
                f"{NOT_SCORES}, and one is {wrong[0]:g}: apply a softmax to logits, and divide "
                "percentages by 100"
            )


def checked(rule: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A rule that first looks at its scores."""

    @functools.wraps(rule)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        require_scores(arguments[0] if arguments else options["scores"])
        return rule(*arguments, **options)

    return call


def check_labels(labels: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Class indices, one for each row of scores of this shape, or a ValueError."""
    labels = np.asarray(labels)
    if labels.shape != shape[:-1]:
        raise ValueError(f"expected labels of shape {shape[:-1]}, not {labels.shape}")
    if labels.dtype.kind not in "buif" or not np.isin(labels, np.arange(shape[-1])).all():
        raise ValueError(f"labels must be class indices from 0 to {shape[-1] - 1}")
    return labels.astype(np.int32)


def check_fit_data(scores: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """`scores[members, samples, classes]` and `labels[samples]` as arrays, or a ValueError."""
    scores = np.asarray(scores)
    if scores.ndim != 3 or scores.size == 0:
        raise ValueError(f"expected scores [members, samples, classes], not {scores.shape}")
    if not np.all((scores >= 0) & (scores <= HIGHEST)):
        raise ValueError(f"{NOT_SCORES}: found NaN, logits or percentages")
    return scores, check_labels(labels, scores.shape[1:])


@functools.lru_cache(maxsize=16)
def _places(size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).integers(size, size=SAMPLE))


@jax.jit
def _sample(scores: jax.Array) -> jax.Array:
    return scores[np.unravel_index(_places(scores.size), scores.shape)]
