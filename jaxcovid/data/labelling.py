"""Several collections as one, with their classes mapped and matched."""

import collections
from collections.abc import Sequence
from pathlib import Path

from jaxcovid import settings
from jaxcovid.data import classes
from jaxcovid.data.collections import read_collection
from jaxcovid.data.io.tables import composed
from jaxcovid.data.manifest import Collection, LeftOut, split_named
from jaxcovid.errors import InputError
from jaxcovid.runtime.progress import log


def read_labelled(
    data: Sequence[str | Path], spec: settings.Data, known: Sequence[str] | None = None
) -> Collection:
    """Read each DATA argument and name its classes as the first does, or as `known` does.

    With `known`, a model's classes, every class must end up as one of them.
    """
    if not data:
        raise InputError("Name at least one folder, zip or label file of images.")
    parts = [read_collection(item) for item in data]
    if known is None:
        _refuse_unused_keys(parts, spec)
    whole, names = Collection(), list(known or ())
    for item, source, part in zip(data, _source_names(data), parts, strict=True):
        labels = sorted({example.label for example in part.examples})
        classes.refuse_joined_findings(labels, spec.classes, str(item))
        targets = _map(labels, spec, known)
        own = sorted(set(targets.values()) - {classes.DROP})
        classes.refuse_near_twins(own, str(item))
        matched = _match(own, names, str(item), spec, known is not None) if names else {}
        names += [name for name in own if name not in matched]
        whole.take_from(part)
        for example in part.examples:
            target = targets[example.label]
            if target == classes.DROP:
                whole.left_out.append(LeftOut(example.path, f"class {example.label} is dropped"))
            else:
                label = matched.get(target, target)
                whole.examples.append(
                    example._replace(label=label, source=example.source or source)
                )
        whole.origins += [str(collection_folder(item))] * (len(whole.examples) - len(whole.origins))
    if not whole.examples:
        raise InputError("The class mapping drops every image.")
    return whole


def collection_folder(item: str | Path) -> Path:
    """The folder that a DATA argument belongs to, which its sibling splits share."""
    root = _root(item)
    return root.parent if split_named(root.name) else root


def rest_name(positive: str) -> str:
    return f"non-{positive}"


def _map(labels: list[str], spec: settings.Data, known: Sequence[str] | None) -> dict[str, str]:
    targets = {}
    for label in labels:
        key = classes.mapping_key(label, spec.classes)
        # A model's own class names mean themselves, whatever its recipe did with other names.
        if key == classes.OTHERS and known and classes.mapping_key(label, dict.fromkeys(known, "")):
            key = None
        target = label if key is None else composed(spec.classes[key])
        if spec.against_rest and target != classes.DROP:
            same = classes.meaning(target) == classes.meaning(spec.against_rest)
            target = spec.against_rest if same else rest_name(spec.against_rest)
        targets[label] = target
    # With no class of that meaning, an unfamiliar one such as "positive" may well be it.
    if spec.against_rest and spec.against_rest not in targets.values():
        for label in labels:
            if not classes.is_familiar(label) and classes.mapping_key(label, spec.classes) is None:
                raise InputError(
                    f"No class is named {spec.against_rest!r}, and {label!r} is not a known name. "
                    f"Say what it is: {classes.how_to_map(label, spec.against_rest)} or "
                    f"{classes.how_to_map(label, rest_name(spec.against_rest))}."
                )
    return targets


def _match(
    own: list[str], names: list[str], where: str, spec: settings.Data, closed: bool
) -> dict[str, str]:
    # A class that the user mapped to a new name, or to itself, is meant to stand apart.
    asked = {*spec.classes.values(), spec.against_rest, rest_name(spec.against_rest)}
    apart = set() if closed else asked - set(names)
    matched = classes.match([name for name in own if name not in apart], names)
    for name in sorted(set(own) - apart):
        if name in matched:
            if matched[name] != name:
                log.info("Class %r of %s is matched to %r.", name, where, matched[name])
            continue
        # A collection may bring a class that the others lack, if there is no doubt what it is.
        unpaired = [other for other in classes.related(name, names) if other not in own]
        if closed or unpaired or not classes.is_familiar(name):
            guess = (classes.related(name, names) or ["CLASS"])[0]
            keep = "" if closed else f", keep it apart with {classes.how_to_map(name, name)}"
            raise InputError(
                f"Class {name!r} of {where} is not clearly one of: {', '.join(names)}. Map it with "
                f"{classes.how_to_map(name, guess)}{keep}, or leave it out with "
                f"{classes.how_to_map(name, classes.DROP)}."
            )
    return matched


def _refuse_unused_keys(parts: list[Collection], spec: settings.Data) -> None:
    labels = sorted({example.label for part in parts for example in part.examples})
    used = {classes.mapping_key(label, spec.classes) for label in labels}
    if unused := set(spec.classes) - used - {classes.OTHERS}:
        raise InputError(
            f"The class mapping names {min(unused)!r}, which the data does not have. "
            f"Its classes: {', '.join(labels)}."
        )


def _source_names(data: Sequence[str | Path]) -> list[str]:
    """A name for each argument's images, where several are given and they name no source."""
    roots = [_root(item) for item in data]
    counts = collections.Counter(root.name for root in set(roots))
    if len(set(roots)) == 1:
        return [""] * len(data)
    return [
        root.name if counts[root.name] == 1 else f"{root.parent.name}/{root.name}" for root in roots
    ]


def _root(item: str | Path) -> Path:
    path = Path(item).expanduser().resolve()
    # Label files in one folder, such as train.txt and test.txt, are one collection.
    return path.parent if path.is_file() and path.suffix.lower() != ".zip" else path
