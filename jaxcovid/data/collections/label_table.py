"""Tables of `path,label[,patient][,source][,split]`, and Cohen's `metadata.csv`."""

import re
from pathlib import Path

from jaxcovid.data.collections.listed import Locator, split_in_name
from jaxcovid.data.io import tables
from jaxcovid.data.manifest import Collection, Example, LeftOut, split_named
from jaxcovid.errors import InputError

HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "imagename"),
    "label": ("label", "class", "classname", "finding", "diagnosis", "category"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "source": ("source", "hospital", "site"),
    "split": ("split", "subset", "set"),
}
COHEN_HEADINGS = ("patientid", "finding", "view", "modality", "folder", "filename")
# Before its findings became paths such as Pneumonia/Viral/SARS, the collection named the cause.
COHEN_PNEUMONIAS = re.compile(
    r"pneumonia|pneumocystis|pneumococc|sars|mers|strepto|klebsiella|legionella|chlamydophila|e\.coli|mycoplasma|varicella"
    r"|influenza|bacterial|lipoid|nocardia|mrsa",
    re.IGNORECASE,
)
# Cells that say that there is no value. As patients, they would all be one person.
BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
REQUIRED = (HEADINGS["path"], HEADINGS["label"])


def is_label_table(path: Path) -> bool:
    if path.suffix.lower() not in (*tables.SUFFIXES, ".txt"):
        return False
    try:
        return tables.find_header(tables.read_rows(path), REQUIRED, path) is not None
    except InputError:
        # A damaged table may be the one with the labels, which must not go unnoticed.
        if path.suffix.lower() == ".txt" or ".metadata." in path.name.lower():
            return False
        raise


def read_label_table(path: Path, locator: Locator) -> Collection:
    rows = tables.read_rows(path)
    start = tables.find_header(rows, REQUIRED, path)
    if start is None:
        raise InputError(describe_unreadable(path, rows))
    header = rows[start]
    columns = {key: tables.find_column(header, names, path) for key, names in HEADINGS.items()}
    cohen = {key: tables.find_column(header, [key], path) for key in COHEN_HEADINGS}
    is_cohen, own_labels = None not in cohen.values(), columns["label"] != cohen["finding"]
    keys = enumerate(map(tables.column_key, header.cells))
    others = {column: key for column, key in keys if key and column not in columns.values()}
    collection = Collection()
    for row in rows[start + 1 :]:
        if row.cells == header.cells:
            continue
        if any(row.cells[len(header.cells) :]):
            raise InputError(
                f"{path}, line {row.line}: more cells than headings. Quote cells that hold commas."
            )
        example = Example(**{key: row.get(column) for key, column in columns.items()})
        split = split_named(example.split) if columns["split"] is not None else split_in_name(path)
        if example.split and not split:
            raise InputError(
                f"{path}, line {row.line}: split {example.split!r} is not train, validation or test."
            )
        reason = ""
        if is_cohen:
            cells = {key: row.get(column) for key, column in cohen.items()}
            example, reason = _from_cohen(example, cells, own_labels)
        elif not example.path or example.label.lower() in BLANKS:
            missing = "label" if example.path else "path"
            raise InputError(
                f"{path}, line {row.line}: no {missing}. Fill it in or remove the row."
            )
        if reason:
            collection.left_out.append(LeftOut(f"{locator.root}/{example.path}", reason))
            continue
        patient = known_patient(example.patient)
        found_at = locator.find(example.path, split)
        collection.examples.append(example._replace(path=found_at, patient=patient, split=split))
        for column, heading in others.items():
            collection.notes.setdefault(heading, {})[found_at] = row.get(column)
    return collection


def known_patient(cell: str) -> str:
    return "" if cell.lower() in {*BLANKS, "unknown", "none"} else cell


def describe_unreadable(path: Path, rows: list[tables.Row]) -> str:
    found = (
        ", ".join(max(rows[: tables.MAX_TITLE_ROWS], key=lambda r: len(r.cells)).cells)
        if rows
        else ""
    )
    return f"{path} needs a header with the columns path and label. It has: {found or 'nothing'}."


def _from_cohen(example: Example, cells: dict[str, str], own_labels: bool) -> tuple[Example, str]:
    """The example with its class, and the reason to leave it out, if there is one."""
    finding = example.label
    example = example._replace(path="/".join(filter(None, (cells["folder"], example.path))))
    if tables.column_key(cells["modality"]) not in ("xray", ""):
        return example, "not an X-ray"
    if not cells["view"].upper().startswith(("PA", "AP")):
        return example, "not a frontal view"
    if finding.lower() in {*BLANKS, "todo", "unknown"}:
        return example, "no known finding"
    if own_labels:
        return example, ""
    if "covid-19" in re.split(r"\s*[/,]\s*", finding.lower()):
        return example._replace(label="COVID-19"), ""
    return example._replace(label="Pneumonia" if COHEN_PNEUMONIAS.match(finding) else finding), ""
