"""The files that `predict` is asked about, and their Grad-CAM pictures."""

import collections
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from jaxcovid.data.collections.folders import MASK_FOLDERS
from jaxcovid.data.io import files, images, tables
from jaxcovid.errors import InputError
from jaxcovid.inference.model import Model, Predictions
from jaxcovid.runtime import progress, storage
from jaxcovid.runtime.outputs import OutputFolder

# The key, in a picture's own notes, of a digest of its image's path.
ORIGIN = "jaxcovid-origin"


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


def write_cams(
    model: Model, paths: list[str], predictions: Predictions, folder: OutputFolder
) -> None:
    """One picture for each readable image: it, the ensemble's map, and each member's."""
    from jaxcovid.report import pictures

    rows = np.flatnonzero([not error for error in predictions.errors])
    labels, confidence = predictions.labels, predictions.probabilities.max(1)
    stems = collections.Counter(Path(path).stem.casefold() for path in paths)

    def take(places: np.ndarray) -> np.ndarray:
        return np.stack([model.read(paths[row]) for row in rows[places]])

    with progress.bar("Grad-CAM", len(rows)) as advance, folder.publishing(adding=True) as draft:
        for place, pixels, maps in model.maps(take, predictions.probabilities[rows].argmax(1)):
            row, path = rows[place], Path(paths[rows[place]])
            origin, name = storage.digest(os.path.abspath(path))[:8], f"{path.stem}.png"
            # Files of one name from different folders, in this call or an earlier one.
            if stems[path.stem.casefold()] > 1 or _is_of_another(folder.path / name, origin):
                name = f"{path.stem}.{origin}.png"
            note = PngImagePlugin.PngInfo()
            note.add_text(ORIGIN, origin)
            title = f"{labels[row]} {confidence[row]:.0%}"
            strip = pictures.cam_strip(pixels, maps, title, "/".join(path.parts[-3:]))
            strip.save(draft / name, compress_level=1, pnginfo=note)
            advance(1)


def _is_of_another(picture: Path, origin: str) -> bool:
    try:
        with Image.open(picture) as image:
            return image.info.get(ORIGIN) != origin
    except OSError:
        return os.path.lexists(picture)
