"""What every backbone is: a sequence of named stages that can be cut anywhere."""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np

from jaxcovid import ops
from jaxcovid.errors import InputError

Variables = dict[str, Any]


class Staged(nn.Module):
    """A network without its classifier, or a stretch of one.

    A stage is a block's name, or a prefix such as "layer2", which stands for its last block.

    Attributes:
        mean, std: The normalisation that the weights were trained with.
        after: Start after this stage, from its output. None starts from images.
        until: End with this stage. None runs to the end.
        batch_statistics: In training, its own batch norm learns from each batch.
    """

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    after: str | None = None
    until: str | None = None
    policy: ops.Policy = ops.FLOAT32
    batch_statistics: bool = True

    # Prefixes of the tensors in a weights file that belong to the classifier.
    classifier: ClassVar[tuple[str, ...]] = ()
    min_size: ClassVar[int] = 32

    def __call__(
        self, x: jax.Array, batch: ops.BatchContext | None = None, *, grid: int = 0
    ) -> jax.Array:
        """The last stage's output.

        Args:
            x: Grey images `[batch, H, W]` from 0 to 255, or normalised RGB `[batch, H, W, 3]`.
                With `after` set, that stage's output.
            batch: Given in training. "batch_stats" must then be mutable.
            grid: Average the output to maps of this many cells a side.
        """
        raise NotImplementedError

    @nn.nowrap
    def stages(self) -> list[str]:
        raise NotImplementedError

    @nn.nowrap
    def convert(self, tensors: Mapping[str, np.ndarray]) -> Variables:
        """A weights file's tensors as the whole network's variables."""
        raise NotImplementedError

    @nn.nowrap
    def shapes(self, size: int) -> Variables:
        """The variables of a network that starts from images of this size, as shapes."""
        images = jax.ShapeDtypeStruct((1, size, size), np.uint8)
        return dict(jax.eval_shape(self.init, jax.eval_shape(jax.random.key, 0), images))

    @nn.nowrap
    def random_variables(self, size: int, seed: int) -> Variables:
        images = np.zeros((1, size, size), np.uint8)
        return jax.device_get(dict(jax.jit(self.init)(jax.random.key(seed), images)))

    @nn.nowrap
    def prepare(self, variables: Variables, shape: tuple[int, ...]) -> Variables:
        """Variables for inference that are fastest on grey images of this shape."""
        return variables

    @nn.nowrap
    def span(self) -> slice:
        """The blocks that run."""
        return slice(*(self.depth(stage) if stage else None for stage in (self.after, self.until)))

    @nn.nowrap
    def depth(self, stage: str) -> int:
        """How many blocks have run at the end of a stage."""
        return self._positions(stage)[-1] + 1

    @nn.nowrap
    def stage_before(self, stage: str) -> str | None:
        """The block before a stage's first, or None if the stage opens the network."""
        first = self._positions(stage)[0]
        return self.stages()[first - 1] if first else None

    @nn.nowrap
    def _positions(self, stage: str) -> list[int]:
        names = self.stages()
        matches = [i for i, name in enumerate(names) if f"{name}.".startswith(f"{stage}.")]
        if not matches:
            raise InputError(
                f"{type(self).__name__} has no stage {stage!r}. Choose from: {', '.join(names)}."
            )
        return matches
