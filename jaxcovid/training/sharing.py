"""The one place that decides how fits share the hardware.

| Hardware | Fits |
|---|---|
| One CPU device | One on each core, as far as memory allows |
| A host's accelerators | Heads that share a program side by side, under `vmap` and over the devices |
| The same for other fits, and several hosts | One at a time, with each batch over all devices |
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxcovid.backbones import Variables
from jaxcovid.data.loading import SplitData
from jaxcovid.data.manifest import TEST, VALIDATION
from jaxcovid.errors import TrainingError
from jaxcovid.models.ensemble import Ensemble
from jaxcovid.runtime import devices, hosts, storage, threads
from jaxcovid.runtime.progress import log
from jaxcovid.runtime.target import Target
from jaxcovid.training import loop, member_work, runners
from jaxcovid.training.features import Features
from jaxcovid.training.feeding import Feeder
from jaxcovid.training.history import Epoch
from jaxcovid.training.knobs import RATES, settings_of
from jaxcovid.training.members import MemberTrainer
from jaxcovid.training.objectives import Objective, build_objective
from jaxcovid.training.optimisers import is_registered

# Steps in one call to the devices. Slow steps come back sooner, for progress and checkpoints.
FROZEN_STEPS, TUNED_STEPS = 48, 8
# A weight, its gradient, two moments, the best epoch's copy and one in passing, in float32.
BYTES_PER_WEIGHT = 24
# An activation and its gradient.
BYTES_PER_ACTIVATION = 8

Job = tuple[Callable[[threading.Event], None], int]


@dataclass(eq=False)
class Fit:
    """One member to train on one split.

    Attributes:
        inputs: The fits of the members that it is built on.
        keep: Save its weights once it is trained, so that it need never be again.
    """

    title: str
    model: Ensemble
    name: str
    data: SplitData
    features: Features
    folders: loop.Folders
    inputs: tuple["Fit", ...] = ()
    keep: bool = True

    @property
    def depth(self) -> int:
        return max((part.depth + 1 for part in self.inputs), default=0)


class Result(NamedTuple):
    """`scores` has the network's own probabilities for validation and for test."""

    variables: Variables
    epochs: list[Epoch]
    scores: dict[str, np.ndarray]


@contextlib.contextmanager
def training(
    fits: Sequence[Fit],
    done: Callable[[Fit, Result | TrainingError], None],
    objective: Objective | None = None,
    optimiser: optax.GradientTransformation | None = None,
) -> Iterator[None]:
    """Train them all, and call `done` as each ends, on any thread. The block runs beside the last."""
    session = _Session(fits, done, objective, optimiser)
    trunks = (fit.features[trunk] for fit in fits for trunk in fit.model.members[fit.name].trunks)
    later = list(dict.fromkeys(trunks))[1:] if jax.device_count() == 1 else []

    def compile_ahead(unwanted: threading.Event) -> None:
        for trunk in itertools.takewhile(lambda _: not unwanted.is_set(), later):
            trunk.compile_ahead()  # a failure here shows when its features are computed

    with threads.in_background(compile_ahead), contextlib.ExitStack() as running:
        for _, level in itertools.groupby(sorted(fits, key=lambda f: f.depth), lambda f: f.depth):
            running.close()
            running.enter_context(_running(session.jobs(list(level))))
        yield


def _running(jobs: Iterator[Job]) -> contextlib.AbstractContextManager[None]:
    if jax.device_count() == 1:
        return threads.spreading(jobs, Target.local().streams, devices.room_for_training())
    # Several devices must be given their programs in one order.
    for job, _ in jobs:
        job(threading.Event())
    return contextlib.nullcontext()


def can_stack() -> bool:
    """`vmap` is slower than one fit after another on a CPU, and saves launches anywhere else."""
    return jax.process_count() == 1 and (jax.device_count() > 1 or not Target.local().is_cpu)


