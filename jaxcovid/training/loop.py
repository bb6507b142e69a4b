"""The one training loop: epochs, validation, early stopping and checkpoints."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxcovid import settings
from jaxcovid.backbones import Variables
from jaxcovid.errors import TrainingError
from jaxcovid.runtime import devices, hosts, progress
from jaxcovid.runtime.target import Target
from jaxcovid.training.checkpoints import Checkpoints
from jaxcovid.training.feeding import Feeder
from jaxcovid.training.history import Epoch, History, Logs
from jaxcovid.training.step import State, Step

PLATEAU_EPOCHS = 2
PLATEAU_FACTOR = 0.5


class Folders(NamedTuple):
    checkpoints: Path
    logs: Path

    def below(self, name: str) -> "Folders":
        return Folders(self.checkpoints / name, self.logs / name)


@dataclasses.dataclass(frozen=True)
class Loop:
    """`validate` gives the `validation_loss` and `validation_accuracy` of some variables."""

    name: str
    spec: settings.Train
    step: Step
    feeder: Feeder
    validate: Callable[[Variables], Epoch]
    target: Target

    def run(self, state: State, folders: Folders) -> tuple[Variables, list[Epoch]]:
        """Train, from the latest checkpoint if there is one. Returns the best epoch's variables."""
        spec, plan, history = self.spec, self.feeder.plan, History()
        checkpoints = Checkpoints(folders.checkpoints, spec.checkpoint_seconds)
        best = jax.tree.map(np.array, self.step.variables(state))
        if restored := checkpoints.restore({"state": state, "best": best}):
            state, best, history = restored[0]["state"], restored[0]["best"], History(**restored[1])
            progress.log.info("%s: resuming in epoch %d.", self.name, len(history.epochs) + 1)
        state, number = devices.replicate(state), int(state.step)
        saved, restored = number if restored else None, None
        repeat = devices.map_training(self.step.repeat, self.target)
        images = int((plan.rows >= 0).sum()) * (spec.epochs - len(history.epochs))
        images -= int(history.running.get("images", 0))

        with contextlib.ExitStack() as stack:
            advance = stack.enter_context(progress.bar(f"Training {self.name}", images))
            if jax.process_count() == 1:  # after a failure, several hosts would wait for each other
                stack.callback(checkpoints.close)
            logs = hosts.is_leader() and stack.enter_context(contextlib.closing(Logs(folders.logs)))
            while (epoch := len(history.epochs)) < spec.epochs:
                if 0 < spec.patience <= history.epochs_since_best:
                    break
                for count, shard in self.feeder.epoch(epoch, number - epoch * plan.steps):
                    if checkpoints.is_due() and number != saved:
                        tree = {"state": state, "best": best}
                        checkpoints.save(number, tree, dataclasses.asdict(history))
                    started = time.monotonic()
                    state = repeat(state, count, shard)
                    totals, number = jax.device_get(state.totals), int(state.step)
                    self._require_finite(
                        totals["loss"], f"epoch {epoch + 1}, step {number}", shard.data
                    )
                    history.add(totals | {"seconds": time.monotonic() - started})
                    advance(int(totals["images"]))
                validation = self.validate(self.step.variables(state))
                self._require_finite(
                    validation["validation_loss"], f"validation after epoch {epoch + 1}"
                )
                history.end_epoch(validation)
                if history.epochs_since_best == 0:
                    best = jax.tree.map(np.array, self.step.variables(state))
                elif spec.schedule == "plateau" and history.epochs_since_best % PLATEAU_EPOCHS == 0:
                    state = state._replace(rate_scale=state.rate_scale * PLATEAU_FACTOR)
                accuracy = history.epochs[history.best]["validation_accuracy"]
                advance(
                    0, f"best epoch {history.best + 1} of {epoch + 1}: validation {accuracy:.1%}"
                )
                if logs:
                    logs.update(history)
        checkpoints.close()
        return best, history.epochs

    def _require_finite(self, loss: float, when: str, data: tuple[jax.Array, ...] = ()) -> None:
        if np.isfinite(loss):
            return
        cause = "its frozen backbone gives features that are not finite. Check the weights file"
        if all(np.isfinite(x).all() for x in data):
            cause = (
                f"the weights diverged. Lower train.learning_rate (now {self.spec.learning_rate:g}) "
                f"or train.backbone_learning_rate (now {self.spec.backbone_learning_rate:g})"
            )
        raise TrainingError(f"The loss of {self.name} became NaN or infinite in {when}: {cause}.")
