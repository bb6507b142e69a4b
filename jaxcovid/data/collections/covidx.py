"""COVIDx lists: rows of `patient file label [source]`, where the patient may hold spaces."""

from pathlib import Path

from jaxcovid.data.collections.listed import Locator, split_in_name
from jaxcovid.data.io import files, images, tables
from jaxcovid.data.manifest import Collection, Example
from jaxcovid.errors import InputError


def is_list(path: Path) -> bool:
    if path.suffix.lower() != ".txt":
        return False
    lines = [
        line.split() for line in files.read_bytes(path, 4096).splitlines()[:20] if line.strip()
    ]
    parsed = [_parse([word.decode(errors="replace") for word in line]) for line in lines]
    return 2 * sum(row is not None for row in parsed) > len(parsed)


def read_list(path: Path, locator: Locator) -> Collection:
    split, examples = split_in_name(path), []
    for number, line in enumerate(tables.read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        row = _parse(line.split())
        if row is None:
            raise InputError(
                f"{path}, line {number}: expected 'patient file label [source]', not {line!r}."
            )
        examples.append(row._replace(path=locator.find(row.path, split), split=split))
    return Collection(examples)


def _parse(words: list[str]) -> Example | None:
    # From the right, since the label and the source are single words.
    for position in (len(words) - 2, len(words) - 3):
        if position > 0 and Path(words[position]).suffix.lower() in images.SUFFIXES:
            name, label, *source = words[position:]
            return Example(name, label, " ".join(words[:position]), "".join(source))
    return None
