"""What an objective is."""

from typing import Any, ClassVar

import flax.linen as nn
import jax

from jaxcovid.models.networks import Output
from jaxcovid.training.batches import Batch

LossAndMetrics = tuple[jax.Array, dict[str, jax.Array]]
STATE = "state"


class Objective(nn.Module):
    """A Linen module from a whole batch's outputs to a loss and named metrics, which are logged.

    Its parameters are trained with the network's, and its variables in the collection "state" are
    carried from step to step. Neither is part of the model. On several devices it still sees the
    whole batch, so it may compare rows freely.
    """

    # True promises that it has no state, and that its results add up over any parts of a batch, as
    # `batch.mean` does. It can then be given a few rows at a time, which is faster on a CPU.
    rowwise: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.rowwise = vars(cls).get("rowwise", False)  # a parent cannot promise it for a subclass

    @nn.nowrap
    def columns(self) -> tuple[str, ...]:
        """The columns that it needs in `batch.columns`: "source", "patient" or a label table's."""
        return ()

    def __call__(self, output: Output, batch: Batch) -> LossAndMetrics:
        raise NotImplementedError
