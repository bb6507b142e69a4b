"""What the readers of label files share: finding the images that a file names."""

import collections
import functools
import os
import re
from pathlib import Path

from jaxcovid.data.collections.folders import MASK_FOLDERS
from jaxcovid.data.io import files
from jaxcovid.data.io.tables import column_key, composed
from jaxcovid.data.manifest import split_named
from jaxcovid.errors import InputError


def split_in_name(path: Path) -> str:
    """The split that a name such as `test_COVIDx9A.txt` gives, or ""."""
    splits = {split_named(word) for word in re.split(r"[\W_]+", path.stem)} - {""}
    return splits.pop() if len(splits) == 1 else ""


class Locator:
    """Finds listed files relative to a folder, or else by name below it, in any letter case."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, name: str, split: str = "") -> str:
        """The file's path. That of a missing one is returned too, to be named when it is read."""
        if name.startswith(files.TFDS_PREFIX):
            return name
        direct = os.path.normpath(self.root / name.replace("\\", "/"))
        if files.exists(direct):
            return direct
        wanted = _folded(name.replace("\\", "/")).removeprefix("./")
        found = [
            path
            for path in self._by_name.get(wanted.rsplit("/", 1)[-1], [])
            # Either may be the longer: a bare name, or a full path from another machine.
            if f"/{_folded(path)}".endswith(f"/{wanted}") or wanted.endswith(f"/{_folded(path)}")
        ]
        found = [path for path in found if split in map(split_named, path.split("/")[:-1])] or found
        if len(found) > 1:
            raise InputError(f"{name} could be {found[0]} or {found[1]}. List it with its folder.")
        return f"{self.root}/{found[0]}" if found else direct

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        # The root may lie inside an archive.
        top = next(path for path in (self.root, *self.root.parents) if files.is_folder(path))
        prefix = "".join(f"{part}/" for part in self.root.relative_to(top).parts)
        index = collections.defaultdict(list)
        for name in files.listing(top).files:
            *folders, last = name.split("/")
            if name.startswith(prefix) and not MASK_FOLDERS & set(map(column_key, folders)):
                index[_folded(last)].append(name.removeprefix(prefix))
        return index


def _folded(name: str) -> str:
    return composed(name.casefold())
