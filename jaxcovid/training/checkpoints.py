"""One member's training state on disk, which Orbax writes in the background and keeps."""

import contextlib
import functools
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcovid.errors import InputError
from jaxcovid.runtime import hosts, storage
from jaxcovid.runtime.progress import log

# The member's folder may hold files of the user's. This one within it is Orbax's alone.
ORBAX = "orbax"
# Orbax numbers a process's writes with one counter, so members on several threads take turns.
_TURN = threading.RLock()
_WRITING: list[Any] = []


class Checkpoints:
    """The latest state of a member. Arrays are saved whole, so any devices can resume."""

    def __init__(self, folder: Path, seconds_apart: float) -> None:
        self.folder, self.seconds_apart = folder.absolute() / ORBAX, seconds_apart
        self._last_saved = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._last_saved >= self.seconds_apart

    def save(self, step: int, tree: Any, notes: dict[str, Any]) -> None:
        """Every host calls this, and Orbax lets the leader write."""
        tree = jax.tree.map(np.array, tree)  # the next step is given these buffers to overwrite
        notes = {"notes": notes, "checksums": _checksums(tree)}
        with _TURN, self._explaining_failure():
            _finish_writing()
            _WRITING.append(self._orbax.save_async(step, tree, force=True, custom_metadata=notes))
        self._last_saved = time.monotonic()

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """The latest tree and its notes. None if there is none, or it is damaged."""
        if not hosts.on_leader(lambda: any(p.name.isdigit() for p in self.folder.glob("*"))):
            return None
        try:
            with _TURN:
                tree = self._orbax.load(abstract_state=jax.tree.map(np.asarray, like))
                saved = self._orbax.metadata().custom_metadata
            whole = saved["checksums"] == _checksums(tree)
        except Exception:  # Orbax and TensorStore answer damage with errors of every kind
            whole = False
        if all(hosts.gather_json(whole)):
            return tree, saved["notes"]
        log.warning(
            "The checkpoint in %s is damaged or of another version, so its member starts again.",
            self.folder,
        )
        self.close()
        hosts.on_leader(lambda: storage.remove(self.folder))
        return None

    def close(self) -> None:
        """Finish the write in progress."""
        if orbax := vars(self).pop("_orbax", None):
            with _TURN, self._explaining_failure():
                try:
                    _finish_writing()
                finally:
                    orbax.close()

    @functools.cached_property
    def _orbax(self) -> Any:
        from orbax.checkpoint import v1 as ocp  # most members finish before they need it

        latest: Any = ocp.training.preservation_policies.LatestN(1)
        return ocp.training.Checkpointer(
            self.folder, preservation_policy=latest, cleanup_tmp_directories=True
        )

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if "No space left" not in str(error) and "quota exceeded" not in str(error):
                raise
            raise InputError(
                f"Cannot write a checkpoint in {self.folder}: the disk is full. Free some space, "
                "and the same command resumes."
            ) from error


def _finish_writing() -> None:
    if _WRITING:
        _WRITING.pop().result()


def _checksums(tree: Any) -> list[int]:
    return [zlib.crc32(np.asarray(leaf).tobytes()) for leaf in jax.tree.leaves(tree)]
