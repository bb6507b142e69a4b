"""A small vision transformer as a backbone: `plugins = ["own_transformer.py"]`, `backbone = "vit"`."""

import flax.linen as nn

from jaxcovid import backbones

WIDTH = 48


class Patches(nn.Module):
    """Normalised RGB images, whose side is a multiple of 16, to tokens."""

    @nn.compact
    def __call__(self, images):
        count, side = len(images), images.shape[1] // 16
        patches = images.reshape(count, side, 16, side, 16, 3).swapaxes(2, 3)
        tokens = nn.Dense(WIDTH)(patches.reshape(count, side * side, -1))
        return tokens + self.param("positions", nn.initializers.normal(0.02), tokens.shape[1:])


class Block(nn.Module):
    """An argument named `train`, `training` or `deterministic` is filled in, and so are random keys."""

    @nn.compact
    def __call__(self, tokens, train):
        dropout = nn.Dropout(0.1, deterministic=not train)
        tokens += dropout(nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(tokens)))
        hidden = nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(tokens)))
        return tokens + dropout(nn.Dense(WIDTH)(hidden))


def convert(tensors):
    """A weights file's tensors, named such as `blocks.0.Dense_0.kernel`, as variables by stage."""
    params = {}
    for name, tensor in tensors.items():
        *path, last = name.replace("blocks.", "block").split(".")
        place = params
        for key in path:
            place = place.setdefault(key, {})
        place[last] = tensor
    return {"params": params}


# A recipe can cut or tune it at any stage. A square number of tokens is a map to the heads.
stages = {"patches": Patches(), "block0": Block(), "block1": Block()}
backbones.register_backbone("vit", stages, convert=convert)
