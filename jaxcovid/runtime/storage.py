"""Writing a file so that a kill leaves no half of it, and telling whether one has changed."""

import contextlib
import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PARTIAL = ".partial-"
HEX = "[0-9a-f]"
# The pattern of the names that `draft_in` gives.
DRAFTS = f"{PARTIAL}{HEX * 12}*"


def draft_in(folder: Path, suffix: str = "") -> Path:
    return folder / f"{PARTIAL}{uuid.uuid4().hex[:12]}{suffix}"


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write a file at, which becomes `target` if the block finishes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_in(target.parent, target.suffix)
    try:
        yield draft
        move(draft, target)
    except OSError as error:
        error.filename = str(target)  # a full disk names no file, and a draft's name says nothing
        raise
    finally:
        draft.unlink(missing_ok=True)


def move(file: Path, target: Path) -> None:
    """Put a file in another's place, as private as that one was."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(target, file)
    shutil.move(file, target)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder that is ours throughout."""
    if path.is_dir() and not path.is_symlink():
        # Renamed first, so that a kill midway leaves nothing that looks whole.
        shutil.rmtree(path.rename(draft_in(path.parent)))
    else:
        path.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    for draft in list(folder.rglob(DRAFTS)):
        remove(draft)


def prune(folder: Path, top: Path) -> None:
    """Remove a folder if it is empty, then each empty one above it, short of `top`."""
    with contextlib.suppress(OSError):
        while top in folder.parents:
            folder.rmdir()
            folder = folder.parent


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(text.encode(errors="surrogateescape"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def digest(*parts: Any) -> str:
    """A short name for some values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
