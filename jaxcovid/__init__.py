"""From a folder of chest X-rays to a fused, honestly evaluated model. For research, not diagnosis.

Names are imported on first use, so that `import jaxcovid` does not start JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcovid.errors import InputError

if TYPE_CHECKING:
    from jaxcovid import backbones, data, fusion, heads, ops
    from jaxcovid.pipeline.audit import audit
    from jaxcovid.pipeline.demo import demo
    from jaxcovid.pipeline.evaluate import evaluate
    from jaxcovid.pipeline.fuse import fuse
    from jaxcovid.pipeline.model_files import load
    from jaxcovid.pipeline.recipes import load_recipe, recipes
    from jaxcovid.pipeline.train import train

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "audit",
    "backbones",
    "data",
    "demo",
    "evaluate",
    "fuse",
    "fusion",
    "heads",
    "load",
    "load_recipe",
    "ops",
    "recipes",
    "train",
]

_PACKAGES = ("backbones", "data", "fusion", "heads", "ops")
_PIPELINE_MODULES = {"load": "model_files", "load_recipe": "recipes"}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"jaxcovid.{name}")
    if name in __all__:
        module = _PIPELINE_MODULES.get(name, name)
        return getattr(importlib.import_module(f"jaxcovid.pipeline.{module}"), name)
    raise AttributeError(f"module 'jaxcovid' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
