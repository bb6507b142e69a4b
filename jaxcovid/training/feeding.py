"""Getting each step's inputs to the devices: kept there if they fit, else prefetched."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxcovid import threads
from jaxcovid.training import parallel
from jaxcovid.training.batches import GAP, Lanes
from jaxcovid.training.step import Shard

# `take(rows, views)`: one array for each of the network's inputs.
Take = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]]
PREFETCH_BYTES = 64 << 20


def local_part(by_device: np.ndarray | list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    first = jax.process_index() * jax.local_device_count()
    return by_device[first : first + jax.local_device_count()]


def rows_needed(lanes: Lanes) -> list[np.ndarray]:
    """The rows that each of this host's devices reads. One with no lane gets a row to pad with."""
    held = local_part(lanes.held(jax.device_count()))
    return [rows if len(rows) else lanes.rows[0, :1] for rows in held]


class Feeder:
    """Cuts epochs into shards of at most `max_steps` steps, all of one shape."""

    def __init__(
        self, lanes: Lanes, take: Take, labels: np.ndarray, weights: np.ndarray, max_steps: int
    ) -> None:
        self.lanes, self.take, self.labels, self.weights = lanes, take, labels, weights
        self._held = rows_needed(lanes)
        row_bytes = sum(x.nbytes for x in take(self._held[0][:1], np.zeros(1, int)))
        # From all devices, so that every host compiles the same program.
        self._length = max(len(rows) for rows in lanes.held(jax.device_count()))
        self._resident = None
        self.steps = min(max_steps, lanes.steps)
        if row_bytes * self._length * lanes.views <= parallel.room_for_data():
            rows = np.stack([np.tile(np.resize(r, self._length), lanes.views) for r in self._held])
            views = np.repeat(np.arange(lanes.views), self._length)
            self._resident = self._upload(rows, np.broadcast_to(views, rows.shape))
        else:
            self.steps = int(
                np.clip(PREFETCH_BYTES // (row_bytes * len(lanes.rows)), 1, self.steps)
            )

    def epoch(self, number: int, first_step: int) -> Iterator[tuple[np.int32, Shard]]:
        """Yield the number of real steps in each shard, and the shard."""
        all_rows, all_views = map(local_part, self.lanes.epoch(number, jax.device_count()))

        def build(start: int) -> tuple[np.int32, Shard]:
            count = min(self.steps, self.lanes.steps - start)
            steps = start + np.arange(self.steps) % count
            rows, views = np.take(all_rows, steps, axis=1), np.take(all_views, steps, axis=1)
            real = rows != GAP
            rows = np.where(real, rows, np.array([held[0] for held in self._held])[:, None, None])
            if self._resident is None:
                data = self._upload(rows.reshape(len(rows), -1), views.reshape(len(rows), -1))
                indices = np.broadcast_to(
                    np.arange(rows[0].size).reshape(rows[0].shape), rows.shape
                )
            else:
                data = self._resident
                places = [np.searchsorted(h, r) for h, r in zip(self._held, rows, strict=True)]
                indices = np.stack(places) + views * self._length
            labels = self.labels[rows].astype(np.int32)
            rest = parallel.shard((indices.astype(np.int32), labels, self.weights[labels] * real))
            return np.int32(count), Shard(data, *rest)

        return threads.ahead(build, range(first_step, self.lanes.steps, self.steps), 1)

    def _upload(self, rows: np.ndarray, views: np.ndarray) -> tuple[jax.Array, ...]:
        arrays = self.take(rows.ravel(), views.ravel())
        return parallel.shard(tuple(x.reshape(*rows.shape, *x.shape[1:]) for x in arrays))
