"""Files and folders to a table of predictions and to Grad-CAM pictures."""

import collections
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxcovid import progress, storage
from jaxcovid.data import files, images, tables
from jaxcovid.data.collections.folders import MASK_FOLDERS
from jaxcovid.errors import InputError
from jaxcovid.pipeline.model import Model, Predictions


def expand(paths: Iterable[str | Path]) -> list[str]:
    """Each file as it is named, and the images below each folder or zip, without masks."""
    found = []
    for path in map(str, paths):
        if not files.is_folder(Path(path)):
            found.append(path)
            continue
        below = [
            os.path.join(path, name)
            for name in files.listing(Path(path)).files
            if not MASK_FOLDERS & set(map(tables.column_key, name.split("/")[:-1]))
        ]
        below = [name for name in below if images.looks_like_image(name)]
        if not below:
            raise InputError(f"{path} holds no images.")
        found += below
    return found


def require_replaceable(out: Path) -> None:
    """Refuse to write predictions over anything but earlier predictions."""
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a CSV file.")
    if out.is_file() and files.read_bytes(out, 16) not in (b"", b"path,prediction,"):
        raise InputError(f"{out} exists and holds something else. Name a new file.")


def prediction_rows(paths: list[str], predictions: Predictions) -> list[list[object]]:
    header = ["path", "prediction", *(f"p_{name}" for name in predictions.classes), "error"]
    columns = (
        paths,
        predictions.labels,
        predictions.probabilities.astype(np.float32),
        predictions.errors,
    )
    return [list(header)] + [
        [path, label, *([""] * len(scores) if error else scores), error]
        for path, label, scores, error in zip(*columns, strict=True)
    ]


def write_cams(model: Model, paths: list[str], predictions: Predictions, folder: Path) -> None:
    """One picture for each readable image: it, the ensemble's map, and each member's."""
    from jaxcovid.report import pictures

    rows = np.flatnonzero([not error for error in predictions.errors])
    labels, confidence = predictions.labels, predictions.probabilities.max(1)
    stems = collections.Counter(Path(path).stem.casefold() for path in paths)

    def take(places: np.ndarray) -> np.ndarray:
        return np.stack([model.read(paths[row]) for row in rows[places]])

    with progress.bar("Grad-CAM", len(rows)) as advance:
        for place, pixels, maps in model.maps(take, predictions.probabilities[rows].argmax(1)):
            row = rows[place]
            stem = Path(paths[row]).stem
            # Files of one name from different folders are told apart by their row in the table.
            name = f"{stem}.png" if stems[stem.casefold()] == 1 else f"{stem}.row{row + 1}.png"
            title = f"{labels[row]} {confidence[row]:.0%}"
            with storage.replacing(folder / name) as draft:
                pictures.cam_strip(pixels, maps, title).save(draft, compress_level=1)
            advance(1)
