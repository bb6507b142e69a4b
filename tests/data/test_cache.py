import errno
import os

import numpy as np
import pytest

from jaxcovid import InputError, storage
from jaxcovid.data import cache, images
from jaxcovid.data.pixels import PixelCache
from tests.helpers import picture, save

ROW = np.dtype([("values", np.float32, 250)])


def fill(numbers):
    store = cache.Store("test", ROW)
    store.add((key(number), (np.full(250, number),)) for number in numbers)
    return store


def key(number):
    return cache.content_key(bytes([number]))


def test_a_file_is_decoded_once_and_never_served_stale(own_cache, tmp_path, monkeypatch):
    decoded, decode = [], images.decode
    monkeypatch.setattr(
        images, "decode", lambda *arguments: decoded.append(1) or decode(*arguments)
    )

    def pixels():
        pixel_cache = PixelCache(48)
        return pixel_cache.take([pixel_cache.scan([str(path)])[0]["key"].tobytes()])[0]

    path = save(tmp_path / "x.bmp", picture(0))
    np.testing.assert_array_equal([pixels(), pixels()], [picture(0)] * 2)
    assert len(decoded) == 1
    before = path.stat()
    os.utime(save(path, picture(1)), ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(pixels(), picture(1))


def test_the_limit_evicts_the_oldest_and_spares_readers(own_cache, monkeypatch):
    monkeypatch.setattr(cache, "SEGMENT_BYTES", 4000)
    monkeypatch.setenv("JAXCOVID_CACHE_GB", "1e-5")
    store = fill(range(40))
    assert sum(path.stat().st_size for path in own_cache.rglob("*.rows")) <= 10_000
    assert store.take([key(39), key(0)], "values")[:, 0].tolist() == [39, 0]
    later = cache.Store("test", ROW)
    assert (key(0) in later, key(39) in later) == (False, True)


def test_a_full_disk_or_a_cut_file_leaves_nothing_to_trust(own_cache, monkeypatch):
    fill(range(4))
    (segment,) = own_cache.rglob("*.rows")
    os.truncate(segment, 3 * (ROW.itemsize + cache.KEY_BYTES))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        fill(range(4, 8))
    assert list(own_cache.rglob("*.rows")) == [segment]
    assert not any(key(number) in cache.Store("test", ROW) for number in range(8))


def test_clearing_spares_other_files(own_cache, call):
    fill(range(4))
    (own_cache / "mine.txt").write_text("keep")
    assert call("cache", "--clear")[0] == 0
    assert (storage.cache_bytes(), [path.name for path in own_cache.iterdir()]) == (0, ["mine.txt"])
