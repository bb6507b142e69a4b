"""Random changes to images, made on the device."""

import jax
import jax.numpy as jnp

from jaxcovid import settings


def augment(images: jax.Array, keys: jax.Array, spec: settings.Augment) -> jax.Array:
    """`[batch, size, size]` from 0 to 255, with one key an image, to the same in float32."""
    return jax.vmap(lambda image, key: _one(image, key, spec))(images.astype(jnp.float32), keys)


def _one(image: jax.Array, key: jax.Array, spec: settings.Augment) -> jax.Array:
    mirror, flip, turn, half_turn, rotate, shear, zoom, down, right, brightness = (
        jax.random.uniform(key, (10,), jnp.float32, -1, 1)
    )
    if spec.mirror:
        image = jnp.where(mirror > 0, image[:, ::-1], image)
    if spec.flip:
        image = jnp.where(flip > 0, image[::-1], image)
    if spec.quarter_turns:
        image = jnp.where(turn > 0, jnp.rot90(image), image)
        image = jnp.where(half_turn > 0, image[::-1, ::-1], image)
    if spec.rotate or spec.shear or spec.zoom or spec.shift:
        size, centre = len(image), (len(image) - 1) / 2
        y, x = (jnp.indices(image.shape, jnp.float32) - centre) / (1 + zoom * spec.zoom)
        x = x + y * jnp.tan(jnp.radians(shear * spec.shear))
        angle = jnp.radians(rotate * spec.rotate)
        rows = y * jnp.cos(angle) - x * jnp.sin(angle) + centre + down * spec.shift * size
        columns = y * jnp.sin(angle) + x * jnp.cos(angle) + centre + right * spec.shift * size
        image = jax.scipy.ndimage.map_coordinates(image, [rows, columns], order=1, mode="nearest")
    return jnp.clip(image * (1 + brightness * spec.brightness), 0, 255)
