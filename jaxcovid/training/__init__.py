"""Objectives, one train step and one loop, over any number of devices and hosts."""

from jaxcovid.training.batches import Batch
from jaxcovid.training.fitting import Trained, fit
from jaxcovid.training.members import MemberTrainer
from jaxcovid.training.objectives import Objective, register_objective
from jaxcovid.training.optimisers import register_optimiser

__all__ = [
    "Batch",
    "MemberTrainer",
    "Objective",
    "Trained",
    "fit",
    "register_objective",
    "register_optimiser",
]
