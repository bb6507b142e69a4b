"""The order in which a batch meets a network's blocks."""

from collections.abc import Callable, Sequence

import jax

from jaxcovid.ops.policy import Policy

Block = Callable[[jax.Array], jax.Array]

HEAVY_PARAMETERS = 8_000_000


def chain(blocks: Sequence[Block], x: jax.Array, small_map: int, policy: Policy) -> jax.Array:
    """Apply blocks in order. They must treat the images of a batch independently.

    A CPU takes maps of more than `small_map` pixels one image at a time, so that activations stay
    in cache, and smaller ones all together, so that the heavy late weights are read once.
    """
    remaining = list(blocks)

    def large_maps(image: jax.Array) -> jax.Array:
        image = image[None]
        while remaining and image.shape[1] * image.shape[2] > small_map:
            image = remaining.pop(0)(image)
        return image[0]

    if policy.cpu_paths and len(x) > 1:
        # A backward pass recomputes each image, which is cheaper than storing them all.
        x = jax.lax.map(jax.checkpoint(large_maps, prevent_cse=False), x)
    for block in remaining:
        x = block(x)
    return x


def micro_batch(images: int, parameters: int, policy: Policy) -> int | None:
    """How many of a step's images to differentiate at a time, or None for all at once.

    Each part adds to a whole gradient, so more parameters, or faster products, call for larger parts.
    """
    wanted: tuple[int, ...]
    wanted = (2, 3, 1) if parameters < HEAVY_PARAMETERS else (4, 5, 3, 2, 1)
    if policy.bfloat16:
        wanted = (*range(min(images - 1, 8), 3, -1), *wanted)
    size = next(size for size in wanted if images % size == 0)
    return size if policy.cpu_paths and size < images else None
