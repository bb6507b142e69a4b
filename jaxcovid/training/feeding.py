"""Getting each step's inputs to the devices: kept there if they fit, else prefetched."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcovid.models.networks import Arrays
from jaxcovid.runtime import devices, memory, threads
from jaxcovid.training.batches import GAP, Batch, BatchPlan, select_batches
from jaxcovid.training.step import Shard

# `take(rows, views)`: one array for each of the network's inputs.
Take = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]]
PREFETCH_BYTES = 64 << 20


def local_part(by_device: Any) -> Any:
    first = jax.process_index() * jax.local_device_count()
    return by_device[first : first + jax.local_device_count()]


def rows_needed(plan: BatchPlan, spanned: int) -> list[np.ndarray]:
    """The rows that each of this host's devices reads. One with no place gets a row to pad with."""
    held = local_part(plan.held(spanned))
    return [rows if len(rows) else plan.rows[0, :1] for rows in held]


def even_length(steps: int, most: int) -> int:
    """Of a shard. An accelerator runs the padding of an epoch's last one, so there should be little."""
    if steps <= most:
        return steps
    return min(range(most, most // 2, -1), key=lambda length: -steps % length)


class Feeder:
    """Cuts the epochs of some plans into shards of at most `max_steps` steps, all of one shape.

    Args:
        spanned: How many devices share a batch: all, or one. With one, all plans read one copy of
            the data, and every device has it.
        room: The bytes that the data may keep on a device.
    """

    def __init__(
        self, plans: Sequence[BatchPlan], take: Take, max_steps: int, spanned: int, room: int
    ) -> None:
        self.take, self.spanned, self.views = take, spanned, plans[0].views
        self._all_rows = np.setdiff1d(np.hstack([plan.rows for plan in plans]), GAP)
        first = rows_needed(plans[0], spanned)[0][:1]
        self._row_bytes = row_bytes = memory.bytes_of(take(first, np.zeros(1, int)))
        # From all devices, so that every host compiles the same program.
        longest = max(len(rows) for plan in plans for rows in plan.held(spanned))
        self._length = len(self._all_rows) if spanned == 1 else longest
        self.is_resident = row_bytes * self._length * self.views <= room
        if not self.is_resident:
            max_steps = min(max_steps, max(PREFETCH_BYTES // (row_bytes * len(plans[0].rows)), 1))
        self.steps = even_length(max(plan.steps for plan in plans), max_steps)
        self._held: list[bytes] = []
        self._resident: Arrays = ()
        self._uploading = threading.Lock()

    def epoch(
        self, plan: BatchPlan, whole: Batch, number: int, first_step: int
    ) -> Iterator[tuple[np.int32, Shard]]:
        """Yield the number of real steps in each shard, and the shard."""
        all_rows, all_views = plan.epoch(number, self.spanned)
        needed = rows_needed(plan, self.spanned)
        held = [self._all_rows] if self.spanned == 1 else needed
        padding = np.array([rows[0] for rows in needed])[:, None, None]

        def build(start: int) -> tuple[np.int32, Shard]:
            count = min(self.steps, plan.steps - start)
            steps = start + np.arange(self.steps) % count
            batches = jax.tree.map(local_part, select_batches(whole, all_rows[:, steps]))
            rows, views = local_part(all_rows)[:, steps], local_part(all_views)[:, steps]
            rows = np.where(rows != GAP, rows, padding)
            if self.is_resident:
                data = self._keep(held)
                places = [np.searchsorted(h, r) for h, r in zip(held, rows, strict=True)]
                indices = np.stack(places) + views * self._length
            else:
                data = self.upload(rows.reshape(len(rows), -1), views.reshape(len(rows), -1))
                indices = np.broadcast_to(
                    np.arange(rows[0].size).reshape(rows[0].shape), rows.shape
                )
            return np.int32(count), Shard(data, indices.astype(np.int32), batches)

        starts = range(first_step, plan.steps, self.steps)
        return map(build, starts) if self.is_resident else threads.map_ahead(build, starts, 1)

    def upload(self, rows: np.ndarray, views: np.ndarray) -> Arrays:
        """The inputs of `rows[device, place]`."""
        put = devices.shard if self.spanned == jax.device_count() else devices.replicate

        def piece(part: slice) -> Arrays:
            arrays = self.take(rows[:, part].ravel(), views[:, part].ravel())
            return put(tuple(x.reshape(len(rows), -1, *x.shape[1:]) for x in arrays))

        return devices.in_pieces(piece, rows.shape[1], len(rows) * self._row_bytes)

    def _keep(self, held: list[np.ndarray]) -> Arrays:
        with self._uploading:
            if (wanted := [rows.tobytes() for rows in held]) != self._held:
                rows = np.stack([np.tile(np.resize(r, self._length), self.views) for r in held])
                views = np.repeat(np.arange(self.views), self._length)
                self._held, self._resident = [], ()  # there may be room for one only
                self._resident = self.upload(rows, np.broadcast_to(views, rows.shape))
                self._held = wanted
            return self._resident
