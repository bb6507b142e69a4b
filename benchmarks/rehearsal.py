"""Go through a job as on an accelerator that is not at hand, with each program lowered and none run.

The job's own code asks for the programs, so they are the ones that it would run there.
"""

import contextlib
import dataclasses
import functools
import math
from unittest import mock

import jax
import numpy as np

from jaxcovid import backbones, data, models, training
from jaxcovid.backbones import cnn
from jaxcovid.inference.model import finish
from jaxcovid.models import Target, starting_weights
from jaxcovid.runtime import devices, memory
from jaxcovid.training import loop, member_work

# Larger outputs are stood in for by one number.
FILLED_SIZE = 1 << 18


@dataclasses.dataclass
class Lowered:
    """One program for one set of shapes.

    Attributes:
        in_axes: As given to `pmap`. None for a program on one device that runs once.
        calls: 0 if it was only tried for its memory.
    """

    name: str
    exported: jax.export.Exported
    arguments: tuple
    in_axes: tuple | None
    donate: tuple
    calls: int = 0


class Rehearsal(contextlib.ExitStack):
    """Within it, jaxcovid takes this target for the hardware at hand.

    Args:
        bytes_to_run: Of a `Lowered`, for a target whose memory is known.
        platforms: What to lower for, as `jax.export` names it.

    Attributes:
        waits, epochs: How often a training loop read the result of the very last call that it sent,
            which leaves a device idle, and how many epochs it ran.
    """

    def __init__(self, target, bytes_to_run=None, platforms=("cuda",)):
        super().__init__()
        self.target, self.bytes_to_run, self.platforms = target, bytes_to_run, platforms
        self.programs, self.waits, self.epochs = [], 0, 0
        self._latest, self._rng = [], np.random.default_rng(0)

    def __enter__(self):
        run = loop.Loop.run

        def counting_waits(own, unwanted):
            def read(tree, get=jax.device_get):
                self.waits += any(x is y for x in jax.tree.leaves(tree)[:1] for y in self._latest)
                return get(tree)

            with mock.patch.object(own.runner, "split", lambda tree: split(read(tree))):
                split = functools.partial(type(own.runner).split, own.runner)
                ended = run(own, unwanted)
            self.epochs += max(lane.epochs_sent for lane in own.lanes)
            return ended

        def mapped(function, _, in_axes, out_axes=0, *, donate=(), **__):
            program = jax.pmap(function, devices.AXIS, in_axes=in_axes, out_axes=out_axes)
            return self._stand_in(function.__name__, program, in_axes, donate)

        def load(name, _, load=backbones.load, **options):
            return load(name, False, **options)  # a program is the same for any weights

        for owner, name, value in (
            (backbones, "load", load),
            (cnn, "initial_value", lambda _, shape, __: np.ones(shape, np.float32)),
            (Target, "local", lambda: self.target),
            (Target, "hasty", lambda _, function: self._stand_in(function.__name__, function)),
            (devices, "mapped", mapped),
            (devices, "replicate", lambda tree: tree),
            (devices, "shard", lambda tree: tree),
            (devices, "PIECE_BYTES", 1 << 60),
            (memory, "bytes_to_run", lambda own, *given: self.bytes_to_run(own.lowered(*given))),
            (starting_weights, "MANY_WEIGHTS", math.inf),
            (member_work, "keep", lambda *_: None),
            (loop.Loop, "run", counting_waits),
        ):
            self.enter_context(mock.patch.object(owner, name, value))
        return self

    def _stand_in(self, name, function, in_axes=None, donate=()):
        known = {}

        def lowered(*arguments):
            shapes = jax.eval_shape(lambda: arguments)
            leaves, structure = jax.tree.flatten(shapes)
            if (key := (structure, *((x.shape, x.dtype) for x in leaves))) not in known:
                export = jax.export.export(jax.jit(function), platforms=self.platforms)
                known[key] = Lowered(name, export(*shapes), shapes, in_axes, donate)
                self.programs.append(known[key])
            return known[key]

        def call(*arguments):
            program = lowered(*arguments)
            program.calls += 1
            self._latest = outputs = list(map(self._made_up, program.exported.out_avals))
            return program.exported.out_tree.unflatten(outputs)

        call.lowered = lowered
        return call

    def _made_up(self, like):
        if like.size > FILLED_SIZE:
            return np.broadcast_to(np.ones((), like.dtype), like.shape)
        return jax.device_put((1 + self._rng.random(like.shape)).astype(like.dtype))


def train_and_predict(folder, recipe, images=0, maps=0):
    """What `train` runs, then `predict` on this many images, and Grad-CAM on that many."""
    splits = data.load_splits(folder, recipe)
    ensemble = models.build_model(recipe, splits.task)
    trained = training.fit(ensemble, splits)
    if images:
        model = finish(ensemble, splits, trained.variables, trained.scores["validation"])
        blank = np.zeros((max(images, maps), recipe.data.size, recipe.data.size), np.uint8)
        model.score(blank.__getitem__, images)
        if maps:
            list(model.maps(blank.__getitem__, np.zeros(maps, np.int32)))
