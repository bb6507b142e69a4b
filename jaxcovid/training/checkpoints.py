"""One member's training state on disk, written by Orbax in the background."""

import contextlib
import re
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcovid import storage
from jaxcovid.errors import InputError
from jaxcovid.progress import log
from jaxcovid.training import hosts

ORBAX_MARK, ORBAX_DRAFT = "_CHECKPOINT_METADATA", re.compile(r"\d+\.orbax-checkpoint-tmp.*")
CHECKSUM = "checksum"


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

    def save(self, step: int, arrays: Any, notes: dict[str, Any]) -> None:
        """Every host calls this, and Orbax lets the leader write."""
        from orbax.checkpoint import v1 as ocp

        self.wait()
        # Copies, since the next step is given these buffers to overwrite.
        leaves = [np.array(leaf) for leaf in jax.tree.leaves(arrays)]
        notes = notes | {CHECKSUM: _checksum(leaves)}
        with self._explaining_failure():
            self._writing = ocp.save_async(self.folder / str(step), leaves, custom_metadata=notes)
        self._last_saved = time.monotonic()

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """The latest checkpoint and its notes. None if there is none, or it is damaged."""
        if (step := hosts.on_leader(self._latest)) is None:
            return None
        from orbax.checkpoint import v1 as ocp

        try:
            leaves = ocp.load(self.folder / str(step))
            notes: Any = ocp.metadata(self.folder / str(step)).custom_metadata
            arrays = jax.tree.unflatten(jax.tree.structure(like), leaves)
            checksum = _checksum(leaves)
            whole = notes.pop(CHECKSUM, checksum) == checksum
        except Exception:  # Orbax and TensorStore answer damage with errors of every kind
            whole = False
        if all(hosts.gather_json(whole)):
            return arrays, notes
        log.warning("The checkpoint in %s is damaged, so its member starts again.", self.folder)
        hosts.on_leader(lambda: remove_checkpoints(self.folder))
        return None

    def wait(self) -> None:
        """Finish the write in progress, then delete what it replaces and what a kill left."""
        writing, self._writing = self._writing, None
        if writing is not None:
            with self._explaining_failure():
                writing.result()
        if hosts.is_leader():
            remove_checkpoints(self.folder, but=str(self._latest()))

    def _latest(self) -> int | None:
        return max((int(p.name) for p in self.folder.glob("*") if _is_step(p)), default=None)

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


def remove_checkpoints(folder: Path, but: str = "") -> None:
    for path in list(folder.glob("*")):
        if path.name != but and (_is_step(path) or ORBAX_DRAFT.fullmatch(path.name)):
            storage.remove(path)


def _is_step(path: Path) -> bool:
    marks = (ORBAX_MARK, "orbax.checkpoint", "pytree", "state")
    return path.name.isdecimal() and any((path / mark).exists() for mark in marks)


def _checksum(leaves: list[Any]) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(leaf).data) for leaf in leaves]
