"""Which rows meet in each step, in a way that does not depend on the devices or the hosts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flax.struct
import jax
import numpy as np
from flax.core import FrozenDict

from jaxcovid import ops
from jaxcovid.tasks import Task

GAP = -1


@flax.struct.dataclass
class Batch:
    """What is known of a batch's images, one row each. Padding rows have no share and no weight.

    Attributes:
        targets: What the outputs should be, with any label smoothing.
        shares: 1 over the number of images.
        weights: The shares, times each class's weight under `train.balance`.
        columns: For each column asked for, indices into its `levels`.
        levels: Each column's distinct values among the training images, as text.
    """

    labels: Any
    targets: Any
    shares: Any
    weights: Any
    columns: dict[str, Any]
    task: Task = flax.struct.field(pytree_node=False)
    levels: Mapping[str, tuple[str, ...]] = flax.struct.field(False, default=FrozenDict())

    def mean(self, values: jax.Array) -> jax.Array:
        """Of one value for each image, weighted as a loss should be."""
        return (self.weights * values).sum()

    def context(self, key: jax.Array) -> ops.BatchContext:
        """What a network's layers need in order to train on it."""
        rows = np.arange(len(self.shares))
        return ops.BatchContext(
            (self.shares > 0) * 1.0, jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
        )


@dataclass(frozen=True)
class BatchPlan:
    """The training rows, dealt once to the places of a batch. Every epoch shuffles each place's.

    A device then needs only the rows of its own places.

    Attributes:
        rows: `[place, step]`, with `GAP` where a place is a row short.
        views: How many versions each row has.
    """

    rows: np.ndarray
    views: int
    seed: int

    @classmethod
    def deal(cls, rows: np.ndarray, batch_size: int, views: int, seed: int) -> "BatchPlan":
        """The rows must already be in a random order."""
        parts = np.array_split(rows, min(batch_size, len(rows)))
        length = len(parts[0])
        padded = [np.pad(part, (0, length - len(part)), constant_values=GAP) for part in parts]
        return cls(np.stack(padded), views, seed)

    @property
    def steps(self) -> int:
        return self.rows.shape[1]

    def epoch(self, number: int, devices: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows and their views, each as `[device, step, place]`."""
        rng = np.random.default_rng([self.seed, number])
        # Gaps are shuffled too, so there is no short last batch with noisy statistics.
        rows = rng.permuted(self.rows, axis=1)
        views = rng.integers(self.views, size=rows.shape)
        return _by_device(rows, devices, GAP), _by_device(views, devices, 0)

    def held(self, devices: int) -> list[np.ndarray]:
        """The distinct rows that each device needs, sorted."""
        return [np.setdiff1d(rows, GAP) for rows in _by_device(self.rows, devices, GAP)]


def select_batches(whole: Batch, rows: np.ndarray) -> Batch:
    """The batches of `rows[device, step, place]`, from one of all the images with shares of 1."""
    real = rows != GAP
    shares = (real / real.sum((0, 2), keepdims=True)).astype(np.float32)
    batch = jax.tree.map(lambda column: column[rows], whole)
    return batch.replace(shares=shares, weights=batch.weights * shares)


def _by_device(places: np.ndarray, devices: int, fill: int) -> np.ndarray:
    padded = np.pad(places, ((0, -len(places) % devices), (0, 0)), constant_values=fill)
    return padded.reshape(devices, -1, places.shape[1]).swapaxes(1, 2)
