"""The trained part of a member: from its trunks' outputs to logits."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxcovid import ops
from jaxcovid.backbones import Backbone, Variables
from jaxcovid.heads import Dense

Arrays = tuple[jax.Array, ...]
# How Flax names the variables of `Single.backbone` and of `Composite.parts`.
BACKBONE, PART = "backbone", "parts_"


class Output(NamedTuple):
    logits: jax.Array
    features: jax.Array  # the vector that the logits are computed from


class Network(nn.Module):
    """A classifier in two halves, so that Grad-CAM can look at the feature maps between them."""

    @nn.nowrap
    def input_count(self) -> int:
        raise NotImplementedError

    def maps(self, inputs: Arrays, batch: ops.Batch | None = None) -> Arrays:
        raise NotImplementedError

    def classify(self, maps: Arrays, batch: ops.Batch | None = None) -> Output:
        raise NotImplementedError

    def origins(self) -> Arrays:
        """For each map, the value of each channel that the head reads as nothing there."""
        raise NotImplementedError

    def __call__(self, inputs: Arrays, batch: ops.Batch | None = None) -> Output:
        return self.classify(self.maps(inputs, batch), batch)

    @nn.nowrap
    def run(self, variables: Variables, inputs: Arrays) -> Output:
        """Inference."""
        return self.apply(variables, inputs)  # type: ignore[return-value]


class Single(Network):
    """The tuned stretch of one backbone, if any, then a head and the class layer.

    Attributes:
        grid: Average the maps to this many cells a side before the head. 0 leaves them.
        batch_statistics: The backbone's batch norm learns from each batch in training.
    """

    backbone: Backbone | None
    head: nn.Module
    output: Dense
    grid: int = 0
    batch_statistics: bool = False

    @nn.nowrap
    def input_count(self) -> int:
        return 1

    def maps(self, inputs: Arrays, batch: ops.Batch | None = None) -> Arrays:
        if self.backbone is None:
            return inputs
        return (self.backbone(inputs[0], batch if self.batch_statistics else None),)

    def classify(self, maps: Arrays, batch: ops.Batch | None = None) -> Output:
        features = self.head(ops.pool_to_grid(maps[0], self.grid), batch)
        return Output(self.output(features), features)

    def origins(self) -> Arrays:
        standardised: Variables = self.head.get_variable("batch_stats", "standardise", {})
        return (standardised.get("mean", jnp.zeros(())),)


class Composite(Network):
    """A network over other members' networks, of which it holds its own copies."""

    parts: Sequence[Network]

    @nn.nowrap
    def input_count(self) -> int:
        return sum(part.input_count() for part in self.parts)

    def maps(self, inputs: Arrays, batch: ops.Batch | None = None) -> Arrays:
        return tuple(one for part, own in self._share(inputs) for one in part.maps(own, batch))

    def origins(self) -> Arrays:
        return tuple(origin for part in self.parts for origin in part.origins())

    def outputs(self, maps: Arrays, batch: ops.Batch | None = None) -> list[Output]:
        return [part.classify(own, batch) for part, own in self._share(maps)]

    @nn.nowrap
    def _share(self, arrays: Arrays) -> list[tuple[Network, Arrays]]:
        rest = iter(arrays)
        return [(part, tuple(next(rest) for _ in range(part.input_count()))) for part in self.parts]


class Joined(Composite):
    """Integrated stacking: a head on the parts' joined scores or features, trained with them."""

    head: nn.Module
    output: Dense
    join: Literal["scores", "features"]

    def classify(self, maps: Arrays, batch: ops.Batch | None = None) -> Output:
        vectors = [
            nn.softmax(output.logits) if self.join == "scores" else output.features
            for output in self.outputs(maps, batch)
        ]
        features = self.head(jnp.concatenate(vectors, axis=1)[:, None, None], batch)
        return Output(self.output(features), features)
