"""The one training loop: epochs, validation, early stopping and checkpoints, for fits in step."""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcovid.backbones import Variables
from jaxcovid.errors import TrainingError
from jaxcovid.runtime import hosts, progress, threads
from jaxcovid.training.batches import Batch
from jaxcovid.training.checkpoints import Checkpoints
from jaxcovid.training.feeding import Feeder
from jaxcovid.training.history import Epoch, History, Logs
from jaxcovid.training.members import MemberTrainer
from jaxcovid.training.runners import Runner
from jaxcovid.training.step import Shard, State

PLATEAU_EPOCHS = 2
PLATEAU_FACTOR = 0.5


class Folders(NamedTuple):
    checkpoints: Path
    logs: Path

    def below(self, name: str) -> "Folders":
        return Folders(self.checkpoints / name, self.logs / name)


class Lane:
    """One member's way through its epochs.

    Attributes:
        best: The variables of its best epoch so far.
        failure: Why it had to stop, if it did.
    """

    def __init__(self, title: str, member: MemberTrainer, whole: Batch, folders: Folders) -> None:
        self.title, self.member, self.whole, self.folders = title, member, whole, folders
        self.spec, self.history = member.recipe.train, History()
        self.checkpoints = Checkpoints(folders.checkpoints, self.spec.checkpoint_seconds)
        self.best: Variables = {}
        self.failure: TrainingError | None = None
        self._step, self._saved = 0, -1

    @property
    def goes_on(self) -> bool:
        patient = not 0 < self.spec.patience <= self.history.epochs_since_best
        return not self.failure and patient and len(self.history.epochs) < self.spec.epochs

    @property
    def images_left(self) -> int:
        epochs = self.spec.epochs - len(self.history.epochs)
        done = int(self.history.running.get("images", 0))
        return int((self.member.plan.rows >= 0).sum()) * epochs - done

    @property
    def note(self) -> str:
        epochs, best = self.history.epochs, self.history.best
        accuracy = epochs[best]["validation_accuracy"]
        return f"best epoch {best + 1} of {len(epochs)}: validation {accuracy:.1%}"

    def resume(self, state: State, variables: Variables) -> State:
        """The latest checkpoint's state if there is one, else this one."""
        self.best = jax.tree.map(np.array, variables)
        if restored := self.checkpoints.restore({"state": state, "best": self.best}):
            state, self.best = restored[0]["state"], restored[0]["best"]
            self.history, self._step = History(**restored[1]), int(state.step)
            self._saved = self._step
            progress.log.info("%s: resuming in epoch %d.", self.title, len(self.history.epochs) + 1)
        return state

    def save(self, state: State) -> None:
        if self._step != self._saved and not self.failure:
            tree = {"state": state, "best": self.best}
            self.checkpoints.save(self._step, tree, dataclasses.asdict(self.history))
            self._saved = self._step

    def shards(self, feeder: Feeder) -> Iterator[tuple[np.int32, Shard]]:
        """What is left of its epoch."""
        plan, epoch = self.member.plan, len(self.history.epochs)
        shards = feeder.epoch(plan, self.whole, epoch, self._step - epoch * plan.steps)
        return itertools.takewhile(lambda _: not self.failure, shards)

    def add(self, totals: Epoch, step: int, shard: Shard) -> None:
        self._step = step
        self.history.add(totals)
        if not np.isfinite(totals["loss"]):
            self._fail(f"epoch {len(self.history.epochs) + 1}, step {step}", shard.data)

    def end_epoch(self, logits: np.ndarray, variables: Variables) -> float:
        """Gives the factor by which its learning rate changes."""
        validation, history = self.member.judge(logits), self.history
        if not np.isfinite(validation["validation_loss"]):
            self._fail(f"validation after epoch {len(history.epochs) + 1}")
            return 1.0
        history.end_epoch(validation)
        if history.epochs_since_best == 0:
            self.best = jax.tree.map(np.array, variables)
        elif self.spec.schedule == "plateau" and history.epochs_since_best % PLATEAU_EPOCHS == 0:
            return PLATEAU_FACTOR
        return 1.0

    def _fail(self, when: str, data: tuple[Any, ...] = ()) -> None:
        cause = "its frozen backbone gives features that are not finite. Check the weights file"
        if all(np.isfinite(x).all() for x in data):
            cause = (
                f"the weights diverged. Lower train.learning_rate (now {self.spec.learning_rate:g}) "
                f"or train.backbone_learning_rate (now {self.spec.backbone_learning_rate:g})"
            )
        self.failure = TrainingError(
            f"The loss of {self.title} became NaN or infinite in {when}: {cause}."
        )


def train(lanes: Sequence[Lane], runner: Runner, unwanted: threading.Event) -> None:
    """Take each lane to its end, from its latest checkpoint, unless that event is set first."""
    state = runner.join([lane.resume(*runner.start(lane.member, lane.whole)) for lane in lanes])
    title = lanes[0].title + f" and {len(lanes) - 1} more" * (len(lanes) > 1)
    with contextlib.ExitStack() as stack:
        images = sum(lane.images_left for lane in lanes)
        advance = stack.enter_context(progress.bar(f"Training {title}", images))
        logs = {}
        for lane in lanes:
            if jax.process_count() == 1:  # after a failure, several hosts would wait for each other
                stack.callback(lane.checkpoints.close)
            if hosts.is_leader():
                logs[lane] = stack.enter_context(contextlib.closing(Logs(lane.folders.logs)))
        while any(lane.goes_on for lane in lanes):
            feeds = [lane.shards(runner.feeder) if lane.goes_on else () for lane in lanes]
            for turns in itertools.zip_longest(*feeds):
                if unwanted.is_set():
                    raise threads.UnwantedError
                if all(lane.checkpoints.is_due() for lane in lanes if lane.goes_on):
                    for lane, own in zip(lanes, runner.split(state), strict=True):
                        lane.save(own)
                started = time.monotonic()
                state = runner.repeat(state, turns)
                results = runner.split(jax.device_get((state.totals, state.step)))
                seconds = {"seconds": time.monotonic() - started}
                for lane, turn, (totals, step) in zip(lanes, turns, results, strict=True):
                    if turn:
                        lane.add(totals | seconds, int(step), turn[1])
                        advance(int(totals["images"]))
            factors = [np.float32(1)] * len(lanes)
            for place, outputs in enumerate(runner.validate(state)):
                if (lane := lanes[place]).goes_on:
                    factors[place] = np.float32(lane.end_epoch(*outputs))
                    if lane in logs:
                        logs[lane].update(lane.history)
            if min(factors) < 1:
                state = state._replace(rate_scale=state.rate_scale * runner.join(factors))
            if len(lanes) == 1 and not lanes[0].failure:
                advance(0, lanes[0].note)
    for lane in lanes:
        lane.checkpoints.close()
