"""What a member leaves under `checkpoints/` and `logs/`. All else there is the user's."""

from collections.abc import Iterable
from pathlib import Path

from jaxcovid.backbones import Variables
from jaxcovid.errors import InputError
from jaxcovid.models.variable_files import read_variables, write_variables
from jaxcovid.runtime import storage
from jaxcovid.runtime.progress import log
from jaxcovid.training import history
from jaxcovid.training.checkpoints import ORBAX
from jaxcovid.training.lanes import Folders

FINISHED, NOTES = "trained.safetensors", "epochs.json"
# The folders of a protocol's rounds. No member's name starts with an underscore.
ROUNDS = f"_*-{storage.HEX * 8}"


def keep(folder: Path, variables: Variables, epochs: list[history.Epoch]) -> None:
    """Save a finished member in place of its checkpoints."""
    digest = write_variables(folder / FINISHED, variables)
    storage.write_json(folder / NOTES, {"sha256": digest, "epochs": epochs})
    storage.remove(folder / ORBAX)


def is_finished(folder: Path) -> bool:
    return (folder / NOTES).exists()


def read_finished(folder: Path) -> tuple[Variables, list[history.Epoch]] | None:
    """What `keep` saved. None if it saved nothing, or that is damaged."""
    if not is_finished(folder):
        return None
    try:
        notes = storage.read_json(folder / NOTES)
        if isinstance(notes, list):  # a run of format 1
            notes = {"sha256": None, "epochs": notes}
        return read_variables(folder / FINISHED, notes["sha256"]), notes["epochs"]
    except (InputError, ValueError, KeyError, TypeError, FileNotFoundError):
        log.warning("The trained member in %s is damaged, so it is trained again.", folder)
        return None


def discard(folders: Folders, members: Iterable[str]) -> None:
    """Remove these members' work, in the main split and in a protocol's rounds."""
    ours = ((NOTES, FINISHED), (history.LINES, history.EVENTS))
    for name in members:
        for top, files in zip(folders, ours, strict=True):
            for folder in (top / name, *top.glob(f"{ROUNDS}/{name}")):
                for file in files:
                    (folder / file).unlink(missing_ok=True)
                storage.remove(folder / ORBAX)
                storage.prune(folder, top)


def move(source: Folders, target: Folders) -> None:
    """Put all work from one pair of folders into another."""
    for old, new in zip(source, target, strict=True):
        # Weights before the notes that vouch for them.
        for path in sorted(old.rglob("*"), key=lambda path: path.name == NOTES):
            if path.is_file():
                place = new / path.relative_to(old)
                place.parent.mkdir(parents=True, exist_ok=True)
                path.replace(place)
                storage.prune(path.parent, new)
