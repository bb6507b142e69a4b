"""From a DATA argument to labelled paths. No image is decoded here."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from jaxcovid.data.classes import is_familiar
from jaxcovid.data.collections import covidx, kaggle, label_table
from jaxcovid.data.collections.folders import read_tree
from jaxcovid.data.collections.listed import Locator, split_in_name
from jaxcovid.data.io import files, tables
from jaxcovid.data.io.images import looks_like_image
from jaxcovid.data.manifest import Collection, Example, LeftOut
from jaxcovid.errors import InputError

KAGGLE_PREFIX = "kaggle:"
COMPRESSED_TABLE = (".csv.gz", ".tsv.gz", ".csv.zip")


def read_collection(data: str | Path) -> Collection:
    """Read a folder, a zip, a label file, `tfds:NAME` or `kaggle:OWNER/NAME`."""
    data = str(data)
    if data.startswith(files.TFDS_PREFIX):
        from jaxcovid.data.collections.tfds import read_tfds

        collection = read_tfds(data)
    elif data.startswith(KAGGLE_PREFIX):
        collection = _read_folder(kaggle.download(data.removeprefix(KAGGLE_PREFIX)))
    else:
        collection = _read_path(Path(data).expanduser().resolve())
    if not collection.examples:
        raise InputError(
            f"{data} holds no labelled images. Put each class in a folder of its own "
            "(DATA/COVID/1.png), or give a CSV with the columns path,label."
        )
    collection.examples = [
        Example(e.path, *map(tables.composed, e[1:])) for e in collection.examples
    ]
    return collection


def _read_path(path: Path) -> Collection:
    if files.is_folder(path):
        return _read_folder(path)
    if not files.exists(str(path)):
        raise InputError(f"{path} does not exist.")
    if path.name.lower().endswith(COMPRESSED_TABLE):
        raise InputError(f"{path} is compressed. Unpack it first.")
    if path.suffix.lower() in tables.SUFFIXES or label_table.is_label_table(path):
        return label_table.read_label_table(path, Locator(path.parent))
    if path.suffix.lower() == ".txt":
        return covidx.read_list(path, Locator(path.parent))
    raise InputError(f"{path} is not a folder, a zip or a label file (.csv, .xlsx, .txt).")


def _read_folder(root: Path) -> Collection:
    listing = files.listing(root)
    label_files = _label_files(root, listing)
    if not label_files:
        folders = {part for name in listing.files for part in name.split("/")[:-1]}
        if not any(map(is_familiar, folders or [root.name])):
            _refuse_unread_tables(root, listing)
        return read_tree(root, listing)
    splits = [split_in_name(path) for path in label_files]
    if len(splits) > 1 and (not all(splits) or len(set(splits)) < len(splits)):
        names = ", ".join(path.name for path in label_files)
        raise InputError(f"{root} holds several label files ({names}). Name the ones to use.")
    whole, locator = Collection(), Locator(label_files[0].parent)
    for path in label_files:
        reader = covidx.read_list if covidx.is_list(path) else label_table.read_label_table
        part = reader(path, locator)
        whole.examples += part.examples
        whole.take_from(part)
    listed = {item[0] for item in (*whole.examples, *whole.left_out)}
    unlisted = sorted({f"{root}/{name}" for name in listing.files} - listed)
    whole.left_out += [LeftOut(p, "not in the label file") for p in unlisted if looks_like_image(p)]
    return whole


def _label_files(root: Path, listing: files.Listing) -> list[Path]:
    for here in _top_levels(root, listing):
        if found := [p for p in here if covidx.is_list(p) or label_table.is_label_table(p)]:
            return found
    return []


def _refuse_unread_tables(root: Path, listing: files.Listing) -> None:
    """Beside folders that are no known classes, a table probably holds the labels."""
    for path in itertools.chain.from_iterable(_top_levels(root, listing)):
        name = path.name.lower()
        if name.endswith(COMPRESSED_TABLE):
            cause = f"{path} is compressed, and may hold the labels: unpack it."
        elif name.endswith(tables.SUFFIXES) and ".metadata." not in name:
            rows = tables.read_rows(path)
            if rows and rows[0].cells[:2] == ["path", "prediction"]:  # what `predict` writes
                continue
            cause = label_table.describe_unreadable(path, rows)
        else:
            continue
        raise InputError(
            f"{cause} Folder names do not stand in for a table. Give one with a path and one label "
            "for each image, or move this one away if the folders are the classes."
        )


def _top_levels(root: Path, listing: files.Listing) -> Iterator[list[Path]]:
    """The files at the top of a folder, then of each single folder that wraps its content."""
    prefix = ""
    while True:
        below = [name.removeprefix(prefix) for name in listing.files if name.startswith(prefix)]
        yield [root / prefix / name for name in below if "/" not in name]
        folders = {name.split("/")[0] for name in below if "/" in name}
        if len(folders) != 1:
            return
        prefix += f"{folders.pop()}/"