@dataclass
class _Session:
    fits: Sequence[Fit]
    done: Callable[[Fit, Result | TrainingError], None]
    objective: Objective | None
    optimiser: optax.GradientTransformation | None
    _built_on: dict[Fit, Result | TrainingError] = field(default_factory=dict)
    _models: dict[str, tuple[MemberTrainer, runners.Programs]] = field(default_factory=dict)

    def jobs(self, fits: list[Fit]) -> Iterator[Job]:
        """Each with its bytes. Features are computed here, while earlier jobs run."""
        groups: dict[Any, dict[Fit, MemberTrainer]] = {}
        for fit in fits:
            parts = {part.name: self._built_on[part] for part in fit.inputs}
            if failures := [part for part in parts.values() if isinstance(part, TrainingError)]:
                self._end(fit, failures[0])
                continue
            earlier = {name: part[0] for name, part in parts.items() if isinstance(part, Result)}
            member = MemberTrainer(fit.model, fit.name, fit.data, fit.features, earlier)
            key = _program_name(member), len(member.plan.rows), *map(id, member.sources)
            groups.setdefault(key, {})[fit] = member
        while groups:
            yield from self._jobs_of_one_program(groups.pop(next(iter(groups))))

    def _jobs_of_one_program(self, group: dict[Fit, MemberTrainer]) -> Iterator[Job]:
        first = next(iter(group.values()))
        objective = self.objective or build_objective(first.recipe.train)
        if (name := _program_name(first)) not in self._models:
            self._models[name] = first, runners.Programs(first, objective, self.optimiser)
        model, programs = self._models[name]
        waiting = {}
        for fit, member in group.items():
            member.inference = model.inference
            finished = member_work.read_finished(fit.folders.checkpoints)
            if all(hosts.gather_json(finished is not None)) and finished:
                log.info("%s is already trained.", fit.title)
                member.compute_features(training=False)
                yield (lambda _, own=(fit, member, *finished): self._score(*own)), 0  # type: ignore[misc]
            else:
                waiting[fit] = member
        for member in waiting.values():
            member.compute_features(training=True)
        if first.recipe.members[first.name].selection:
            yield from ((functools.partial(self._select, *pair), 0) for pair in waiting.items())
        elif waiting:
            for member in waiting.values():
                member.initialiser = model.initialiser
            yield from self._trainings(waiting, programs)

    def _trainings(
        self, group: dict[Fit, MemberTrainer], programs: runners.Programs
    ) -> Iterator[Job]:
        members, columns = list(group.values()), programs.step.objective.columns()
        first, plans = members[0], [member.plan for member in members]
        size, most = bytes_to_train(first), FROZEN_STEPS if first.is_frozen else TUNED_STEPS
        count, room = jax.local_device_count(), devices.room_for_training()
        # An objective's columns may have other levels in each split, and so other programs.
        levels = {member.whole_batch(columns).levels for member in members} if columns else ()
        stacks = can_stack() and first.is_frozen and len(group) > 1 and len(levels) < 2
        feeder = Feeder(plans, first.take, most, 1 if stacks else jax.device_count())
        if stacks and feeder.is_resident and size <= room:
            rounds = -(-len(group) // (count * (room // size)))
            depth = -(-len(group) // (count * rounds))
            make: Any = functools.partial(runners.Stack, peers=members, depth=depth)
            width = count * depth
        else:
            feeder = Feeder(plans, first.take, most, jax.device_count()) if stacks else feeder
            make, width = runners.Runner, 1

        def train(fits: list[Fit], unwanted: threading.Event) -> None:
            own = [group[fit] for fit in fits]
            lanes = [
                loop.Lane(fit.title, member, member.whole_batch(columns), fit.folders)
                for fit, member in zip(fits, own, strict=True)
            ]
            loop.train(lanes, make(programs, feeder, own), unwanted)
            for fit, lane in zip(fits, lanes, strict=True):
                if lane.failure:
                    self._end(fit, lane.failure)
                else:
                    self._keep(fit, lane.member, lane.best, lane.history.epochs)

        for start in range(0, len(group), width):
            yield functools.partial(train, list(group)[start : start + width]), size

    def _select(self, fit: Fit, member: MemberTrainer, _: threading.Event) -> None:
        self._keep(fit, member, member.select(), [])

    def _keep(
        self, fit: Fit, member: MemberTrainer, variables: Variables, epochs: list[Epoch]
    ) -> None:
        if fit.keep:
            hosts.on_leader(lambda: member_work.keep(fit.folders.checkpoints, variables, epochs))
        self._score(fit, member, variables, epochs)

    def _score(
        self, fit: Fit, member: MemberTrainer, variables: Variables, epochs: list[Epoch]
    ) -> None:
        try:
            scores = {split: member.probabilities(variables, split) for split in (VALIDATION, TEST)}
        except TrainingError as failure:
            self._end(fit, failure)
        else:
            self._end(fit, Result(variables, epochs, scores))

    def _end(self, fit: Fit, result: Result | TrainingError) -> None:
        if any(fit in other.inputs for other in self.fits):
            self._built_on[fit] = result
        self.done(fit, result)


def _program_name(member: MemberTrainer) -> str:
    spec = member.recipe.train
    rates = [getattr(spec, key) for key in RATES] if is_registered(spec) else []
    return storage.digest(settings_of(member.recipe, member.name, as_program=True), rates)


def bytes_to_train(member: MemberTrainer) -> int:
    """An estimate from above, from its weights and from all that it computes from an image."""
    shapes, sample = member.initialiser.shapes, member.sample()
    program = jax.make_jaxpr(member.network.run)(shapes, sample).jaxpr
    reached = {id(value): value for value in program.invars[-len(sample) :]}
    for equation in program.eqns:
        if any(id(value) in reached for value in equation.invars):
            reached |= {id(value): value for value in equation.outvars}
    activations = sum(value.aval.size for value in reached.values()) * len(member.plan.rows)
    return BYTES_PER_WEIGHT * member.initialiser.size + BYTES_PER_ACTIVATION * activations
