"""A member's compiled programs, and the form of its step that fits a device's memory."""

import dataclasses
import functools
from typing import Any

import jax
import optax

from jaxcovid.backbones import Variables
from jaxcovid.errors import InputError
from jaxcovid.models.networks import Arrays
from jaxcovid.runtime import devices, hosts, memory, threads
from jaxcovid.runtime.progress import log
from jaxcovid.training import gradients, validation
from jaxcovid.training.batches import Batch
from jaxcovid.training.knobs import Knobs
from jaxcovid.training.members import MemberTrainer
from jaxcovid.training.objectives import Objective
from jaxcovid.training.optimisers import build_optimiser
from jaxcovid.training.step import Report, Shard, State, Step
from jaxcovid.training.validation import Best, Truth


class Programs:
    """They serve all members that differ from this one only in data and `Knobs`."""

    def __init__(
        self,
        member: MemberTrainer,
        objective: Objective,
        optimiser: optax.GradientTransformation | None,
    ) -> None:
        recipe, policy = member.recipe, member.model.policy
        from_recipe = functools.partial(build_optimiser, recipe.train, member.pretrained())
        self.name, self.target = member.name, policy.hardware
        self.step = step = Step(
            *(
                member.network,
                objective,
                (lambda _: optimiser) if optimiser else from_recipe,
                policy,
            ),
            augment=recipe.augment,
            averaging=recipe.train.average,
            gradients=gradients.fastest_gradients,
        )
        task, plateaus = member.model.task, recipe.train.schedule == "plateau"

        def start(variables: Variables, batch: Batch, knobs: Knobs) -> tuple[State, Best]:
            return step.start(variables, batch, knobs), Best.before_training(variables)

        def end_epoch(best: Best, now: Any, scored: Any) -> Any:
            return validation.judge(task, plateaus, best, now, scored)

        def stacked_steps(
            state: State, turn: tuple[jax.Array, Shard], data: Arrays
        ) -> tuple[State, Report]:
            shard = jax.tree.map(lambda x: x[0], turn[1]._replace(data=data))
            return step.repeat(state, turn[0], shard)

        def stacked_end_epoch(best: Best, own: tuple[State, jax.Array, Truth], data: Arrays) -> Any:
            state, places, truth = own
            variables = step.variables(state)

            def logits(rows: jax.Array) -> jax.Array:
                return step.network.run(variables, tuple(x[0, rows] for x in data)).logits

            scored = jax.lax.map(logits, places), truth
            return end_epoch(best, (variables, state.rate_scale), scored)

        target = self.target
        self.start = threads.first_call_alone(target.hasty(start))
        self.variables = jax.jit(step.variables) if step.averaging else step.variables
        self.end_epoch = threads.first_call_alone(
            devices.mapped(
                end_epoch,
                target,
                (None, None, 0),
                None,
                donate=(0,),
                few=member.initialiser.is_small,
            )
        )
        self.stacked_steps = devices.map_lanes(stacked_steps, target, donate=True)
        self.stacked_end_epoch = devices.map_lanes(stacked_end_epoch, target, donate=True)
        self._steps = map_steps(step)
        self._first_call_alone = threads.first_call_alone(self._steps)

    def steps(self, state: State, count: jax.Array, shard: Shard, taken: int) -> devices.Program:
        """`Step.repeat`, in a form that fits the device with such arguments and `taken` more bytes.

        Every form gives the same gradient.
        """
        if not self.target.memory:
            return self._first_call_alone
        room, images = int(memory.USABLE * self.target.memory) - taken, shard.indices.shape[-1]

        def bytes_for(program: devices.Program) -> int:
            return max(hosts.gather_json(memory.bytes_to_run(program, state, count, shard)))

        # The weights' gradient takes as much as they do, for any batch.
        fixed = memory.bytes_of((state, state.params)) + memory.bytes_of(shard) // len(
            shard.indices
        )
        needed = bytes_for(self._steps)
        for step, way in self._leaner(images, (room - fixed) / max(needed - fixed, 1)):
            if needed <= room:
                break
            log.info("%s needs %s of %s, so it %s.", self.name, _gb(needed), _gb(room), way)
            self.step, self._steps = step, map_steps(step)
            needed = bytes_for(self._steps)
        if needed <= room:
            return self._steps
        at_once = self.step.micro_batch or images
        fitting = int(at_once * (room - fixed) / max(needed - fixed, 1) * memory.USABLE)
        remedy = "Not even one image fits: lower data.size, or use a smaller head or backbone"
        if fitting > 0:
            remedy = (
                f"Set train.batch_size={fitting * jax.device_count()}, with "
                f"train.accumulate={-(-images // fitting)} to keep the size of an update"
            )
        raise InputError(
            f"A batch of {self.name} needs {_gb(needed)} on each device, which has {_gb(room)} "
            f"for it. {remedy}."
        )

    def _leaner(self, images: int, share: float) -> list[tuple[Step, str]]:
        """Steps that need ever less memory. About `share` of this one's activations fit."""
        step, ways = self.step, []
        if gradients.allows_micro_batches(step):
            most = max((step.micro_batch or images) * min(share, 1), 1)
            for size in range(min(int(most), images - 1), 0, -1):
                if images % size == 0:
                    step = dataclasses.replace(step, micro_batch=size)
                    ways.append((step, f"adds up its gradient from {size} images at a time"))
        elif any(step.network.backbones()) and not step.recompute:
            way = "computes its blocks again in the backward pass"
            ways.append((dataclasses.replace(step, recompute=True), way))
        return ways


def map_steps(step: Step) -> devices.Program:
    """`step.repeat`, with each batch over every device of every host. The state is donated."""

    def steps(state: State, count: jax.Array, shard: Shard) -> tuple[State, Report]:
        return step.repeat(state, count, shard)

    return devices.mapped(steps, step.policy.hardware, (None, None, 0), None, donate=(0,))


def _gb(size: int) -> str:
    return f"{max(size, 0) / 1e9:.3g} GB"
