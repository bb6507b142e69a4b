"""Pretrained convolutional networks as Linen modules, which can be cut at any stage."""

from jaxcovid.backbones.base import Backbone, Variables, prepare
from jaxcovid.backbones.extraction import compile_inference, extractor
from jaxcovid.backbones.layers import Layers
from jaxcovid.backbones.registry import REGISTRY, lookup, register_backbone
from jaxcovid.backbones.weights import load, locate_weights, variables_of

__all__ = [
    "REGISTRY",
    "Backbone",
    "Layers",
    "Variables",
    "compile_inference",
    "extractor",
    "load",
    "locate_weights",
    "lookup",
    "prepare",
    "register_backbone",
    "variables_of",
]
