"""Getting each step's inputs to the devices: kept there if they fit, else prefetched."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcovid.runtime import devices, threads
from jaxcovid.training.batches import GAP, Batch, BatchPlan, select_batches
from jaxcovid.training.step import Shard

# `take(rows, views)`: one array for each of the network's inputs.
Take = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]]
PREFETCH_BYTES = 64 << 20


def local_part(by_device: Any) -> Any:
    first = jax.process_index() * jax.local_device_count()
    return by_device[first : first + jax.local_device_count()]


def rows_needed(plan: BatchPlan) -> list[np.ndarray]:
    """The rows that each of this host's devices reads. One with no place gets a row to pad with."""
    held = local_part(plan.held(jax.device_count()))
    return [rows if len(rows) else plan.rows[0, :1] for rows in held]


class Feeder:
    """Cuts epochs into shards of at most `max_steps` steps, all of one shape."""

    def __init__(self, plan: BatchPlan, take: Take, whole: Batch, max_steps: int) -> None:
        self.plan, self.take, self.whole = plan, take, whole
        self._held = rows_needed(plan)
        row_bytes = sum(x.nbytes for x in take(self._held[0][:1], np.zeros(1, int)))
        # From all devices, so that every host compiles the same program.
        self._length = max(len(rows) for rows in plan.held(jax.device_count()))
        self._resident = None
        self.steps = min(max_steps, plan.steps)
        if row_bytes * self._length * plan.views <= devices.room_for_data():
            rows = np.stack([np.tile(np.resize(r, self._length), plan.views) for r in self._held])
            views = np.repeat(np.arange(plan.views), self._length)
            self._resident = self._upload(rows, np.broadcast_to(views, rows.shape))
        else:
            self.steps = int(np.clip(PREFETCH_BYTES // (row_bytes * len(plan.rows)), 1, self.steps))

    def epoch(self, number: int, first_step: int) -> Iterator[tuple[np.int32, Shard]]:
        """Yield the number of real steps in each shard, and the shard."""
        all_rows, all_views = self.plan.epoch(number, jax.device_count())

        def build(start: int) -> tuple[np.int32, Shard]:
            count = min(self.steps, self.plan.steps - start)
            steps = start + np.arange(self.steps) % count
            batches = jax.tree.map(local_part, select_batches(self.whole, all_rows[:, steps]))
            rows, views = local_part(all_rows)[:, steps], local_part(all_views)[:, steps]
            rows = np.where(
                rows != GAP, rows, np.array([held[:1] for held in self._held])[..., None]
            )
            if self._resident is None:
                data = self._upload(rows.reshape(len(rows), -1), views.reshape(len(rows), -1))
                indices = np.broadcast_to(
                    np.arange(rows[0].size).reshape(rows[0].shape), rows.shape
                )
            else:
                data = self._resident
                places = [np.searchsorted(h, r) for h, r in zip(self._held, rows, strict=True)]
                indices = np.stack(places) + views * self._length
            return np.int32(count), Shard(data, *devices.shard((indices.astype(np.int32), batches)))

        return threads.map_ahead(build, range(first_step, self.plan.steps, self.steps), 1)

    def _upload(self, rows: np.ndarray, views: np.ndarray) -> tuple[jax.Array, ...]:
        arrays = self.take(rows.ravel(), views.ravel())
        return devices.shard(tuple(x.reshape(*rows.shape, *x.shape[1:]) for x in arrays))
