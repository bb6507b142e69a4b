"""The order in which a batch meets a network's blocks, and how many batches run at once."""

from collections.abc import Callable, Sequence

import jax

from jaxcovid.ops.hardware import Policy, on_cpu
from jaxcovid.threads import core_count

Block = Callable[[jax.Array], jax.Array]

# Maps with more pixels than this fill a core's cache on their own.
SMALL_MAP_PIXELS = 256


def chain(blocks: Sequence[Block], x: jax.Array, policy: Policy) -> jax.Array:
    """Apply blocks in order. They must treat the images of a batch independently.

    A CPU takes large maps one image at a time, so that activations stay in cache, and small
    maps all together, so that the heavy late weights are read once.
    """
    remaining = list(blocks)

    def large_maps(image: jax.Array) -> jax.Array:
        image = image[None]
        while remaining and image.shape[1] * image.shape[2] > SMALL_MAP_PIXELS:
            image = remaining.pop(0)(image)
        return image[0]

    if policy.cpu_paths and len(x) > 1:
        x = jax.lax.map(large_maps, x)
    for block in remaining:
        x = block(x)
    return x


def streams() -> int:
    """How many threads should call a compiled network at once.

    One image's layers are too small to share among cores, so a CPU runs one batch on each.
    """
    return max(core_count() // jax.local_device_count(), 1) if on_cpu() else 1


def images_per_call() -> int:
    """The batch that keeps one device busy in inference."""
    return 8 if on_cpu() else 128
