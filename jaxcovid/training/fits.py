"""Any number of fits from start to end: their order, what they share, and their results."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optax

from jaxcovid.backbones import Variables
from jaxcovid.data.loading import SplitData
from jaxcovid.data.manifest import TEST, VALIDATION
from jaxcovid.errors import TrainingError
from jaxcovid.models.ensemble import Ensemble
from jaxcovid.runtime import hosts, storage, threads
from jaxcovid.runtime.progress import log
from jaxcovid.training import loop, member_work, sharing
from jaxcovid.training.features import Features
from jaxcovid.training.history import Epoch
from jaxcovid.training.knobs import RATES, settings_of
from jaxcovid.training.lanes import Folders, Lane
from jaxcovid.training.members import MemberTrainer
from jaxcovid.training.objectives import Objective, build_objective
from jaxcovid.training.optimisers import is_registered
from jaxcovid.training.programs import Programs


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
    folders: Folders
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
    schedule = _Schedule(fits, done, objective, optimiser)
    trunks = {
        fit.features[trunk]: fit.data.dataset
        for fit in fits
        for trunk in fit.model.members[fit.name].trunks
    }

    def compile_ahead(unwanted: threading.Event) -> None:
        for trunk, dataset in trunks.items():
            if sharing.has_threads() and not unwanted.is_set():
                trunk.compile_ahead(dataset)  # a failure here shows when its features are computed

    with threads.in_background(compile_ahead), contextlib.ExitStack() as running:
        for _, level in itertools.groupby(sorted(fits, key=lambda f: f.depth), lambda f: f.depth):
            running.close()
            running.enter_context(sharing.running(schedule.jobs(list(level))))
        yield


class _Schedule:
    def __init__(
        self,
        fits: Sequence[Fit],
        done: Callable[[Fit, Result | TrainingError], None],
        objective: Objective | None,
        optimiser: optax.GradientTransformation | None,
    ) -> None:
        self.done, self.objective, self.optimiser = done, objective, optimiser
        self._inputs = {part for fit in fits for part in fit.inputs}
        self._built_on: dict[Fit, Result | TrainingError] = {}
        # By program: the first member to need it, whose compiled functions the others use.
        self._owners: dict[str, MemberTrainer] = {}
        self._programs: dict[str, Programs] = {}

    def jobs(self, fits: list[Fit]) -> Iterator[sharing.Job]:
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

    def _jobs_of_one_program(self, group: dict[Fit, MemberTrainer]) -> Iterator[sharing.Job]:
        first = next(iter(group.values()))
        owner = self._owners.setdefault(name := _program_name(first), first)
        waiting: list[Fit] = []
        for fit, member in group.items():
            member.inference = owner.inference
            finished = member_work.read_finished(fit.folders.checkpoints)
            if all(hosts.gather_json(finished is not None)) and finished:
                log.info("%s is already trained.", fit.title)
                member.compute_features(training=False)
                yield functools.partial(self._score, fit, member, *finished), 0
            elif member.recipe.members[fit.name].selection:
                member.compute_features(training=True)
                yield functools.partial(self._select, fit, member), 0
            else:
                waiting.append(fit)
        if not waiting:
            return
        objective = self.objective or build_objective(first.recipe.train)
        if name not in self._programs:
            self._programs[name] = Programs(owner, objective, self.optimiser)
        members, columns = [group[fit] for fit in waiting], objective.columns()
        # An objective's columns may have other levels in each split, and so other programs.
        alike = not columns or len({own.whole_batch(columns).levels for own in members}) == 1
        for member in members:
            member.compute_features(training=True)
            member.initialiser = owner.initialiser
        width, size, runner_for = sharing.arrange(members, self._programs[name], alike)

        def train(fits: list[Fit], unwanted: threading.Event) -> None:
            lanes = [
                Lane(fit.title, group[fit], group[fit].whole_batch(columns), fit.folders)
                for fit in fits
            ]
            loop.train(lanes, runner_for([lane.member for lane in lanes]), unwanted)
            for fit, lane in zip(fits, lanes, strict=True):
                if lane.failure:
                    self._end(fit, lane.failure)
                else:
                    self._keep(fit, lane.member, lane.best, lane.history.epochs)

        for start in range(0, len(waiting), width):
            yield functools.partial(train, waiting[start : start + width]), size

    def _select(self, fit: Fit, member: MemberTrainer, *_: Any) -> None:
        self._keep(fit, member, member.select(), [])

    def _keep(
        self, fit: Fit, member: MemberTrainer, variables: Variables, epochs: list[Epoch]
    ) -> None:
        if fit.keep:
            hosts.on_leader(lambda: member_work.keep(fit.folders.checkpoints, variables, epochs))
        self._score(fit, member, variables, epochs)

    def _score(
        self, fit: Fit, member: MemberTrainer, variables: Variables, epochs: list[Epoch], *_: Any
    ) -> None:
        try:
            scores = {split: member.probabilities(variables, split) for split in (VALIDATION, TEST)}
        except TrainingError as failure:
            self._end(fit, failure)
        else:
            self._end(fit, Result(variables, epochs, scores))

    def _end(self, fit: Fit, result: Result | TrainingError) -> None:
        if fit in self._inputs:
            self._built_on[fit] = result
        self.done(fit, result)


def _program_name(member: MemberTrainer) -> str:
    spec = member.recipe.train
    rates = [getattr(spec, key) for key in RATES] if is_registered(spec) else []
    return storage.digest(settings_of(member.recipe, member.name, as_program=True), rates)
