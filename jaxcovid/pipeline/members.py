"""Training and scoring the members of an ensemble on one split of a data set."""

import contextlib
import functools
import threading
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from jaxcovid import backbones, ops, progress, settings, threads
from jaxcovid.backbones import Variables
from jaxcovid.data.dataset import Dataset
from jaxcovid.data.manifest import SPLITS, TEST, TRAIN, VALIDATION
from jaxcovid.errors import TrainingError
from jaxcovid.evaluation.calibration import log_softmax
from jaxcovid.models.ensemble import Ensemble, is_pretrained
from jaxcovid.models.networks import BACKBONE, Network
from jaxcovid.models.selected import FITTED, Selected
from jaxcovid.pipeline import member_work, starting_weights
from jaxcovid.pipeline.features import TrunkOutputs, take_all
from jaxcovid.pipeline.loading import mixed_order
from jaxcovid.training import batches, feeding, hosts, loop, parallel
from jaxcovid.training.history import Epoch
from jaxcovid.training.optimiser import Optimiser
from jaxcovid.training.step import Trainer

# Steps in one call to the devices. Slow steps come back sooner, for progress and checkpoints.
FROZEN_STEPS, TUNED_STEPS = 48, 8
FROZEN_ROWS_PER_CALL = 128


@dataclass(frozen=True)
class Trained:
    """A member after training. `scores` has its probabilities for the validation and test rows."""

    variables: Variables
    epochs: list[Epoch]
    scores: dict[str, np.ndarray]


class Workshop:
    """What every split of one data set shares: the networks, their weights and the feature caches."""

    def __init__(
        self,
        recipe: settings.Recipe,
        ensemble: Ensemble,
        weights: dict[str, Variables],
        dataset: Dataset,
    ) -> None:
        self.recipe, self.ensemble, self.weights, self.dataset = recipe, ensemble, weights, dataset
        self.trunk_variables = {
            name: backbones.variables_of(trunk.backbone, weights[name]) if trunk.backbone else {}
            for name, trunk in ensemble.trunks.items()
        }
        self.outputs = {
            name: TrunkOutputs(name, trunk, self.trunk_variables[name], dataset, recipe)
            for name, trunk in ensemble.trunks.items()
        }
        self.order = mixed_order(dataset.examples)

    def computing_ahead(self, folders: loop.Folders) -> contextlib.AbstractContextManager[Any]:
        """Fill the feature caches during a block, on the cores that compiling and heads leave idle.

        A failure there shows when a member asks for the same features.
        """
        unfinished = [
            member
            for name, member in self.ensemble.members.items()
            if not member_work.is_finished(folders.checkpoints / name)
        ]

        def compute(unwanted: threading.Event) -> None:
            for trunk in dict.fromkeys(trunk for member in unfinished for trunk in member.trunks):
                self.outputs[trunk].ensure(np.arange(len(self.dataset)), unwanted=unwanted)

        # Several devices must be given their programs in one order.
        return threads.meanwhile(compute) if jax.device_count() == 1 else contextlib.nullcontext()

    def train(self, assigned: np.ndarray, folders: loop.Folders) -> dict[str, Trained]:
        """Train each member that is not finished, and score them all."""
        rows = {split: self.order[assigned[self.order] == split] for split in SPLITS}
        trained: dict[str, Trained] = {}
        for name in self.ensemble.members:
            own = loop.Folders(folders.checkpoints / name, folders.logs / name)
            trained[name] = _Job(self, name, rows, trained, own).run()
        return trained


