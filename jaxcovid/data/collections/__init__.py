"""From a DATA argument to labelled paths. No image is decoded here."""

from pathlib import Path

from jaxcovid.data import files, tables
from jaxcovid.data.collections import covidx, label_table
from jaxcovid.data.collections.folders import read_tree
from jaxcovid.data.collections.listed import Locator, split_in_name
from jaxcovid.data.images import looks_like_image
from jaxcovid.data.manifest import Collection, LeftOut
from jaxcovid.errors import InputError

KAGGLE_PREFIX = "kaggle:"


def read_collection(data: str | Path) -> Collection:
    """Read a folder, a zip, a label file, `tfds:NAME` or `kaggle:OWNER/NAME`."""
    data = str(data)
    if data.startswith(files.TFDS_PREFIX):
        from jaxcovid.data.tfds_records import read_tfds

        collection = read_tfds(data)
    elif data.startswith(KAGGLE_PREFIX):
        collection = _read_folder(_download(data.removeprefix(KAGGLE_PREFIX)))
    else:
        collection = _read_path(Path(data).expanduser().resolve())
    if not collection.examples:
        raise InputError(
            f"{data} holds no labelled images. Put each class in a folder of its own "
            "(DATA/COVID/1.png), or give a CSV with the columns path,label."
        )
    return collection


def _read_path(path: Path) -> Collection:
    if files.is_folder(path):
        return _read_folder(path)
    if not files.exists(str(path)):
        raise InputError(f"{path} does not exist.")
    if path.suffix.lower() in tables.SUFFIXES or label_table.is_label_table(path):
        return label_table.read_label_table(path, Locator(path.parent))
    if path.suffix.lower() == ".txt":
        return covidx.read_list(path, Locator(path.parent))
    raise InputError(f"{path} is not a folder, a zip or a label file (.csv, .xlsx, .txt).")


def _read_folder(root: Path) -> Collection:
    listing = files.listing(root)
    label_files = _label_files(root, listing)
    if not label_files:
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
        whole.left_out += part.left_out
    listed = {item[0] for item in (*whole.examples, *whole.left_out)}
    unlisted = sorted({f"{root}/{name}" for name in listing.files} - listed)
    whole.left_out += [LeftOut(p, "not in the label file") for p in unlisted if looks_like_image(p)]
    return whole


def _label_files(root: Path, listing: files.Listing) -> list[Path]:
    """The label files at the top of a folder, or of the single folder that wraps its content."""
    prefix = ""
    while True:
        below = [name.removeprefix(prefix) for name in listing.files if name.startswith(prefix)]
        here = [root / prefix / name for name in below if "/" not in name]
        if found := [p for p in here if covidx.is_list(p) or label_table.is_label_table(p)]:
            return found
        folders = {name.split("/")[0] for name in below if "/" in name}
        if len(folders) != 1:
            return []
        prefix += f"{folders.pop()}/"


def _download(handle: str) -> Path:
    import contextlib
    import sys

    import kagglehub

    try:
        with contextlib.redirect_stdout(sys.stderr):
            return Path(kagglehub.dataset_download(handle))
    except (
        Exception
    ) as error:  # kagglehub passes on the errors of its transport and archive readers
        raise InputError(
            f"Could not fetch {handle} from Kaggle: {error}\nCheck the name (OWNER/NAME), the "
            "connection and your Kaggle credentials, or download the zip and name that."
        ) from error
