"""Any collection that can be read, as a TensorFlow Datasets data set."""

import io
import re
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from jaxcovid.data.manifest import Example
from jaxcovid.data.tfds_records import write_tfds
from jaxcovid.errors import InputError
from jaxcovid.pipeline import loading
from jaxcovid.progress import log
from jaxcovid.settings import Recipe


def export(data: loading.Data, name: str, recipe: Recipe, folder: Path | None = None) -> Path:
    """Write what `train` would see: grey PNGs of the recipe's size, in its leak-free splits."""
    if sys.platform != "linux":
        raise InputError("export needs Linux: ArrayRecord's writer is built for no other system.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise InputError(
            f"A data set's name has small letters, digits and underscores, not {name!r}."
        )
    dataset = loading.load_dataset(data, recipe.data)
    loading.require_readable(
        dataset, recipe.data.skip_unreadable, "--set data.skip_unreadable=true"
    )
    dataset, assigned = loading.split_dataset(dataset, recipe)
    for warning in dataset.warnings:
        log.warning("%s", warning)
    rows = {example.path: row for row, example in enumerate(dataset.examples)}

    def png(example: Example) -> bytes:
        content = io.BytesIO()
        Image.fromarray(dataset.pixels(np.array([rows[example.path]]))[0]).save(content, "PNG")
        return content.getvalue()

    return write_tfds(name, dataset.with_splits(assigned), png, folder)
