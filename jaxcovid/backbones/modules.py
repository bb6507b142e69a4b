"""Ordinary Linen modules as a backbone, one for each stage."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from jaxcovid import ops
from jaxcovid.backbones.stages import Staged, Variables

Converter = Callable[[Mapping[str, np.ndarray]], Variables]


@dataclass(frozen=True, eq=False)
class Parts:
    """Holds the modules, which Flax would rename if they were fields."""

    by_stage: Mapping[str, nn.Module]
    converter: Converter | None = None


class Modules(Staged):
    """The first reads normalised RGB, and each later one the output of the one before.

    Each stage's variables lie under its name.
    """

    parts: Parts = Parts({})

    @nn.nowrap
    def stages(self) -> list[str]:
        return list(self.parts.by_stage)

    @nn.compact
    def __call__(
        self, x: jax.Array, batch: ops.BatchContext | None = None, *, grid: int = 0
    ) -> jax.Array:
        if self.after is None and x.ndim == 3:
            x = (x[..., None] / np.float32(255) - np.float32(self.mean)) / np.float32(self.std)  # type: ignore[arg-type]
        for name, module in list(self.parts.by_stage.items())[self.span()]:
            x = module.clone(parent=self, name=name, _deep_clone=True)(x, **_flags(module, batch))
        return ops.pool_to_grid(x, grid, self.policy) if grid else x

    @nn.nowrap
    def convert(self, tensors: Mapping[str, np.ndarray]) -> Variables:
        if self.parts.converter is None:
            return unflatten_dict(dict(tensors), "/")
        return self.parts.converter(tensors)


def _flags(module: nn.Module, batch: ops.BatchContext | None) -> dict[str, Any]:
    """Whichever of the usual ways to be told of training the module takes."""
    training, taken = batch is not None, inspect.signature(module.__call__).parameters  # type: ignore[operator]
    flags = {"train": training, "training": training, "deterministic": not training, "batch": batch}
    return {name: value for name, value in flags.items() if name in taken}
