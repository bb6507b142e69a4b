"""Pretrained networks as Linen modules, which can be cut at any stage."""

from jaxcovid.backbones.cnn import Backbone
from jaxcovid.backbones.extraction import compile_inference, extractor
from jaxcovid.backbones.layers import Layers
from jaxcovid.backbones.registry import REGISTRY, lookup, register_backbone
from jaxcovid.backbones.stages import Staged, Variables
from jaxcovid.backbones.weights import load, locate_weights, variables_of

__all__ = [
    "REGISTRY",
    "Backbone",
    "Layers",
    "Staged",
    "Variables",
    "compile_inference",
    "extractor",
    "load",
    "locate_weights",
    "lookup",
    "register_backbone",
    "variables_of",
]
