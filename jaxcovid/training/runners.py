"""Two ways to run one step on the devices: a fit over all of them, or many fits side by side.

Nothing here waits for a device, once the first call has been made.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcovid.data.manifest import VALIDATION
from jaxcovid.runtime import devices, memory
from jaxcovid.training.batches import GAP, Batch
from jaxcovid.training.feeding import Feeder
from jaxcovid.training.knobs import Knobs
from jaxcovid.training.members import FROZEN_ROWS_PER_CALL, MemberTrainer
from jaxcovid.training.programs import Programs
from jaxcovid.training.step import Report, Shard, State
from jaxcovid.training.validation import Best, Truth, ValidationSet

# A lane's next steps: how many, and their data. None if it has none.
Turn = tuple[np.int32, Shard] | None


class Runner:
    """One fit, with each batch spread over all the devices of all hosts.

    Attributes:
        state, best: On the devices, for all its lanes, once it has been given them by `begin`.
    """

    state: State
    best: Best

    def __init__(
        self, programs: Programs, feeder: Feeder, members: Sequence[MemberTrainer]
    ) -> None:
        self.programs, self.feeder, self.members = programs, feeder, members
        self._steps: devices.Program | None = None

    def start(self, member: MemberTrainer, whole: Batch) -> tuple[State, Best]:
        """A member before training."""
        plan, recipe = member.plan, member.recipe
        knobs = Knobs.of(recipe.train, plan.steps * recipe.train.epochs, recipe.seed)
        sample = jax.tree.map(lambda x: x[: len(plan.rows)], whole)
        return self.programs.start(member.initialise(), sample, knobs)

    def begin(self, lanes: Sequence[tuple[State, Best]]) -> None:
        self.state, self.best = devices.replicate(lanes[0])
        self._validation = ValidationSet(self.members[0], self.best.variables)

    def split(self, tree: Any) -> list[Any]:
        """One tree on the host for each lane."""
        return [jax.device_get(tree)]

    def repeat(self, turns: Sequence[Turn]) -> Report:
        count, shard = next(filter(None, turns))
        arguments = self.state, devices.replicate(count), devices.shard(shard)
        taken = 0 if self._steps else memory.bytes_of(self.best) + self._validation.size
        self._steps = self._steps or self.programs.steps(*arguments, taken)
        self.state, report = self._steps(*arguments)
        return report

    def end_epoch(self) -> dict[str, jax.Array]:
        """Gives the validation metrics."""
        variables = self.programs.variables(self.state)
        now, scored = (variables, self.state.rate_scale), self._validation.score(variables)
        return self._judged(*self.programs.end_epoch(self.best, now, scored))

    def _judged(self, best: Best, rate_scale: jax.Array, metrics: Any) -> dict[str, jax.Array]:
        self.state, self.best = self.state._replace(rate_scale=rate_scale), best
        return metrics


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

        def places_and_truth(member: MemberTrainer) -> tuple[np.ndarray, Truth]:
            own = member.rows[VALIDATION]
            rows = np.pad(own, (0, longest + -longest % size - len(own)), constant_values=GAP)
            return np.searchsorted(held, rows).astype(np.int32).reshape(-1, size), Truth.of(
                member, rows
            )

        self._places, self._truth = self._join(list(map(places_and_truth, members)))
        self._data = feeder.upload(held[None], np.zeros((1, len(held)), int))

    def begin(self, lanes: Sequence[tuple[State, Best]]) -> None:
        self.state, self.best = self._join(jax.device_get(lanes))

    def split(self, tree: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(jax.device_get(tree))
        places = list(np.ndindex(self._shape))[: len(self.members)]
        return [jax.tree.unflatten(structure, [x[*place, ...] for x in leaves]) for place in places]

    def repeat(self, turns: Sequence[Turn]) -> Report:
        _, any_shard = next(filter(None, turns))
        filled = [turn or (np.int32(0), any_shard) for turn in turns]
        own = self._join([(count, shard._replace(data=())) for count, shard in filled])
        self.state, report = self.programs.stacked_steps(self.state, own, any_shard.data)
        return report

    def end_epoch(self) -> dict[str, jax.Array]:
        own = self.state, self._places, self._truth
        return self._judged(*self.programs.stacked_end_epoch(self.best, own, self._data))

    def _join(self, trees: Sequence[Any]) -> Any:
        def stacked(*leaves: Any) -> np.ndarray:
            shape = (*self._shape, *np.shape(leaves[0]))
            return np.resize(np.stack(leaves), shape)  # spare lanes repeat the first ones

        return devices.shard(jax.tree.map(stacked, *trees))
