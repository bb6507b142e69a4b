"""A per-user store of equal-shaped arrays under content keys: pixels and features.

Rows go into segment files that are written whole, renamed into place and never changed, so
processes can share the store, and a kill or a full disk leaves nothing half-written in it.
"""

import contextlib
import hashlib
import mmap
import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from errno import ENOSPC
from pathlib import Path

import numpy as np

from jaxcovid.errors import InputError
from jaxcovid.runtime import storage, threads, user_cache

KEY_BYTES = 16
SEGMENT_BYTES = 64 << 20
MAX_SEGMENTS = 1 << 16
DEFAULT_LIMIT_GB = 20.0
# A draft this old has lost its writer.
ABANDONED_SECONDS = 3600


def content_key(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[:KEY_BYTES]


class Store:
    """The rows that one computation gives. `name` must cover all that they depend on but the key."""

    def __init__(self, name: str, row: np.dtype) -> None:
        self._names = ("arrays", f"{name}-{storage.digest(str(row))[:8]}")
        with _explaining_failure():
            self.folder = user_cache.private_folder(*self._names)
        self.row = row
        _allow_many_open_files()
        self._segments: list[tuple[mmap.mmap, np.ndarray]] = []
        self._places: dict[bytes, tuple[int, int]] = {}
        self._known: dict[bytes, Path] = {}
        self._lock = threading.Lock()
        for path in sorted(self.folder.glob("[!.]*.rows")):
            with contextlib.suppress(FileNotFoundError):  # another process may evict it
                self._known.update(dict.fromkeys(self._read_keys(path), path))

    def __contains__(self, key: bytes) -> bool:
        if key not in self._places and key in self._known:
            with self._lock, contextlib.suppress(FileNotFoundError):
                if key not in self._places:
                    self._map(self._known[key])
        return key in self._places

    def add(self, parts: Iterable[tuple[Sequence[bytes], np.ndarray]]) -> None:
        """Store some keys' rows at a time. One segment fills while the one before is written."""
        segments = self._segments_of(parts)
        for _ in threads.map_ahead(lambda segment: self._write(*segment), segments, 1):
            pass

    def take(self, keys: Sequence[bytes], field: str | None = None) -> np.ndarray:
        """The rows of keys that were found `in` the store, or one field of them."""
        result = np.empty(len(keys), self.row[field] if field else self.row)
        places = np.array([self._places[key] for key in keys]).reshape(-1, 2)
        for segment in np.unique(places[:, 0]):
            memory, rows = self._segments[segment]
            wanted = places[:, 0] == segment
            result[wanted] = (rows[field] if field else rows)[places[wanted, 1]]
            if hasattr(memory, "madvise"):
                # The pages stay in the system's cache, but stop counting as this process's own.
                memory.madvise(mmap.MADV_DONTNEED)
        return result

    def _segments_of(
        self, parts: Iterable[tuple[Sequence[bytes], np.ndarray]]
    ) -> Iterator[tuple[list[bytes], np.ndarray]]:
        length = max(SEGMENT_BYTES // self.row.itemsize, 1)
        keys: list[bytes] = []
        for more, rows in parts:
            while more:
                if not keys:
                    block = np.empty(length, self.row)
                count = min(len(more), length - len(keys))
                block[len(keys) : len(keys) + count] = rows[:count]
                keys += more[:count]
                more, rows = more[count:], rows[count:]
                if len(keys) == length:
                    yield keys, block
                    keys = []
        if keys:
            yield keys, block[: len(keys)]

    def _write(self, keys: list[bytes], rows: np.ndarray) -> None:
        path = self.folder / f"{uuid.uuid4().hex}.{len(keys)}.rows"
        with _explaining_failure():
            trim(rows.nbytes)
            user_cache.private_folder(*self._names)  # again, in case the cache was cleared
            with storage.replacing(path) as draft, draft.open("wb") as file:
                file.write(rows.reshape(-1).view(np.uint8).data)
                file.write(b"".join(keys))
                file.flush()
                os.fsync(file.fileno())
            with self._lock:
                self._map(path)

    def _read_keys(self, path: Path) -> list[bytes]:
        count, rest = divmod(path.stat().st_size, self.row.itemsize + KEY_BYTES)
        if rest or not path.name.endswith(f".{count}.rows"):
            return []
        with path.open("rb") as file:
            file.seek(count * self.row.itemsize)
            return [file.read(KEY_BYTES) for _ in range(count)]

    def _map(self, path: Path) -> None:
        if not (keys := self._read_keys(path)):
            return
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        os.utime(path)
        self._segments.append((memory, np.frombuffer(memory, self.row, len(keys))))
        self._places.update({key: (len(self._segments) - 1, row) for row, key in enumerate(keys)})


def trim(incoming: int = 0) -> None:
    """Delete the least recently used segments, so that `incoming` more bytes fit the limit.

    A process that has one mapped keeps reading it; the system frees it when that process ends.
    """
    segments = []
    for path in user_cache.root().glob(user_cache.SEGMENTS):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            segments.append((status.st_mtime, status.st_size, path))
    for path in user_cache.root().glob(user_cache.SEGMENT_DRAFTS):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                path.unlink()
    excess = incoming + sum(size for _, size, _ in segments) - limit_bytes()
    for _, size, path in sorted(segments):
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= size


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        free = (
            "Free space with `jaxcovid cache --clear`, or set" if error.errno == ENOSPC else "Set"
        )
        raise InputError(
            f"Cannot write to the cache in {user_cache.root()}: {error.strerror}. {free} "
            "JAXCOVID_CACHE to another folder."
        ) from error


def _allow_many_open_files() -> None:
    """Each mapped segment holds a descriptor, and the usual limit of 1,024 is only 64 GB of them."""
    with contextlib.suppress(ImportError, ValueError):  # not POSIX, or a limit that cannot rise
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = MAX_SEGMENTS if hard == resource.RLIM_INFINITY else min(hard, MAX_SEGMENTS)
        if 0 < soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def limit_bytes() -> float:
    text = os.environ.get("JAXCOVID_CACHE_GB", str(DEFAULT_LIMIT_GB))
    try:
        return float(text) * 1e9
    except ValueError as error:
        raise InputError(f"JAXCOVID_CACHE_GB must be a number, not {text!r}.") from error
