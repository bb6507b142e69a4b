"""A head of your own. In a recipe: `plugins = ["own_head.py"]`, `head.kind = "attention"`."""

import flax.linen as nn

from jaxcovid import heads


class AttentionPool(nn.Module):
    """A weighted mean over the map, with learned weights. `head.options` sets the fields."""

    hidden: int = 32

    @nn.compact
    def __call__(self, maps, batch):
        # `batch` is None outside training. These two layers use it to ignore padding, and to
        # give the same result on any number of devices.
        cells = heads.BatchNorm()(maps, batch).reshape(len(maps), -1, maps.shape[-1])
        weights = nn.softmax(nn.Dense(1)(nn.tanh(nn.Dense(self.hidden)(cells))), axis=1)
        return heads.Dropout(0.1)((weights * cells).sum(1), batch)


heads.register_head("attention", AttentionPool)
