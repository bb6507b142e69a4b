import numpy as np
from PIL import Image

import jaxcovid
from jaxcovid.inference.gradcam import ENSEMBLE
from jaxcovid.report import pictures
from tests.helpers import TINY, save


def with_lesion(seed, present):
    rng = np.random.default_rng(seed)
    image, (top, left) = rng.integers(40, 120, (48, 48), np.uint8), rng.integers(4, 34, 2)
    image[top : top + 10, left : left + 10] += np.uint8(120 * present)
    return image, top, left


def test_maps_find_a_planted_lesion(tmp_path, call):
    for seed in range(120):
        save(
            tmp_path / "data" / ("clear", "lesion")[seed % 2] / f"{seed}.png",
            with_lesion(seed, seed % 2)[0],
        )
    metrics = jaxcovid.train(
        tmp_path / "data", tmp_path / "run", TINY, overrides={"head.grid": 0, "train.epochs": 12}
    )
    assert metrics.accuracy > 0.9
    cases = [with_lesion(seed, True) for seed in range(200, 208)]
    maps = jaxcovid.load(tmp_path / "run").explain([image for image, _, _ in cases])
    assert set(maps) == {ENSEMBLE, "mobile", "plain"}
    for heat, (_, top, left) in zip(maps[ENSEMBLE], cases, strict=True):
        row, column = np.unravel_index(heat.argmax(), heat.shape)
        assert -2 <= row - top < 12
        assert -2 <= column - left < 12

    paths = [save(tmp_path / folder / "x.png", cases[0][0]) for folder in "ab"]
    assert call("predict", tmp_path / "run", *paths, "--cam", tmp_path / "cam")[0] == 0
    assert [
        Image.open(path).width // pictures.TILE for path in (tmp_path / "cam").glob("*.png")
    ] == [4, 4]


def test_a_map_with_no_evidence_says_so(monkeypatch):
    written = []
    monkeypatch.setattr(pictures, "_write", lambda *arguments: written.append(arguments[-1]))
    pictures.cam_strip(np.zeros((8, 8), np.uint8), {"a": np.zeros((8, 8)), "b": np.eye(8)}, "x")
    assert written.count(pictures.NO_EVIDENCE) == 1
