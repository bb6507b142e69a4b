"""Patient ids: when two that are equal name one person.

Within a collection they always do. But many collections count their patients from 1, so between
collections such counters name different people, while longer ids are taken at their word.
"""

import collections
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from jaxcovid.data.manifest import Example

NUMBER = re.compile(r"[0-9]{1,5}")
COUNTER = re.compile(r"(?:(?:p|pt|pat|patient|s|sub|subject|case|id)[ _#-]?)?[0-9]{1,5}", re.I)
# What outputs show in place of a DICOM file's own id.
DICOM_NAME = re.compile(r"dicom-[0-9]+")


def number_for(dicom_id: str) -> int:
    """What stands for a DICOM file's id: 0 for none, a counter's own number, or a digest."""
    if not dicom_id or COUNTER.fullmatch(dicom_id):
        return int("".join(filter(str.isdigit, dicom_id)) or 0)
    return int.from_bytes(hashlib.sha256(dicom_id.encode()).digest()[:8]) | 1 << 63


def identify(
    examples: Sequence[Example], numbers: np.ndarray, origins: Sequence[str], warnings: list[str]
) -> list[Example]:
    """The examples with one id for each person.

    Args:
        numbers: `number_for` each file's DICOM id, which serves where no other is given.
        origins: The collection that each example came in.
    """
    dicom = [str(number or "") for number in numbers.tolist()]
    places = collections.defaultdict(list)
    for row, origin in enumerate(origins):
        places[origin].append(row)
    for rows in places.values():
        counts = collections.Counter(dicom[row] for row in rows if dicom[row])
        if len(counts) == 1 and counts.total() > 1:
            warnings.append(
                "All DICOM files of a collection carry one patient id, which is taken for a "
                "placeholder."
            )
            for row in rows:
                dicom[row] = ""
    ids = [example.patient or own for example, own in zip(examples, dicom, strict=True)]
    ids = _apart_by_collection(ids, [example.source for example in examples], origins, warnings)
    hidden = dict.fromkeys(i for i, e in zip(ids, examples, strict=True) if i and not e.patient)
    names = {own: f"dicom-{number}" for number, own in enumerate(hidden, 1)}
    return [e._replace(patient=names.get(i, i)) for e, i in zip(examples, ids, strict=True)]


def among_trained(
    examples: Sequence[Example],
    trained: Sequence[Example],
    copied: np.ndarray,
    roots: Sequence[str],
    warnings: list[str],
) -> np.ndarray:
    """For each example, whether its patient is among the trained ones.

    Args:
        copied: Whether each example is a copy of a trained image.
        roots: The folders of the examples' collections.
    """
    by_source = collections.defaultdict(list)
    for example in trained:
        by_source[example.source].append(example)
    found, coincide = np.zeros(len(examples), bool), np.zeros(len(examples), bool)
    for source, theirs in by_source.items():
        ids = {_bare(example) for example in theirs} - {""}
        related = _related_sources(examples, theirs, copied, roots)
        for row, example in enumerate(examples):
            if (own := _bare(example)) in ids:
                local = COUNTER if source and example.source else NUMBER
                same = example.source in related or not local.fullmatch(own)
                (found if same else coincide)[row] = True
    if count := int((coincide & ~found).sum()):
        warnings.append(
            f"{count:,} images have a patient number that the training data also uses. They come "
            "from another collection, so they are taken for other people. If they are the same, "
            "put this collection's label file beside the training data's."
        )
    return found


def _apart_by_collection(
    ids: list[str], sources: list[str], origins: Sequence[str], warnings: list[str]
) -> list[str]:
    homes: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for own, source, origin in zip(ids, sources, origins, strict=True):
        homes[own].setdefault(origin, source)
    shared = {own for own, home in homes.items() if own and len(set(home.values())) > 1}
    counters = set(filter(COUNTER.fullmatch, shared))
    if counters:
        warnings.append(
            f"{len(counters):,} patient numbers occur in several collections, and are taken for "
            "different people. If they are the same, list their images in one label file."
        )
    if others := shared - counters:
        warnings.append(
            f"{len(others):,} patient ids occur in several collections, and each is taken for one "
            "person. If they are different people, make the ids differ."
        )
    return [
        f"{homes[own][origin]}/{own}" if own in counters else own
        for own, origin in zip(ids, origins, strict=True)
    ]


def _related_sources(
    examples: Sequence[Example], theirs: list[Example], copied: np.ndarray, roots: Sequence[str]
) -> set[str]:
    """The examples' sources that are the collection of `theirs`: by name, place or shared rows."""
    source, rows = theirs[0].source, {(PurePath(e.path).name, _bare(e)) for e in theirs}
    common = os.path.dirname(os.path.commonprefix([example.path for example in theirs]))  # noqa: RUF071
    above = tuple(f"{root}/" for root in roots if f"{common}/".startswith(f"{root}/"))
    apart = tuple(f"{root}/" for root in roots if f"{root}/" not in above)
    inside = (f"{common}/", *above) if common.strip("/") else above
    return {
        example.source
        for example, is_copy in zip(examples, copied, strict=True)
        if (source and example.source == source)
        or example.path.startswith(inside)
        or (above and not example.path.startswith(apart))  # a label file there lists it
        or (is_copy and (PurePath(example.path).name, _bare(example)) in rows)
    }


def _bare(example: Example) -> str:
    return example.patient.removeprefix(f"{example.source}/")
