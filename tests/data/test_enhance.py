import itertools
import math

import jax
import numpy as np
import pytest
from scipy import ndimage

from jaxcovid import settings
from jaxcovid.data.augment import augment
from jaxcovid.data.enhance import enhance
from tests.helpers import chest

IMAGES = np.stack([chest(0, 60), chest(1, 60) // 2])[:, :, :50]


def fuzzy_colour(image):
    u, total = np.arctanh((image - 127.5) / 128), 0
    y, x = np.meshgrid(*(np.linspace(0, 1, size) for size in image.shape), indexing="ij")
    for i, j in itertools.product(range(3), repeat=2):
        w = (
            math.comb(2, i)
            * y**i
            * (1 - y) ** (2 - i)
            * math.comb(2, j)
            * x**j
            * (1 - x) ** (2 - j)
        )
        mu = np.average(u, weights=w)
        total += w * np.sqrt(0.35 / np.average((u - mu) ** 2, weights=w)) * (u - mu)
    return np.tanh(total) * 128 + 127.5


def stacked(image):
    return np.minimum(255, np.abs(1.5 * (image + fuzzy_colour(image)) / 2 - 80))


def hybrid_contrast(image):
    low, high = np.quantile(image, [0.01, 0.99], method="inverted_cdf")
    parts = [
        image + ndimage.white_tophat(image, 11) - ndimage.black_tophat(image, 11),
        (image - low) * 255 / (high - low),
        2 * image - ndimage.gaussian_filter(image, 2, mode="nearest"),
    ]
    return np.clip(parts, 0, 255).mean(0)


def binarise(image):
    def spread_within(level):
        return sum(part.size * part.var() for part in (image[image <= level], image[image > level]))

    return 255 * (image > min(np.unique(image)[:-1], key=spread_within))


@pytest.mark.parametrize("definition", [fuzzy_colour, stacked, hybrid_contrast, binarise])
def test_enhancements_follow_their_definitions(definition):
    ours = jax.jit(enhance, static_argnums=1)(IMAGES, (definition.__name__,))
    expected = [definition(image.astype(np.float64)) for image in IMAGES]
    np.testing.assert_allclose(ours, expected, atol=0.51)


def test_augmentation():
    image = chest(0, 40)
    batch, keys = np.stack([image] * 64), jax.random.split(jax.random.key(0), 64)
    turned = augment(batch, keys, settings.Augment(mirror=True, quarter_turns=True))
    symmetries = {np.rot90(side, k).tobytes() for side in (image, image.T) for k in range(4)}
    assert {np.asarray(one, np.uint8).tobytes() for one in turned} == symmetries
    rotated = augment(batch[:1], keys[:1], settings.Augment(rotate=15))[0]
    options = {"reshape": False, "order": 1, "mode": "nearest"}
    errors = [
        np.abs(ndimage.rotate(image * 1.0, angle, **options) - rotated).mean()
        for angle in np.arange(-15, 15, 0.05)
    ]
    assert min(errors) < 0.2 < np.abs(image - rotated).mean()
