"""Where per-user files live, and how any file is written so that a kill leaves no half of it."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxcovid.errors import InputError

PARTIAL = ".partial-"
# The start of the name of a hidden file in each folder of results.
MARKER = ".jaxcovid-"
CACHE_PARTS = ("arrays", "programs", "phantoms")


def cache_root() -> Path:
    if chosen := os.environ.get("JAXCOVID_CACHE"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("jaxcovid")


def cache_bytes() -> int:
    return sum(
        path.stat().st_size for part in CACHE_PARTS for path in (cache_root() / part).rglob("*")
    )


def clear_cache() -> None:
    """Remove only what this package put there: the root may be a folder of the user's."""
    for part in CACHE_PARTS:
        remove(cache_root() / part)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write a file or folder at, which becomes `target` if the block finishes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{target.suffix}")
    try:
        yield draft
        if draft.is_dir():
            remove(target)
        draft.replace(target)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir():
        # Renamed first, so that a kill midway leaves nothing that looks whole.
        shutil.rmtree(path.rename(path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}")))
    else:
        path.unlink(missing_ok=True)


def output_folder(out: str | Path, kind: str) -> Path:
    """A folder for results. It must be new, empty, or hold earlier results of the same kind."""
    folder, marker = Path(out).expanduser(), f"{MARKER}{kind}"
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the results.")
    if any(folder.glob("[!.]*")) and not (folder / marker).exists():
        raise InputError(f"{folder} holds other files. Name a new or empty folder for the results.")
    write_text(folder / marker, "")
    return folder


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def digest(*parts: Any) -> str:
    """A short name for some values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
