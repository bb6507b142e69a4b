"""Sets that TFDS prepared in its default format. `export` is tested with the main job."""

import struct

import numpy as np
import tensorflow_datasets as tfds

from jaxcovid.data import read_collection, read_image
from tests.helpers import picture, save


def test_tfrecord_files_with_other_feature_names(tmp_path, monkeypatch):
    features = tfds.features.FeaturesDict(
        {"scan": tfds.features.Image(), "finding": tfds.features.ClassLabel(names=["well", "ill"])}
    )
    folder = tmp_path / "theirs" / "1.0.0"
    folder.mkdir(parents=True)
    with (folder / "theirs-train.tfrecord-00000-of-00001").open("wb") as file:
        for seed, label in enumerate((1, 0, -1)):
            image = save(tmp_path / "x.png", picture(seed))
            record = features.serialize_example({"scan": image, "finding": label})
            file.write(struct.pack("<QI", len(record), 0) + record + bytes(4))
    splits = [tfds.core.SplitInfo("train", shard_lengths=[3], num_bytes=0)]
    tfds.folder_dataset.write_metadata(
        data_dir=folder, features=features, split_infos=splits, check_data=False
    )
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    collection = read_collection("tfds:theirs")
    assert [example.label for example in collection.examples] == ["ill", "well"]
    assert [reason for _, reason in collection.left_out] == ["no label"]
    np.testing.assert_array_equal(read_image(collection.examples[1].path, 48), picture(1))