@dataclass(frozen=True)
class _Job:
    shop: Workshop
    name: str
    rows: dict[str, np.ndarray]
    earlier: dict[str, Trained]
    folders: loop.Folders

    def run(self) -> Trained:
        folder = self.folders.checkpoints
        held_out = [hosts.share(self.rows[split]) for split in (VALIDATION, TEST)]
        finished = member_work.read_finished(folder)
        if all(hosts.gather_json(finished is not None)) and finished:
            progress.log.info("%s is already trained.", self.name)
            self._ensure(held_out)
            variables, epochs = finished
        else:
            fit = self._select if isinstance(self._network, Selected) else self._descend
            variables, epochs = fit(held_out)
            hosts.on_leader(lambda: member_work.keep(folder, variables, epochs))
        scores = {}
        for split in (VALIDATION, TEST):
            logits = self._logits(variables, self.rows[split])[np.argsort(self.rows[split])]
            if not np.isfinite(logits).all():
                raise TrainingError(
                    f"{self.name} gives NaN or infinite scores on the {split} split."
                )
            scores[split] = np.exp(log_softmax(logits)).astype(np.float32)
        return Trained(variables, epochs, scores)

    def _descend(self, held_out: list[np.ndarray]) -> tuple[Variables, list[Epoch]]:
        recipe, labels = self.shop.recipe, self.shop.dataset.labels
        spec, rows, classes = recipe.train, self.rows[TRAIN], len(self.shop.dataset.classes)
        if spec.balance == "sample":
            rows = batches.oversample(rows, labels, recipe.seed)
        views = max(source.views for source in self._sources)
        lanes = batches.Lanes.deal(rows, spec.batch_size, views, recipe.seed)
        needed = np.concatenate(feeding.rows_needed(lanes))
        self._ensure([needed, *held_out])
        for source in self._sources:
            for view in range(1, source.views):
                source.ensure(needed, view)

        given = self._given()
        sample = take_all(self._sources, needed[:1])
        variables = starting_weights.initialise(
            self.name, self._network, sample, given, recipe.seed
        )
        member = recipe.members[self.name]
        learned = bool(member.inputs) or is_pretrained(member, recipe)
        slow = frozenset(flatten_dict(given.get("params", {}), sep="/") if learned else ())
        policy = ops.choose_policy(spec.precision).for_heads
        optimiser = Optimiser(spec, lanes.steps * spec.epochs, slow, policy)
        weights = self._class_weights(rows, classes)
        take = functools.partial(take_all, self._sources)
        feeder = feeding.Feeder(
            lanes, take, labels, weights, FROZEN_STEPS if self._is_frozen else TUNED_STEPS
        )
        trainer = Trainer(self._network, optimiser, recipe.augment, recipe.seed)
        variables = jax.device_get(variables)
        best, history = loop.fit(
            self.name, trainer, variables, feeder, self._validate, self.folders
        )
        return best, history.epochs

    def _select(self, held_out: list[np.ndarray]) -> tuple[Variables, list[Epoch]]:
        from jaxcovid.training.selection import fit_selected

        rows, network, variables = self.rows[TRAIN], self._network, self._given()
        self._ensure([hosts.share(rows), *held_out])

        def features(variables: Variables, inputs: tuple[jax.Array, ...]) -> Any:
            return network.apply(variables, method=lambda net: net.features(net.maps(inputs)))

        with progress.bar(f"Features for {self.name}", len(rows)) as advance:
            parts = self._gathered(parallel.Inference(features), variables, rows)
            advance(len(rows))
        spec, seed = self.shop.recipe.members[self.name].selection, self.shop.recipe.seed
        assert spec is not None
        fitted = fit_selected(
            parts, self.shop.dataset.labels[rows], len(self.shop.dataset.classes), spec, seed
        )
        return {**variables, FITTED: {**variables.get(FITTED, {}), **fitted}}, []

    def _validate(self, variables: Variables) -> tuple[float, float]:
        rows = self.rows[VALIDATION]
        logits, labels = self._logits(variables, rows), self.shop.dataset.labels[rows]
        # Not weighted by class: one or two images of a rare one would then choose the epoch.
        losses = -log_softmax(logits)[np.arange(len(rows)), labels]
        return float(losses.mean()), float((logits.argmax(1) == labels).mean())

    def _class_weights(self, rows: np.ndarray, classes: int) -> np.ndarray:
        if self.shop.recipe.train.balance == "none":
            return np.ones(classes, np.float32)
        return batches.class_weights(self.shop.dataset.labels[rows], classes)

    def _given(self) -> Variables:
        """The pretrained or already trained variables within this member's network."""
        inputs = self.shop.recipe.members[self.name].inputs
        if inputs:
            return starting_weights.parts_of([self.earlier[part].variables for part in inputs])
        return starting_weights.nest({BACKBONE: self.shop.weights[self.name]})

    def _ensure(self, parts: list[np.ndarray]) -> None:
        # One row that every host holds, for a host whose share of a small split is empty.
        rows = np.unique(np.concatenate([*parts, self.rows[VALIDATION][:1]]))
        for source in self._sources:
            source.ensure(rows)

    def _logits(self, variables: Variables, rows: np.ndarray) -> np.ndarray:
        return self._gathered(self._inference, variables, rows)

    def _gathered(
        self, inference: parallel.Inference, variables: Variables, rows: np.ndarray
    ) -> Any:
        own = hosts.share(rows)
        computed = own if len(own) else self.rows[VALIDATION][:1]
        outputs = inference(variables, functools.partial(take_all, self._sources), computed)
        return jax.tree.map(lambda output: hosts.gather(output[: len(own)]), outputs)

    @functools.cached_property
    def _inference(self) -> parallel.Inference:
        rows = FROZEN_ROWS_PER_CALL if self._is_frozen else None
        return parallel.Inference(lambda *both: self._network.run(*both).logits, rows)

    @property
    def _network(self) -> Network:
        return self.shop.ensemble.members[self.name].network

    @property
    def _sources(self) -> list[TrunkOutputs]:
        return [self.shop.outputs[trunk] for trunk in self.shop.ensemble.members[self.name].trunks]

    @property
    def _is_frozen(self) -> bool:
        spec = self.shop.recipe.members[self.name]
        return bool(spec.backbone) and spec.tune == "none"
