"""A backbone of your own. In a recipe: `plugins = ["own_backbone.py"]`, `backbone = "strided"`."""

import flax.linen as nn

from jaxcovid import backbones


class Strided(backbones.Backbone):
    """Three strided convolutions. A recipe can cut or tune it at any block."""

    widths: tuple[int, ...] = (16, 32, 64)

    @nn.nowrap
    def blocks(self):
        for number, width in enumerate(self.widths, 1):
            yield f"block{number}", block(f"block{number}", width)


def block(name, width):
    # Layers of `net` take the tuned path, and their names are those of a weights file's tensors.
    def apply(net, x):
        return net.conv(x, f"{name}.conv", width, 3, stride=2, norm=f"{name}.bn", act=nn.relu)

    return apply


# With `timm_name="..."` its weights would come from the hub. Without, it starts at random.
backbones.register_backbone("strided", Strided())
