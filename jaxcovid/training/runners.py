"""Two ways to run one step on the devices: a fit over all of them, or many fits side by side."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxcovid.backbones import Variables
from jaxcovid.data.manifest import VALIDATION
from jaxcovid.models.networks import Arrays
from jaxcovid.runtime import devices, threads
from jaxcovid.training.batches import Batch
from jaxcovid.training.feeding import Feeder
from jaxcovid.training.gradients import fastest_gradients
from jaxcovid.training.knobs import Knobs
from jaxcovid.training.members import FROZEN_ROWS_PER_CALL, MemberTrainer
from jaxcovid.training.objectives import Objective
from jaxcovid.training.optimisers import build_optimiser
from jaxcovid.training.step import Shard, State, Step

# A lane's next steps: how many, and their data. None if it has none.
Turn = tuple[np.int32, Shard] | None


class Programs:
    """A member's compiled programs. They serve all that differ from it only in data and `Knobs`."""

    def __init__(
        self,
        member: MemberTrainer,
        objective: Objective,
        optimiser: optax.GradientTransformation | None,
    ) -> None:
        recipe, policy, target = member.recipe, member.model.policy, member.model.policy.hardware
        from_recipe = functools.partial(build_optimiser, recipe.train, member.pretrained())
        self.step = step = Step(
            *(member.network, objective, (lambda _: optimiser) if optimiser else from_recipe),
            augment=recipe.augment,
            averaging=recipe.train.average,
            gradients=functools.partial(fastest_gradients, policy),
        )

        def repeat(state: State, turn: tuple[jax.Array, Shard], data: Arrays) -> State:
            shard = jax.tree.map(lambda x: x[0], turn[1]._replace(data=data))
            return step.repeat(state, turn[0], shard)

        def validate(state: State, places: jax.Array, data: Arrays) -> tuple[jax.Array, Variables]:
            variables = step.variables(state)

            def logits(rows: jax.Array) -> jax.Array:
                return step.network.run(variables, tuple(x[0, rows] for x in data)).logits

            return jax.lax.collapse(jax.lax.map(logits, places), 0, 2), variables

        self.start = threads.first_call_alone(target.hasty(step.start))
        self.repeat = threads.first_call_alone(devices.map_training(step.repeat, target))
        self.repeat_lanes = devices.map_lanes(repeat, target, donate=True)
        self.validate_lanes = devices.map_lanes(validate, target)


class Runner:
    """One fit, with each batch spread over all the devices of all hosts."""

    def __init__(
        self, programs: Programs, feeder: Feeder, members: Sequence[MemberTrainer]
    ) -> None:
        self.programs, self.feeder, self.members = programs, feeder, members

    def start(self, member: MemberTrainer, whole: Batch) -> tuple[State, Variables]:
        """A member's first state, and its variables."""
        plan, recipe = member.plan, member.recipe
        knobs = Knobs.of(recipe.train, plan.steps * recipe.train.epochs, recipe.seed)
        variables = jax.device_get(member.initialise())
        sample = jax.tree.map(lambda x: x[: len(plan.rows)], whole)
        return self.programs.start(variables, sample, knobs), variables

    def join(self, trees: Sequence[Any]) -> Any:
        """One tree on the devices, from one for each lane."""
        return devices.replicate(trees[0])

    def split(self, tree: Any) -> list[Any]:
        return [tree]

    def repeat(self, state: State, turns: Sequence[Turn]) -> State:
        return self.programs.repeat(state, *turns[0])  # type: ignore[misc]

    def validate(self, state: State) -> list[tuple[np.ndarray, Variables]]:
        """Each lane's logits for its validation images, and the variables that gave them."""
        variables = self.programs.step.variables(state)
        return [(self.members[0].logits(variables, VALIDATION), variables)]


class Stack(Runner):
    """Fits side by side under `vmap`, `depth` of them on each device. Their data must be resident.

    Args:
        peers: The members of all the stacks that are to share its programs.
    """

    def __init__(
        self,
        programs: Programs,
        feeder: Feeder,
        members: Sequence[MemberTrainer],
        peers: Sequence[MemberTrainer],
        depth: int,
    ) -> None:
        super().__init__(programs, feeder, members)
        self._shape = (jax.local_device_count(), depth)
        held = np.unique(np.concatenate([peer.rows[VALIDATION] for peer in peers]))
        longest = max(len(peer.rows[VALIDATION]) for peer in peers)
        size = min(longest, FROZEN_ROWS_PER_CALL)
        places = [np.searchsorted(held, member.rows[VALIDATION]) for member in members]
        self._places = self.join([np.resize(own, (-(-longest // size), size)) for own in places])
        self._validation = feeder.upload(held[None], np.zeros((1, len(held)), int))

    def join(self, trees: Sequence[Any]) -> Any:
        def stacked(*leaves: Any) -> np.ndarray:
            shape = (*self._shape, *np.shape(leaves[0]))
            return np.resize(np.stack(leaves), shape)  # spare lanes repeat the first ones

        return devices.shard(jax.tree.map(stacked, *trees))

    def split(self, tree: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(jax.device_get(tree))
        places = list(np.ndindex(self._shape))[: len(self.members)]
        return [jax.tree.unflatten(structure, [x[*place, ...] for x in leaves]) for place in places]

    def repeat(self, state: State, turns: Sequence[Turn]) -> State:
        _, any_shard = next(filter(None, turns))
        filled = [turn or (np.int32(0), any_shard) for turn in turns]
        own = self.join([(count, shard._replace(data=())) for count, shard in filled])
        return self.programs.repeat_lanes(state, own, any_shard.data)

    def validate(self, state: State) -> list[tuple[np.ndarray, Variables]]:
        outputs = self.split(self.programs.validate_lanes(state, self._places, self._validation))
        return [
            (logits[: len(member.rows[VALIDATION])], variables)
            for member, (logits, variables) in zip(self.members, outputs, strict=True)
        ]
