"""One member of a model on one split of a data set: its batches, its training and its scores."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax.core import FrozenDict
from flax.traverse_util import flatten_dict

from jaxcovid.backbones import Variables
from jaxcovid.data.loading import SplitData, mixed_order
from jaxcovid.data.manifest import SPLITS, TRAIN, VALIDATION
from jaxcovid.errors import InputError, TrainingError
from jaxcovid.models import starting_weights
from jaxcovid.models.ensemble import Ensemble, is_pretrained
from jaxcovid.models.networks import BACKBONE, PART, Arrays, Single
from jaxcovid.models.selected import FITTED, Selected
from jaxcovid.runtime import devices, hosts, progress
from jaxcovid.training import feeding
from jaxcovid.training.batches import GAP, Batch, BatchPlan, select_batches
from jaxcovid.training.features import Features, take_all
from jaxcovid.training.gradients import fastest_gradients
from jaxcovid.training.history import Epoch
from jaxcovid.training.loop import Folders, Loop
from jaxcovid.training.objectives import Objective
from jaxcovid.training.optimisers import build_optimiser
from jaxcovid.training.step import NETWORK, Step, augmented

# Steps in one call to the devices. Slow steps come back sooner, for progress and checkpoints.
FROZEN_STEPS, TUNED_STEPS = 48, 8
FROZEN_ROWS_PER_CALL = 128


class MemberTrainer:
    """`network` reads the outputs of the member's frozen trunks, which are computed once and cached.

    Args:
        features: Those outputs, to share them with other members.
        earlier: The trained variables of the members that this one is built on, by name.
    """

    def __init__(
        self,
        model: Ensemble,
        name: str,
        data: SplitData,
        features: Features | None = None,
        earlier: Mapping[str, Variables] | None = None,
    ) -> None:
        self.model, self.name, self.data, self.recipe = model, name, data, model.recipe
        self.network, self._spec = model.members[name].network, model.recipe.members[name]
        features = features or Features(model, data.dataset)
        self._sources = [features[trunk] for trunk in model.members[name].trunks]
        self._take = functools.partial(take_all, self._sources)
        order = mixed_order(data.dataset.examples)
        self._rows = {split: order[data.splits[order] == split] for split in SPLITS}
        parts = {f"{PART}{i}": (earlier or {})[part] for i, part in enumerate(self._spec.inputs)}
        self._given = starting_weights.nest(parts or {BACKBONE: model.weights[name]})
        self._is_frozen = bool(self._spec.backbone) and self._spec.tune == "none"

    def initialise(self) -> Variables:
        """The network's variables before training: pretrained where they can be, else seeded."""
        self._ensure()
        sample, seed = self._take(self._rows[VALIDATION][:1]), self.recipe.seed
        return starting_weights.initialise(self.name, self.network, sample, self._given, seed)

    def batches(self, epoch: int, columns: Sequence[str] = ()) -> Iterator[tuple[Arrays, Batch]]:
        """An epoch's inputs and batches, for one device: shuffled, balanced and augmented."""
        (rows,), (views,) = self._plan.epoch(epoch, 1)
        self._ensure(np.setdiff1d(rows, GAP), views=True)
        whole, key = self._whole_batch(columns), jax.random.key(self.recipe.seed)
        for step, own in enumerate(rows):
            batch = jax.tree.map(lambda x: x[0, 0], select_batches(whole, own[None, None]))
            keys: Any = batch.context(jax.random.fold_in(key, epoch * len(rows) + step)).keys
            inputs: Any = self._take(np.where(own == GAP, own.max(), own), views[step])
            yield augmented(self.network, inputs, keys, self.recipe.augment), batch

    def probabilities(self, variables: Variables, split: str) -> np.ndarray:
        """The network's own, for the images of `data.rows(split)`."""
        self._ensure(hosts.share(self._rows[split]))
        logits = self._gathered(self._inference, variables, split)[np.argsort(self._rows[split])]
        if not np.isfinite(logits).all():
            raise TrainingError(f"{self.name} gives NaN or infinite scores on the {split} split.")
        return self.model.task.probabilities(logits).astype(np.float32)

    def train(
        self, objective: Objective, optimiser: optax.GradientTransformation | None, folders: Folders
    ) -> tuple[Variables, list[Epoch]]:
        if isinstance(self.network, Selected):
            return self._select(self.network), []
        spec, plan, policy = self.recipe.train, self._plan, self.model.policy
        whole = self._whole_batch(objective.columns())
        self._ensure(np.concatenate(feeding.rows_needed(plan)), views=True)
        self._ensure(hosts.share(self._rows[VALIDATION]))
        optimiser = optimiser or build_optimiser(spec, plan.steps * spec.epochs, self._pretrained())
        step = Step(
            *(self.network, objective, optimiser, self.recipe.seed, self.recipe.augment),
            averaging=spec.average,
            gradients=functools.partial(fastest_gradients, policy),
        )
        most = FROZEN_STEPS if self._is_frozen else TUNED_STEPS
        feeder = feeding.Feeder(plan, self._take, whole, most)
        loop = Loop(self.name, spec, step, feeder, self._validate, policy.hardware)
        sample = jax.tree.map(lambda x: x[: len(plan.rows)], whole)
        return loop.run(jax.jit(step.start)(jax.device_get(self.initialise()), sample), folders)

    def _select(self, network: Selected) -> Variables:
        from jaxcovid.training.selection import fit_selected

        def features(variables: Variables, inputs: Arrays) -> Any:
            return network.apply(variables, method=lambda net: net.features(net.maps(inputs)))

        rows, spec, given = self._rows[TRAIN], self._spec.selection, self._given
        assert spec is not None
        self._ensure(hosts.share(rows))
        with progress.bar(f"Features for {self.name}", len(rows)) as advance:
            inference = devices.Inference(features, self.model.policy.hardware)
            parts = self._gathered(inference, given, TRAIN)
            advance(len(rows))
        labels, classes = self.data.dataset.labels[rows], len(self.model.task.classes)
        fitted = fit_selected(parts, labels, classes, spec, self.recipe.seed)
        return {**given, FITTED: {**given.get(FITTED, {}), **fitted}}

    def _validate(self, variables: Variables) -> Epoch:
        task, labels = self.model.task, self.data.dataset.labels[self._rows[VALIDATION]]
        logits = self._gathered(self._inference, variables, VALIDATION)
        # Not weighted by class: one or two images of a rare one would then choose the epoch.
        return {
            "validation_loss": float(task.losses(logits, task.targets(labels)).mean()),
            "validation_accuracy": float(task.is_right(logits, labels).mean()),
        }

    @functools.cached_property
    def _plan(self) -> BatchPlan:
        rows, spec, seed = self._rows[TRAIN], self.recipe.train, self.recipe.seed
        if spec.balance == "sample":
            rng = np.random.default_rng(seed)
            extra = rows[self.model.task.repeats(self.data.dataset.labels[rows], rng)]
            rows = np.insert(rows, rng.integers(len(rows) + 1, size=len(extra)), extra)
        return BatchPlan.deal(rows, spec.batch_size, max(s.views for s in self._sources), seed)

    def _whole_batch(self, names: Sequence[str]) -> Batch:
        """A row for every image of the data set."""
        task, labels, spec = self.model.task, self.data.dataset.labels, self.recipe.train
        ones, columns, levels = np.ones(len(labels), np.float32), {}, {}
        for name in names:
            cells = self.data.dataset.column(name)
            levels[name] = tuple(sorted(set(cells[self._rows[TRAIN]])))
            if levels[name] == ("",):
                raise InputError(
                    f"The objective needs the column {name!r}, which no training image has. Add it "
                    "to the label file" + ", or give several DATA." * (name == "source")
                )
            index = {level: number for number, level in enumerate(levels[name])}
            columns[name] = np.array([index.get(cell, 0) for cell in cells], np.int32)
        balanced = task.balancing_weights(labels, labels[self._rows[TRAIN]]).astype(np.float32)
        weights, targets = (
            balanced if spec.balance == "weights" else ones,
            task.targets(labels, spec.label_smoothing),
        )
        return Batch(labels, targets, ones, weights, columns, task, FrozenDict(levels))

    def _pretrained(self) -> dict[tuple[str, ...], int]:
        """The parameters that are already trained, each with the number of blocks above it."""
        if not (self._spec.inputs or is_pretrained(self._spec, self.recipe)):
            return {}
        depths = dict.fromkeys(flatten_dict(self._given.get("params", {})), 0)
        for place, own in self.network.walk() if self.recipe.train.layer_decay < 1 else ():
            if isinstance(own, Single) and own.backbone:
                tuned = own.backbone.stages()[own.backbone.span()]
                cuts = (own.backbone.clone(after=None, until=stage) for stage in tuned[:-1])
                shapes = (cut.shapes(self.model.size).get("params", {}) for cut in cuts)
                for path in itertools.chain.from_iterable(map(flatten_dict, shapes)):
                    depths[*place, BACKBONE, *path] = depths.get((*place, BACKBONE, *path), 0) + 1
        return {(NETWORK, *path): depth for path, depth in depths.items()}

    def _ensure(self, rows: Any = (), views: bool = False) -> None:
        # One row that every host holds, for a host whose share of a small split is empty.
        rows = np.union1d(rows, self._rows[VALIDATION][:1]).astype(int)
        for source in self._sources:
            for view in range(source.views if views else 1):
                source.ensure(rows, view)

    def _gathered(self, inference: devices.Inference, variables: Variables, split: str) -> Any:
        own = hosts.share(self._rows[split])
        outputs = inference(variables, self._take, own if len(own) else self._rows[VALIDATION][:1])
        return jax.tree.map(lambda output: hosts.gather(output[: len(own)]), outputs)

    @functools.cached_property
    def _inference(self) -> devices.Inference:
        rows, target = FROZEN_ROWS_PER_CALL if self._is_frozen else None, self.model.policy.hardware
        return devices.Inference(lambda *both: self.network.run(*both).logits, target, rows)
