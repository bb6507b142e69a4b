"""What training minimises, by name."""

from collections.abc import Callable

from jaxcovid import settings
from jaxcovid.errors import InputError
from jaxcovid.training.objectives.adversarial import Adversarial
from jaxcovid.training.objectives.base import Objective
from jaxcovid.training.objectives.cross_entropy import CrossEntropy
from jaxcovid.training.objectives.focal import Focal
from jaxcovid.training.objectives.group_dro import GroupDRO

_BUILT_IN = {
    "cross_entropy": CrossEntropy,
    "focal": Focal,
    "group_dro": GroupDRO,
    "adversarial": Adversarial,
}
OBJECTIVES: dict[str, Callable[..., Objective]] = dict(_BUILT_IN)


def register_objective(name: str, build: Callable[..., Objective]) -> None:
    """Make `build(**train.objective_options)` known to recipes as `train.objective`."""
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in objective: choose another name")
    OBJECTIVES[name] = build


def build_objective(spec: settings.Train) -> Objective:
    if spec.objective not in OBJECTIVES:
        raise InputError(
            f"There is no objective {spec.objective!r}. Choose from: {', '.join(OBJECTIVES)}; "
            "or add its plugin."
        )
    try:
        return OBJECTIVES[spec.objective](**spec.objective_options)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"train.objective_options do not suit {spec.objective}: {error}."
        ) from error
