"""The layers above a backbone. Each is an ordinary Linen module."""

from jaxcovid.heads.convlstm import ConvLSTM
from jaxcovid.heads.layers import BatchNorm, Dense, Dropout
from jaxcovid.heads.squeeze_excite import SqueezeExcite
from jaxcovid.heads.standard import StandardHead, build_head, register_head

__all__ = [
    "BatchNorm",
    "ConvLSTM",
    "Dense",
    "Dropout",
    "SqueezeExcite",
    "StandardHead",
    "build_head",
    "register_head",
]
