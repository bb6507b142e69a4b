import numpy as np
import pytest

import jaxcovid
from tests.helpers import save


@pytest.mark.parametrize(
    ("sizes", "brighter", "strength"),
    [((90, 900), 18, "strong"), ((400, 400), 0, "none"), ((10, 100), 0, "unknown")],
)
def test_the_verdict_does_not_depend_on_the_sizes_of_the_classes(
    sizes, brighter, strength, tmp_path
):
    rng = np.random.default_rng(0)
    for name, size, shift in zip(("COVID", "Normal"), sizes, (brighter, 0), strict=True):
        for number in range(size):
            # Exposures 1.8 deviations apart give an AUROC of 0.90 at best.
            pixels = rng.integers(0, 60, (32, 32)) + rng.normal(90 + shift, 10)
            save(tmp_path / name / f"{number}.png", pixels.astype(np.uint8))
    shortcuts = jaxcovid.audit(tmp_path, overrides={"data.size": 32})["shortcuts"]
    assert shortcuts["strength"] == strength
    assert ("too few" in shortcuts["verdict"]) == (strength == "unknown")
    assert not brighter or shortcuts["thumbnail_auroc"] == pytest.approx(0.87, abs=0.1)
