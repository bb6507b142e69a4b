"""A study's fits, each kept under a digest of all that decides it, and so never made twice."""

import dataclasses
import json
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcovid import __version__, settings
from jaxcovid.data.dataset import Dataset
from jaxcovid.data.loading import SplitData
from jaxcovid.data.manifest import TEST, VALIDATION
from jaxcovid.data.pixels import PixelCache
from jaxcovid.errors import TrainingError
from jaxcovid.models.ensemble import build_ensemble
from jaxcovid.models.starting_weights import Loaded, load_backbones
from jaxcovid.runtime import storage
from jaxcovid.runtime.progress import log
from jaxcovid.settings.plugins import digest_of
from jaxcovid.training import member_work
from jaxcovid.training.features import Features, Known, weights_digest
from jaxcovid.training.fits import Fit, Result
from jaxcovid.training.knobs import settings_of
from jaxcovid.training.lanes import Folders
from jaxcovid.training.objectives import build_objective


class Fits:
    """They share weights, pixels and features wherever their recipes allow it.

    Attributes:
        results: Without their weights.
    """

    def __init__(
        self, folder: Path, folds: Sequence[SplitData], loaded: Loaded, trunks: Known
    ) -> None:
        self.folder, self.folds, self._loaded = folder, folds, loaded
        self.results: dict[Fit, Result] = {}
        self.failures: dict[Fit, TrainingError] = {}
        self._by_name: dict[str, Fit] = {}
        dataset = folds[0].dataset
        self._datasets: dict[int, Dataset] = {dataset.cache.size: dataset}
        self._trunks = trunks
        self._weights: dict[int, str] = {}
        keys = [key.hex() for key in dataset.keys(np.arange(len(dataset)))]
        labels = dataset.column("label").tolist()
        self.digest = storage.digest(keys, labels, [fold.splits.tolist() for fold in folds])

    def __len__(self) -> int:
        return len(self._by_name)

    def add(self, setting: str, recipe: settings.Recipe) -> list[dict[str, Fit]]:
        """For each fold, the fits of the members that the recipe fuses."""
        size, first = recipe.data.size, self.folds[0].dataset
        if size not in self._datasets:
            self._datasets[size] = dataclasses.replace(first, cache=PixelCache(size))
        dataset, weights = self._datasets[size], load_backbones(recipe, self._loaded)
        model = dataclasses.replace(build_ensemble(recipe, dataset.task), weights=weights)
        features = Features(model, dataset.cache, self._trunks)
        for own in weights.values():
            self._weights[id(own)] = self._weights.get(id(own)) or weights_digest(own)
        columns = [dataset.column(c).tolist() for c in build_objective(recipe.train).columns()]
        shared = storage.digest(
            __version__, self.digest, columns, list(map(digest_of, recipe.plugins))
        )

        def fit_of(member: str, fold: int) -> Fit:
            inputs = tuple(fit_of(part, fold) for part in recipe.members[member].inputs)
            start = self._weights.get(id(weights.get(member))), list(map(name_of, inputs))
            name = f"{member}-{storage.digest(shared, fold, start, settings_of(recipe, member))}"
            for part in inputs:
                part.keep = True
            if name not in self._by_name:
                title = f"{member} ({setting}, seed {recipe.seed}, fold {fold + 1})"
                data = SplitData(dataset, self.folds[fold].splits)
                folders = Folders(self.folder / "checkpoints", self.folder / "logs").below(name)
                self._by_name[name] = Fit(
                    title, model, member, data, features, folders, inputs, False
                )
            return self._by_name[name]

        return [
            {member: fit_of(member, fold) for member in recipe.fused_members}
            for fold in range(len(self.folds))
        ]

    def missing(self) -> list[Fit]:
        """Read the results of earlier calls. Gives the fits that are left, with all that they need."""
        for fit in self._by_name.values():
            if (path := self._path(fit)).exists():
                try:
                    with np.load(path) as saved:
                        scores = {split: saved[split] for split in (VALIDATION, TEST)}
                        self.results[fit] = Result({}, json.loads(saved["epochs"].item()), scores)
                except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
                    log.warning("%s is damaged, so it is trained again.", path)
        left = _with_inputs(fit for fit in self._by_name.values() if fit not in self.results)
        return list(dict.fromkeys(left))

    def record(self, fit: Fit, result: Result | TrainingError) -> None:
        if isinstance(result, TrainingError):
            log.warning("%s", result)
            self.failures[fit] = result
            return
        with storage.replacing(self._path(fit)) as draft:
            arrays: Any = result.scores | {"epochs": json.dumps(result.epochs)}
            np.savez(draft, **arrays)
        self.results[fit] = result._replace(variables={})
        if not fit.keep:
            self.discard_weights([fit])

    def discard_weights(self, fits: Iterable[Fit] | None = None) -> None:
        top = self.folder / "checkpoints"
        member_work.discard(Folders(top, top), map(name_of, fits or self._by_name.values()))

    def _path(self, fit: Fit) -> Path:
        return self.folder / "fits" / f"{name_of(fit)}.npz"


def name_of(fit: Fit) -> str:
    """That of its scores in `fits/`, and of its folder in `logs/`."""
    return fit.folders.logs.name


def _with_inputs(fits: Iterable[Fit]) -> list[Fit]:
    return [own for fit in fits for own in (*_with_inputs(fit.inputs), fit)]
