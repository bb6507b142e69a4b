"""One member's training state on disk, written by Orbax in the background."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcovid import storage
from jaxcovid.training import hosts


class Checkpoints:
    """Keeps the latest checkpoint in a folder. Arrays are saved whole, so any devices can resume.

    Orbax writes under a temporary name and renames, so a folder named by a number is complete.
    """

    def __init__(self, folder: Path, seconds_apart: float) -> None:
        self.folder, self.seconds_apart = folder.absolute(), seconds_apart
        self._writing: Any = None
        self._last_saved = time.monotonic()

    def is_due(self) -> bool:
        """By the leader's clock, so that all hosts agree."""
        return hosts.gather_json(time.monotonic() - self._last_saved)[0] >= self.seconds_apart

    def latest(self) -> int | None:
        return max((int(p.name) for p in self.folder.glob("*") if p.name.isdigit()), default=None)

    def save(self, step: int, arrays: Any, notes: dict[str, Any]) -> None:
        """Every host calls this, and Orbax lets the leader write."""
        from orbax.checkpoint import v1 as ocp

        self.wait()
        # Copies, since the next step is given these buffers to overwrite.
        leaves = [np.array(leaf) for leaf in jax.tree.leaves(arrays)]
        self._writing = ocp.save_async(self.folder / str(step), leaves, custom_metadata=notes)
        self._last_saved = time.monotonic()

    def restore(self, step: int, like: Any) -> tuple[Any, dict[str, Any]]:
        from orbax.checkpoint import v1 as ocp

        leaves = ocp.load(self.folder / str(step))
        notes: Any = ocp.metadata(self.folder / str(step)).custom_metadata
        return jax.tree.unflatten(jax.tree.structure(like), leaves), notes

    def wait(self) -> None:
        """Finish the write in progress, then delete what it replaces and what a kill left."""
        if self._writing is not None:
            self._writing.result()
            self._writing = None
        latest = str(self.latest())
        for path in self.folder.glob("*") if hosts.is_leader() else ():
            if path.name != latest:
                storage.remove(path)
