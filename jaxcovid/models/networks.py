"""The trained part of a member: from its trunks' outputs to logits."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxcovid import ops
from jaxcovid.backbones import Staged, Variables
from jaxcovid.heads import Dense
from jaxcovid.tasks import Task

Arrays = tuple[jax.Array, ...]
# How Flax names the variables of `Single.backbone` and of `Composite.parts`.
BACKBONE, PART = "backbone", "parts_"


class Output(NamedTuple):
    logits: jax.Array
    features: jax.Array  # the vector that the logits are computed from


class Network(nn.Module):
    """A classifier in two halves, so that Grad-CAM can look at the feature maps between them."""

    @nn.nowrap
    def walk(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Network"]]:
        """This network and all within it, each with the path of its variables."""
        yield path, self
        for index, part in enumerate(getattr(self, "parts", ())):
            yield from part.walk((*path, f"{PART}{index}"))

    @nn.nowrap
    def backbones(self) -> list[Staged | None]:
        """For each input, the tuned stretch that reads it, if any."""
        return [own.backbone for _, own in self.walk() if isinstance(own, Single)]

    def maps(self, inputs: Arrays, batch: ops.BatchContext | None = None) -> Arrays:
        raise NotImplementedError

    def classify(self, maps: Arrays, batch: ops.BatchContext | None = None) -> Output:
        raise NotImplementedError

    def origins(self) -> Arrays:
        """For each map, the value of each channel that the head reads as nothing there."""
        raise NotImplementedError

    def __call__(self, inputs: Arrays, batch: ops.BatchContext | None = None) -> Output:
        return self.classify(self.maps(inputs, batch), batch)

    @nn.nowrap
    def run(self, variables: Variables, inputs: Arrays) -> Output:
        """Inference."""
        return self.apply(variables, inputs)  # type: ignore[return-value]


class Single(Network):
    """The tuned stretch of one backbone, if any, then a head and the class layer.

    Attributes:
        grid: Average the maps to this many cells a side before the head. 0 leaves them.
    """

    backbone: Staged | None
    head: nn.Module
    output: Dense
    grid: int = 0

    def maps(self, inputs: Arrays, batch: ops.BatchContext | None = None) -> Arrays:
        x = inputs[0] if self.backbone is None else self.backbone(inputs[0], batch)
        return (ops.as_maps(x),)

    def classify(self, maps: Arrays, batch: ops.BatchContext | None = None) -> Output:
        features = self.head(ops.pool_to_grid(maps[0], self.grid, self.output.policy), batch)
        return Output(self.output(features), features)

    def origins(self) -> Arrays:
        standardised: Variables = self.head.get_variable("batch_stats", "standardise", {})
        return (standardised.get("mean", jnp.zeros(())),)


class Composite(Network):
    """A network over other members' networks, of which it holds its own copies."""

    parts: Sequence[Network]

    def maps(self, inputs: Arrays, batch: ops.BatchContext | None = None) -> Arrays:
        return tuple(one for part, own in self._share(inputs) for one in part.maps(own, batch))

    def origins(self) -> Arrays:
        return tuple(origin for part in self.parts for origin in part.origins())

    def outputs(self, maps: Arrays, batch: ops.BatchContext | None = None) -> list[Output]:
        return [part.classify(own, batch) for part, own in self._share(maps)]

    @nn.nowrap
    def _share(self, arrays: Arrays) -> list[tuple[Network, Arrays]]:
        rest = iter(arrays)
        return [(part, tuple(next(rest) for _ in part.backbones())) for part in self.parts]


class Joined(Composite):
    """Integrated stacking: a head on the parts' joined scores or features, trained with them."""

    head: nn.Module
    output: Dense
    join: Literal["scores", "features"]
    task: Task

    def classify(self, maps: Arrays, batch: ops.BatchContext | None = None) -> Output:
        vectors = [
            self.task.probabilities(output.logits) if self.join == "scores" else output.features
            for output in self.outputs(maps, batch)
        ]
        features = self.head(jnp.concatenate(vectors, axis=1)[:, None, None], batch)
        return Output(self.output(features), features)
