"""A run folder: one writer at a time, and one recipe on one data set."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxcovid import settings, storage
from jaxcovid.errors import InputError
from jaxcovid.training import hosts

FORMAT = 1
IDENTITY, LOCK = "run.json", f"{storage.MARKER}run.lock"
CONTENTS = (
    *("recipe.toml", "manifest.csv", "left_out.csv", "metrics.json", "predictions.csv"),
    *("report.html", "checkpoints", "logs", "scores", "figures", "tables", "model"),
)
Identity = dict[str, Any]


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold a folder for this job. The system frees the lock if the process dies."""
    lock = filelock.FileLock(folder / LOCK, timeout=0)

    def acquire() -> str:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Name a new folder for the run.")
        if not (folder / IDENTITY).exists() and any(folder.glob("[!.]*")):
            raise InputError(f"{folder} holds files and is not a run. Name a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"Another process is writing to {folder}. Wait, or use another folder."
            ) from error
        for draft in list(folder.rglob(f"{storage.PARTIAL}*")):
            storage.remove(draft)
        token = f"{storage.PARTIAL}{uuid.uuid4().hex}"
        (folder / token).touch()
        return token

    try:
        token = folder / hosts.on_leader(acquire)
        seen = hosts.gather_json(token.exists())
        hosts.on_leader(token.unlink)
        if not all(seen):
            raise InputError(
                f"Host {seen.index(False)} cannot see {folder}. Use a shared file system."
            )
        yield
    finally:
        lock.release()


def identity_of(recipe: settings.Recipe, weights: dict[str, str]) -> Identity:
    """All that decides a run's results, as flat keys, but for the data."""
    table = recipe.table()
    del table["description"], table["train"]["checkpoint_seconds"], table["data"]["skip_unreadable"]
    for name, digest in weights.items():
        table["members"][name]["weights"] = digest
    table["plugins"] = [storage.digest(Path(path).read_bytes().hex()) for path in recipe.plugins]
    flat: Identity = {}
    for section, value in table.items():
        entries = value.items() if isinstance(value, dict) else [("", value)]
        flat |= {f"{section}.{key}".rstrip("."): entry for key, entry in entries}
    return flat


def check(folder: Path, identity: Identity) -> None:
    """Refuse a folder whose work came from other settings or data. Members may be added."""
    has_work = (folder / "model").exists() or any(
        p.is_file() for p in folder.glob("checkpoints/**/*")
    )
    if not has_work or not (folder / IDENTITY).exists():
        return
    old = storage.read_json(folder / IDENTITY)["identity"]
    added = any(key.startswith("members.") and key not in old for key in identity)
    changed = [
        key
        for key, value in old.items()
        if identity.get(key, None if key.startswith("members.") else value) != value
        and not (added and key == "fusion.members")
    ]
    if changed:
        what = "other data" if changed == ["images"] else f"another recipe ({', '.join(changed)})"
        raise InputError(f"{folder} holds a run of {what}. Use another folder, or add --overwrite.")


def begin(folder: Path, identity: Identity, overwrite: bool) -> None:
    if overwrite:
        for name in CONTENTS:
            storage.remove(folder / name)
    check(folder, identity)
    storage.write_json(folder / IDENTITY, {"format": FORMAT, "identity": identity})
