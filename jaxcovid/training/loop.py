"""The one training loop: epochs, validation, early stopping and checkpoints."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxcovid import progress
from jaxcovid.backbones import Variables
from jaxcovid.errors import TrainingError
from jaxcovid.training import hosts, parallel
from jaxcovid.training.checkpoints import Checkpoints
from jaxcovid.training.feeding import Feeder
from jaxcovid.training.history import History, Logs
from jaxcovid.training.step import State, Trainer

PLATEAU_EPOCHS = 2
PLATEAU_FACTOR = 0.5


class Folders(NamedTuple):
    checkpoints: Path
    logs: Path


def fit(
    name: str,
    trainer: Trainer,
    variables: Variables,
    feeder: Feeder,
    validate: Callable[[Variables], tuple[float, float]],
    folders: Folders,
) -> tuple[Variables, History]:
    """Train, from the latest checkpoint if there is one. Returns the best epoch's variables.

    Args:
        validate: Gives the validation loss and accuracy of some variables.
    """
    spec, per_epoch = trainer.optimiser.spec, feeder.lanes.steps
    checkpoints, history = Checkpoints(folders.checkpoints, spec.checkpoint_seconds), History()
    state = parallel.replicate(jax.jit(trainer.start)(variables))
    best = _on_host(state.variables)
    del variables
    if restored := checkpoints.restore((state, best)):
        (state, best), notes = restored
        state, history = parallel.replicate(state), History(**notes)
        progress.log.info("%s: resuming in epoch %d.", name, len(history.epochs) + 1)
    run_steps = parallel.map_training(trainer.steps)
    step = int(state.step)
    saved = step if restored else None
    del restored
    images = int((feeder.lanes.rows >= 0).sum()) * (spec.epochs - len(history.epochs))

    with contextlib.ExitStack() as stack:
        advance = stack.enter_context(
            progress.bar(f"Training {name}", images - int(history.running[2]))
        )
        if jax.process_count() == 1:  # after a failure, several hosts would wait for each other
            stack.callback(checkpoints.wait)
        logs = (
            stack.enter_context(contextlib.closing(Logs(folders.logs)))
            if hosts.is_leader()
            else None
        )
        while (
            len(history.epochs) < spec.epochs and not 0 < spec.patience <= history.epochs_since_best
        ):
            epoch = len(history.epochs)
            for count, shard in feeder.epoch(epoch, step - epoch * per_epoch):
                if checkpoints.is_due() and step != saved:
                    checkpoints.save(step, (state, best), dataclasses.asdict(history))
                started = time.monotonic()
                state, totals = run_steps(state, count, shard)
                loss, right, seen = jax.device_get(totals)
                step = int(state.step)
                if not np.isfinite(loss):
                    raise _divergence(name, trainer, f"epoch {epoch + 1}, step {step}", shard.data)
                history.add(loss, right, seen, time.monotonic() - started)
                advance(int(seen))
            loss, accuracy = validate(state.variables)
            if not np.isfinite(loss):
                raise _divergence(name, trainer, f"validation after epoch {epoch + 1}", ())
            history.end_epoch(loss, accuracy)
            state, best = _after_epoch(state, best, history, spec.schedule)
            kept = history.epochs[history.best]
            advance(
                0,
                f"best epoch {kept['epoch']} of {epoch + 1}: validation {kept['validation_accuracy']:.1%}",
            )
            if logs:
                logs.update(history)
    checkpoints.wait()
    return best, history


def _after_epoch(
    state: State, best: Variables, history: History, schedule: str
) -> tuple[State, Variables]:
    if history.epochs_since_best == 0:
        return state, _on_host(state.variables)
    if schedule == "plateau" and history.epochs_since_best % PLATEAU_EPOCHS == 0:
        state = state._replace(rate_scale=state.rate_scale * PLATEAU_FACTOR)
    return state, best


def _on_host(variables: Variables) -> Variables:
    return jax.tree.map(np.array, variables)


def _divergence(
    name: str, trainer: Trainer, when: str, data: tuple[jax.Array, ...]
) -> TrainingError:
    spec = trainer.optimiser.spec
    if all(np.isfinite(x).all() for x in data):
        cause = (
            f"the weights diverged. Lower train.learning_rate (now {spec.learning_rate:g}) or "
            f"train.backbone_learning_rate (now {spec.backbone_learning_rate:g})"
        )
    else:
        cause = "its frozen backbone gives features that are not finite. Check the weights file"
    return TrainingError(f"The loss of {name} became NaN or infinite in {when}: {cause}.")
