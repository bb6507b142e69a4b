"""The tuned inference path of a backbone on its own."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid import ops
from jaxcovid.backbones.stages import Staged, Variables
from jaxcovid.backbones.weights import load
from jaxcovid.errors import InputError
from jaxcovid.runtime import threads


def extractor(
    name: str,
    pretrained: bool = True,
    *,
    weights: str | Path | None = None,
    stage: str | None = None,
    precision: ops.Precision = "auto",
) -> Callable[[Any], jax.Array]:
    """A jitted function from uint8 `[batch, H, W]` to float32 maps `[batch, h, w, channels]`.

    `precision="auto"` multiplies in bfloat16 on hardware that has it. See `load` for the rest.

    Example:
        >>> extract = extractor("mobilenet_v2", pretrained=False, stage="blocks.1")
        >>> extract(np.zeros((3, 64, 64), np.uint8)).shape
        (3, 16, 16, 24)
    """
    module, variables = load(name, pretrained, weights=weights, stage=stage)
    return compile_inference(module.clone(policy=ops.choose_policy(precision)), variables)


def compile_inference(module: Staged, variables: Variables) -> Callable[[Any], jax.Array]:
    """`extractor` for any backbone and variables."""
    target = module.policy.hardware
    forward = jax.jit(lambda prepared, x: ops.pool_to_grid(module.apply(prepared, x), 0))  # type: ignore[arg-type]
    tuned = target.tune(forward)

    @functools.lru_cache(maxsize=2)
    def prepared(shape: tuple[int, ...]) -> Variables:
        with jax.core.eval_context():  # real arrays, even when first called under a transform
            return module.prepare(variables, shape)

    def extract(images: Any) -> jax.Array:
        if images.ndim != 3 or images.dtype != np.uint8 or min(images.shape[1:]) < module.min_size:
            raise InputError(
                f"Expected uint8 [batch, H, W] with sides of {module.min_size} or more, "
                f"not {images.dtype} {list(images.shape)}."
            )
        streams, most = target.streams, target.images_per_call
        # One form for a few images, and one for many.
        weights = prepared((most if len(images) >= streams * most else 1, *images.shape[1:]))
        if isinstance(images, jax.core.Tracer) or not module.policy.cpu_paths:
            return forward(weights, images)
        if len(images) < 2:
            with jax.core.eval_context():
                return tuned(weights, images)
        images = np.asarray(images)
        rounds = -(-len(images) // (streams * most))
        step = -(-len(images) // (streams * rounds))

        def run(start: int) -> np.ndarray:
            # The last part overlaps the one before, so that every part has one shape.
            first = min(start, len(images) - step)
            return np.asarray(tuned(weights, images[first : first + step]))[start - first :]

        parts = threads.map_ahead(run, range(0, len(images), step), streams)
        return jnp.asarray(np.concatenate(list(parts)))

    return extract
