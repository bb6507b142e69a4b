"""Backbones and heads put together as the members of an ensemble."""

from jaxcovid.models.ensemble import Ensemble
from jaxcovid.models.networks import Output
from jaxcovid.models.starting_weights import build_model
from jaxcovid.runtime.target import Target

__all__ = ["Ensemble", "Output", "Target", "build_model"]
