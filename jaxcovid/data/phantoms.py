"""Synthetic chest-like images for the demo and the tests. They are drawings, not radiographs."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from jaxcovid.runtime import storage, threads

CLASSES = ("synthetic-clear", "synthetic-focal", "synthetic-patchy")


def draw_phantom(kind: str, seed: int, size: int = 224) -> np.ndarray:
    """A chest with clear lungs, one dense patch, or faint patches at the edges of both lungs.

    Anatomy and exposure vary in the same way in every class, so only the lungs tell them apart.
    """
    rng = np.random.default_rng([seed, CLASSES.index(kind)])
    vary = rng.uniform
    y, x = (np.indices((size, size), np.float32) / (size - 1) * 2 - 1) * vary(0.9, 1.1)
    tilt = vary(-0.08, 0.08)
    x, y = x + tilt * y + vary(-0.07, 0.07), y - tilt * x + vary(-0.07, 0.07)

    def oval(at_x: float, at_y: float, wide: float, tall: float, edge: float) -> np.ndarray:
        return (1 + np.tanh((1 - np.hypot((x - at_x) / wide, (y - at_y) / tall)) / edge)) / 2

    def texture(cells: int) -> np.ndarray:
        coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
        return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))

    body = np.maximum(oval(0, 0.25, vary(0.82, 0.95), 1.25, 0.04), oval(0, -0.72, 1.3, 0.22, 0.2))
    wide, tall = vary(0.28, 0.33), vary(0.66, 0.76)
    lungs = oval(-0.39, 0.02, wide, tall, 0.1) + oval(0.39, 0.02, wide, tall, 0.1)
    lungs *= 1 - oval(0.14, 0.32, vary(0.26, 0.36), 0.3, 0.1)  # the heart
    for side in (-1, 1):
        lungs *= 1 - oval(side * 0.38, vary(0.86, 0.98), 0.5, 0.42, 0.05)  # the diaphragm
    ribs = np.sin((y - vary(0.4, 0.7) * (np.abs(x) - 0.25) ** 2) * vary(30, 38) + vary(0, 7))
    spine = oval(0, 0, 0.07, 2, 0.3) * (1 + 0.2 * np.sin(y * 50))
    opacity = np.zeros_like(x)
    if kind == "synthetic-focal":
        centre = rng.choice([-1, 1]) * vary(0.34, 0.48), vary(-0.35, 0.25)
        opacity = vary(0.5, 0.85) * oval(*centre, vary(0.12, 0.2), vary(0.12, 0.22), 0.35)
    elif kind == "synthetic-patchy":
        for side in (-1, 1) * 3:
            patch = oval(side * vary(0.5, 0.64), vary(-0.3, 0.45), 0.11, 0.15, 0.6)
            opacity = np.maximum(opacity, vary(0.3, 0.55) * patch * (1 + 0.4 * texture(40)))
    air = lungs * (1 - opacity) * (0.44 + 0.025 * texture(48) - 0.08 * np.maximum(ribs, 0))
    image = body * (0.66 + 0.14 * spine + 0.08 * y + 0.025 * texture(12)) - air + 0.03
    image = np.clip(image + 0.03 * texture(32) + rng.normal(0, 0.012, x.shape), 0, 1)
    picture = Image.fromarray((255 * image ** vary(0.8, 1.25)).astype(np.uint8))
    # In one fixed place, the label would add to what these images have in common.
    corner = vary(0, 0.7) * size, vary(0, 0.08) * size
    ImageDraw.Draw(picture).text(corner, "SYNTHETIC", fill=255, font_size=max(size // 24, 4))
    return np.asarray(picture)


def write_phantoms(folder: Path, per_class: int, size: int = 224, seed: int = 0) -> Path:
    """Draw a folder of each class, and return the folder that holds them."""

    def write(job: tuple[str, int]) -> None:
        kind, number = job
        with storage.replacing(folder / kind / f"{kind}-{number:04}.png") as draft:
            Image.fromarray(draw_phantom(kind, seed + number, size)).save(draft, compress_level=1)

    jobs = [(kind, number) for kind in CLASSES for number in range(per_class)]
    list(threads.map_ahead(write, jobs, threads.core_count()))
    return folder
