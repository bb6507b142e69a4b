"""What every backbone is: a sequence of named blocks that can be cut anywhere."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid import ops
from jaxcovid.backbones.layers import PREPARED, Layers
from jaxcovid.errors import InputError

Variables = dict[str, Any]
Block = Callable[[Layers, jax.Array], jax.Array]
Blocks = Iterator[tuple[str, Block]]


class Backbone(nn.Module):
    """A pretrained network without its classifier, or a stretch of one.

    A stage is a block's name, or a prefix such as "layer2", which stands for its last block.

    Attributes:
        mean, std: The normalisation that the weights were trained with.
        after: Start after this stage, from its feature maps. None starts from images.
        until: End with this stage. None runs to the end.
    """

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    after: str | None = None
    until: str | None = None
    policy: ops.Policy = ops.FLOAT32

    epsilon: ClassVar[float] = 1e-5
    # Prefixes of the tensors in timm's file that belong to the classifier.
    classifier: ClassVar[tuple[str, ...]] = ()
    min_size: ClassVar[int] = 32

    @property
    def small_map(self) -> int:
        """Maps with more pixels than this fill a core's cache on their own. See `ops.chain`."""
        return 256

    @nn.nowrap
    def blocks(self) -> Blocks:
        """The whole network's blocks, in order."""
        raise NotImplementedError

    @nn.nowrap
    def stages(self) -> list[str]:
        return [name for name, _ in self.blocks()]

    @nn.nowrap
    def depth(self, stage: str) -> int:
        """How many blocks have run at the end of a stage."""
        return self._positions(stage)[-1] + 1

    @nn.nowrap
    def _positions(self, stage: str) -> list[int]:
        names = self.stages()
        matches = [i for i, name in enumerate(names) if f"{name}.".startswith(f"{stage}.")]
        if not matches:
            raise InputError(
                f"{type(self).__name__} has no stage {stage!r}. Choose from: {', '.join(names)}."
            )
        return matches

    @nn.nowrap
    def stage_before(self, stage: str) -> str | None:
        """The block before a stage's first, or None if the stage opens the network."""
        first = self._positions(stage)[0]
        return self.stages()[first - 1] if first else None

    @nn.compact
    def __call__(self, x: jax.Array, batch: ops.Batch | None = None, *, grid: int = 0) -> jax.Array:
        """Feature maps `[batch, h, w, channels]`.

        Args:
            x: Grey images `[batch, H, W]` from 0 to 255, or normalised RGB `[batch, H, W, 3]`.
                With `after` set, that stage's feature maps.
            batch: Train batch norm on this batch. "batch_stats" must then be mutable.
            grid: Average the maps to this many cells a side, while they are still in cache.
        """
        ready: Variables = self.get_variable(PREPARED, PREPARED, {})
        layers = Layers(self, self.policy, self.epsilon, batch, dict(ready))
        first = self.depth(self.after) if self.after else 0
        last = self.depth(self.until) if self.until else None
        blocks: list[Callable[[jax.Array], jax.Array]]
        blocks = [partial(block, layers) for _, block in list(self.blocks())[first:last]]
        blocks = [
            partial(self._as_input, layers),
            *blocks,
            *([partial(ops.pool_to_grid, cells=grid)] if grid else []),
        ]
        # A train step that prepares the weights itself has also cut the batch to size.
        if ready and not self.is_mutable_collection("batch_stats"):
            return ops.chain(blocks, x, self.small_map, self.policy)
        y = reduce(lambda y, block: block(y), blocks, x)
        if self.is_mutable_collection(PREPARED) and not self.is_initializing():
            self.put_variable(PREPARED, PREPARED, layers.prepared)
        whole = ready or batch is not None or self.is_initializing() or len(x) == 1
        if whole or not self.policy.cpu_paths:
            return y
        # That pass is dropped. It prepared the weights here, outside the loop over images.
        return ops.chain(blocks, x, self.small_map, self.policy)

    @nn.nowrap
    def _as_input(self, layers: Layers, x: jax.Array) -> jax.Array:
        if x.ndim == 3:
            return layers.colour(x, *np.array([self.mean, self.std], np.float32))
        return x.astype(self.policy.activations)


@partial(jax.jit, static_argnums=(0, 2))
def prepare(module: Backbone, variables: Variables, shape: tuple[int, ...]) -> Variables:
    """Variables for inference on grey `[batch, H, W]`, with all weight-only work done.

    They serve any batch, and are fastest at this one.
    """
    return dict(module.apply(variables, jnp.zeros(shape, jnp.uint8), mutable=PREPARED)[1])
