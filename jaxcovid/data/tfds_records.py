"""TensorFlow Datasets without TensorFlow: reading prepared sets, and preparing one from a collection.

An image's path is `tfds:NAME/SPLIT#INDEX`. Its stored bytes go through the one image reader.
"""

import functools
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.core.read_only_builder import builder_from_files
from tensorflow_datasets.proto import tf_example_pb2

from jaxcovid import threads
from jaxcovid.data import files
from jaxcovid.data.manifest import Collection, Example, LeftOut, split_named
from jaxcovid.errors import InputError

TFRECORD_HEADER = struct.Struct(
    "<QI"
)  # the length and its checksum; another checksum ends the record
_LOCK = threading.Lock()


def read_tfds(data: str) -> Collection:
    name = data.removeprefix(files.TFDS_PREFIX)
    builder = _builder(name)
    label_key = _keys(name)[1]
    classes = builder.info.features[label_key].names
    collection = Collection()
    for split in builder.info.splits:
        given = split_named(split) if len(builder.info.splits) > 1 else ""
        records = _records(name, split)
        for index in range(len(records)):
            fields, path = _parse(records[index]), f"{data}/{split}#{index}"
            label = fields[label_key].int64_list.value[0]
            if label < 0:
                collection.left_out.append(LeftOut(path, "no label"))
                continue
            patient, source = (_text(fields, key) for key in ("patient", "source"))
            collection.examples.append(Example(path, classes[label], patient, source, given))
    return collection


def read_record(path: str) -> bytes:
    place, index = path.removeprefix(files.TFDS_PREFIX).rsplit("#", 1)
    name, split = place.rsplit("/", 1)
    with _LOCK:
        return _parse(_records(name, split)[int(index)])[_keys(name)[0]].bytes_list.value[0]


def write_tfds(
    name: str, examples: Sequence[Example], images: Callable[[Example], bytes], folder: Path | None
) -> Path:
    """Prepare a data set in ArrayRecord files. `images(example)` gives an image's PNG bytes."""

    def generate(split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        def record(index: int) -> tuple[int, dict[str, Any]]:
            texts = {key: getattr(examples[index], key) for key in ("label", "patient", "source")}
            return index, {"image": images(examples[index]), **texts}

        own = (index for index, example in enumerate(examples) if example.split == split)
        return threads.ahead(record, own, threads.core_count())

    features = {
        "image": tfds.features.Image(shape=(None, None, 1), encoding_format="png"),
        "label": tfds.features.ClassLabel(names=sorted({example.label for example in examples})),
        "patient": tfds.features.Text(),
        "source": tfds.features.Text(),
    }

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[misc,call-arg]
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            return tfds.core.DatasetInfo(
                builder=self,
                description="Radiographs prepared by jaxcovid, for research and not diagnosis.",
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
            )

        def _split_generators(self, _: Any) -> Any:
            return {split: generate(split) for split in {example.split for example in examples}}

        def _generate_examples(self, split: str) -> Any:
            return generate(split)

    Builder.name = name
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # it would ask Google for a set of this name
    builder = Builder(data_dir=folder, file_format="array_record")
    target = Path(builder.data_dir)
    if target.is_dir() and not target.is_symlink() and not any(target.iterdir()):
        target.rmdir()  # TFDS would take it for a finished data set, and write nothing
    if os.path.lexists(target):
        raise InputError(f"{target} exists. Choose another name, or delete it.")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return target


@functools.cache
def _builder(name: str) -> Any:
    try:
        return builder_from_files(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise InputError(
            f"No prepared data set {name!r} was found. Prepare it with `tfds build` or "
            "`jaxcovid export`, and set TFDS_DATA_DIR if it is not in ~/tensorflow_datasets."
        ) from error


@functools.cache
def _keys(name: str) -> tuple[str, str]:
    """The names of the image and of the label."""
    info = _builder(name).info
    keys = []
    for kind in (tfds.features.Image, tfds.features.ClassLabel):
        found = [key for key, feature in info.features.items() if isinstance(feature, kind)]
        found = [key for key in found if key in (info.supervised_keys or ())] or found
        if len(found) != 1:
            raise InputError(f"{name} needs one {kind.__name__} feature, and has {len(found)}.")
        keys.append(found[0])
    return keys[0], keys[1]


@functools.cache
def _records(name: str, split: str) -> Any:
    builder = _builder(name)
    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
        return builder.as_data_source(
            split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
        )
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        return _TFRecords(builder.info.splits[split].filepaths)
    raise InputError(f"{name} is stored as {builder.info.file_format.value}: use array_record.")


class _TFRecords:
    """Random access to TFRecord files, which TFDS itself reads only through TensorFlow."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._places = []
        for path in paths:
            with open(path, "rb") as file:
                while header := file.read(TFRECORD_HEADER.size):
                    length = TFRECORD_HEADER.unpack(header)[0]
                    self._places.append((path, file.tell(), length))
                    file.seek(length + 4, 1)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:
        path, offset, length = self._places[index]
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(length)


def _parse(record: bytes) -> Any:
    return tf_example_pb2.Example.FromString(record).features.feature


def _text(fields: Any, key: str) -> str:
    values = [*fields[key].bytes_list.value, *fields[key].int64_list.value]
    return "".join(v.decode() if isinstance(v, bytes) else str(v) for v in values)
