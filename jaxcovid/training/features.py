"""The trunks' outputs for a data set: computed once for each image and view, then read from the cache."""

import contextlib
import functools
import threading
from collections.abc import Generator, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxcovid.backbones import Variables
from jaxcovid.data.cache import Store, content_key
from jaxcovid.data.dataset import Dataset
from jaxcovid.models.ensemble import Ensemble
from jaxcovid.runtime import devices, progress, storage


class TrunkOutputs:
    """One trunk's outputs. View 0 is the image itself, and later views are augmented."""

    def __init__(self, model: Ensemble, name: str, variables: Variables, dataset: Dataset) -> None:
        self.name, self.variables, self.dataset = name, variables, dataset
        trunk, recipe = self.trunk, self.recipe = model.trunks[name], model.recipe
        self.target = model.policy.hardware
        # With no frozen block the outputs are still images, which each step augments afresh.
        self.views = 1 + recipe.augment.views if trunk.backbone and recipe.augment.changes else 1
        self._is_identity = trunk.backbone is None and not trunk.enhancements
        self._compiling = threading.Lock()

    def ensure(self, rows: np.ndarray, view: int = 0) -> None:
        """Compute what the cache lacks of these rows."""
        if self._is_identity:
            self.dataset.load(rows)
        elif len(missing := self._missing(rows, view)):
            self.dataset.load(missing)
            with contextlib.closing(self._compute(missing, view)) as outputs:
                self._store.add(outputs)

    def compile_ahead(self) -> None:
        """If there is much to compute, get the program ready, while the cores work on another's."""
        if self._is_identity:
            return
        count = self.target.images_in_bulk
        if len(missing := self._missing(np.arange(len(self.dataset)), 0)) >= count:
            with self._compiling:
                inference, prepared = self._compiled
            blank = np.zeros((count, *(self.recipe.data.size,) * 2), np.uint8)
            inference(prepared, lambda _: (blank, None), missing[:count])

    def take(self, rows: np.ndarray, views: np.ndarray) -> np.ndarray:
        if self._is_identity:
            return self.dataset.pixels(rows)
        return self._store.take(self._keys(rows, views), "output")

    def _missing(self, rows: np.ndarray, view: int) -> np.ndarray:
        keys = dict(zip(self._keys(rows, np.full(len(rows), view)), rows, strict=True))
        with self._compiling:
            store = self._store
        return np.array([row for key, row in keys.items() if key not in store], int)

    @functools.cached_property
    def _compiled(self) -> tuple[devices.Inference, Variables]:
        prepared = self.trunk.prepare(self.variables, self.recipe.data.size)
        return devices.Inference(self._outputs, self.target, self.target.images_in_bulk), prepared

    def _keys(self, rows: np.ndarray, views: np.ndarray) -> list[bytes]:
        return [
            content_key(key + self._view_name + bytes(str(view), "ascii"))
            if view % self.views
            else key
            for key, view in zip(self.dataset.keys(rows), views, strict=True)
        ]

    def _compute(
        self, rows: np.ndarray, view: int
    ) -> Generator[tuple[bytes, tuple[np.ndarray]], None, None]:
        def take(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
            # A view's randomness comes from its key, so it is the same wherever it is computed.
            keys = b"".join(self._keys(rows, np.full(len(rows), view)))
            seeds = np.frombuffer(keys, np.uint32).reshape(len(rows), -1)[:, 0]
            return self.dataset.pixels(rows), seeds if view else None

        title = f"Features of {self.name}" + (f", view {view}" if view else "")
        with progress.bar(title, len(rows)) as advance:
            with self._compiling:
                inference, prepared = self._compiled
            for done, values in inference.batches(prepared, take, rows):
                advance(len(done))
                keys = self._keys(done, np.full(len(done), view))
                yield from ((key, (value,)) for key, value in zip(keys, values, strict=True))

    @functools.cached_property
    def _view_name(self) -> bytes:
        seeds = jax.ShapeDtypeStruct((1,), np.uint32)
        return storage.digest(self._program(seeds).as_text(), self.recipe.data.seed).encode()

    @functools.cached_property
    def _store(self) -> Store:
        program = self._program(None)
        name = storage.digest(
            program.as_text(),
            weights_digest(self.variables),
            self.dataset.cache.name,
            jaxlib.__version__,
            jax.local_devices()[0].device_kind,
        )
        output = program.out_info
        return Store(f"features-{name}", np.dtype([("output", output.dtype, output.shape[1:])]))

    def _outputs(self, variables: Variables, inputs: tuple[jax.Array, Any]) -> jax.Array:
        pixels, seeds = inputs
        keys = None if seeds is None else jax.vmap(jax.random.key)(seeds)
        return self.trunk(variables, pixels, keys, self.recipe.augment)

    def _program(self, seeds: jax.ShapeDtypeStruct | None) -> Any:
        """Its text covers the network, its cut and precision, the enhancement and augmentation."""
        size = self.recipe.data.size
        pixels = jax.ShapeDtypeStruct((1, size, size), np.uint8)
        return jax.jit(lambda *both: self._outputs(*both)).lower(self.variables, (pixels, seeds))


class Features(dict[str, TrunkOutputs]):
    """Each trunk's outputs by its name. All members and all splits of a data set can share them.

    Args:
        known: One dictionary for several models of one data set lets those share too.
    """

    def __init__(
        self, model: Ensemble, dataset: Dataset, known: dict[Any, TrunkOutputs] | None = None
    ) -> None:
        known, recipe = {} if known is None else known, model.recipe
        for name, variables in model.trunk_variables().items():
            weights = tuple(map(id, jax.tree.leaves(variables)))
            key = model.trunks[name], weights, recipe.augment, recipe.data.size, recipe.data.seed
            self[name] = known.setdefault(key, TrunkOutputs(model, name, variables, dataset))


def take_all(
    sources: Sequence[TrunkOutputs], rows: np.ndarray, views: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    views = np.zeros(len(rows), int) if views is None else views
    return tuple(source.take(rows, views) for source in sources)


def weights_digest(variables: Variables) -> str:
    leaves = jax.tree.leaves(variables)
    return storage.digest([content_key(np.ascontiguousarray(leaf).data).hex() for leaf in leaves])
