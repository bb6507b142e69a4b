"""Which rows meet in each step, in a way that does not depend on the devices or the hosts.

The training rows are dealt once into one lane for each place in the batch, and every epoch shuffles
each lane. A device then needs only the rows of its own lanes.
"""

from dataclasses import dataclass

import numpy as np

GAP = -1


@dataclass(frozen=True)
class Lanes:
    """`rows[lane, step]`, with `GAP` where a lane is a row short. `views` counts each row's versions."""

    rows: np.ndarray
    views: int
    seed: int

    @classmethod
    def deal(cls, rows: np.ndarray, batch_size: int, views: int, seed: int) -> "Lanes":
        """Cut rows, which must already be in a random order, into consecutive lanes."""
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


def oversample(rows: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Repeat rows of the smaller classes until all are as large as the largest.

    Copies land at random places, so that they spread over the lanes.
    """
    rng, counts = np.random.default_rng(seed), np.bincount(labels[rows])
    extra = np.concatenate(
        [
            np.resize(rng.permutation(rows[labels[rows] == label]), counts.max() - count)
            for label, count in enumerate(counts)
            if count
        ]
    )
    return np.insert(rows, rng.integers(len(rows) + 1, size=len(extra)), extra)


def class_weights(labels: np.ndarray, classes: int) -> np.ndarray:
    """Weights that give every class an equal share of the loss, and average 1 over the rows."""
    counts = np.bincount(labels, minlength=classes)
    return (len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)


def _by_device(lanes: np.ndarray, devices: int, fill: int) -> np.ndarray:
    padded = np.pad(lanes, ((0, -len(lanes) % devices), (0, 0)), constant_values=fill)
    return padded.reshape(devices, -1, lanes.shape[1]).swapaxes(1, 2)
