"""A trained model, and what it says of new images."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcovid import ops, progress, settings
from jaxcovid.backbones import Variables
from jaxcovid.data import images
from jaxcovid.data.pixels import for_each_file
from jaxcovid.errors import InputError, UnreadableError
from jaxcovid.evaluation import gradcam
from jaxcovid.models.ensemble import Ensemble
from jaxcovid.pipeline.fusing import Fuser
from jaxcovid.training import parallel

Image = str | Path | np.ndarray
TakePixels = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Predictions:
    """One row for each input, in order. As an array it is `probabilities`.

    Attributes:
        probabilities: Fused and calibrated, `[inputs, classes]`. NaN where there is an error.
        members: Each member's own, calibrated too.
        errors: Why an input could not be read, or "".
    """

    classes: list[str]
    probabilities: np.ndarray
    members: dict[str, np.ndarray]
    errors: list[str]

    @property
    def labels(self) -> list[str]:
        """The predicted class names, or "" where there is an error."""
        winners = zip(self.probabilities.argmax(1), self.errors, strict=True)
        return ["" if error else self.classes[winner] for winner, error in winners]

    def __len__(self) -> int:
        return len(self.errors)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.probabilities, dtype, copy=copy)


@dataclass(frozen=True, repr=False)
class Model:
    """For research, not diagnosis.

    Attributes:
        seen: Signatures of the images that it was trained and validated on.
        record: What it scored on its own test split.
        run: The run folder that it was loaded from, if any.
    """

    recipe: settings.Recipe
    classes: list[str]
    ensemble: Ensemble
    variables: Variables
    fuser: Fuser
    seen: np.ndarray
    record: dict[str, Any]
    run: Path | None = None

    def __post_init__(self) -> None:
        ops.keep_compiled_programs()

    def __repr__(self) -> str:
        return f"Model(classes={self.classes}, members={list(self.ensemble.members)})"

    def predict(self, inputs: Image | Sequence[Image], *, strict: bool = True) -> Predictions:
        """Classify files or arrays.

        Args:
            inputs: A path, an array `[H, W]` or `[H, W, 3]`, a batch of those, or a list of either.
            strict: Raise for an input that cannot be read. False records its error instead.
        """
        items = as_list(inputs)
        errors = [""] * len(items)

        def take(rows: np.ndarray) -> np.ndarray:
            pixels = np.zeros((len(rows), self.ensemble.size, self.ensemble.size), np.uint8)
            for place, result in enumerate(for_each_file(self.read, [items[row] for row in rows])):
                if not isinstance(result, UnreadableError):
                    pixels[place] = result
                elif strict:
                    raise result
                else:
                    errors[rows[place]] = result.cause
            return pixels

        members = self.score(take, len(items))
        probabilities = self.fuser.probabilities(members)
        for scores in (probabilities, *members.values()):
            scores[[bool(error) for error in errors]] = np.nan
        return Predictions(self.classes, probabilities, members, errors)

    def explain(self, inputs: Image | Sequence[Image]) -> dict[str, np.ndarray]:
        """Grad-CAM maps `[inputs, size, size]` for the predicted classes, by member and "(ensemble)"."""
        pixels = np.stack([self.read(item) for item in as_list(inputs)])
        targets = self.predict(list(pixels)).probabilities.argmax(1)
        maps = [own for _, _, own in self.maps(lambda rows: pixels[rows], targets)]
        return jax.tree.map(lambda *images: np.stack(images), *maps)

    def read(self, image: Image) -> np.ndarray:
        """What the networks see of a file or an array."""
        if isinstance(image, str | os.PathLike):
            return images.read_image(image, self.ensemble.size)
        return images.read_array(image, self.ensemble.size)

    def score(self, take: TakePixels, count: int) -> dict[str, np.ndarray]:
        """Each member's probabilities for `count` images, whose pixels `take(rows)` gives."""
        scores = {
            name: np.empty((count, len(self.classes)), np.float32) for name in self.ensemble.members
        }
        # For one lone image, preparing the weights in a program of their own costs more than it saves.
        lone = count == 1 and "_scorer" not in vars(self)
        variables = self.variables if lone else self._prepared
        with progress.bar("Scoring", count) as advance:
            for rows, batch in self._scorer.batches(variables, take, np.arange(count)):
                advance(len(rows))
                for name, own in batch.items():
                    scores[name][rows] = own
        return self.fuser.calibrated(scores)

    def maps(
        self, take: TakePixels, targets: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, dict[str, np.ndarray]]]:
        """Yield each image's row, pixels and Grad-CAM maps for its target class."""
        batches = self._explainer.batches(
            self._prepared, lambda rows: (take(rows), targets[rows]), np.arange(len(targets))
        )
        for rows, (pixels, maps) in batches:
            for place, row in enumerate(rows):
                names = (gradcam.ENSEMBLE, *self.ensemble.members)
                yield int(row), pixels[place], {name: maps[name][place] for name in names}

    @functools.cached_property
    def _prepared(self) -> Variables:
        trunks = self.ensemble.prepare(self.variables["trunks"])
        return parallel.replicate({**self.variables, "trunks": trunks})

    @functools.cached_property
    def _scorer(self) -> parallel.Inference:
        return parallel.Inference(lambda variables, pixels: self.ensemble.scores(variables, pixels))

    @functools.cached_property
    def _explainer(self) -> parallel.Inference:
        maps = functools.partial(gradcam.ensemble_maps, self.ensemble, self.fuser.members)
        return parallel.Inference(lambda variables, batch: (batch[0], maps(variables, batch)))


def as_list(inputs: Any) -> list[Image]:
    if hasattr(inputs, "shape") and np.asarray(inputs).dtype.kind in "buif":
        inputs = np.asarray(inputs)
        single = inputs.ndim <= 2 or (inputs.ndim == 3 and inputs.shape[2] <= 4)
    else:
        single = isinstance(inputs, str | os.PathLike)
    items = [inputs] if single else list(inputs)
    if not items:
        raise InputError("There are no images to classify.")
    return items
