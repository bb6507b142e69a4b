"""Images, collections, splits, caches, augmentation and enhancement."""

from typing import TYPE_CHECKING, Any

from jaxcovid.data.collections import read_collection
from jaxcovid.data.io.images import read_array, read_image

if TYPE_CHECKING:
    from jaxcovid.data.loading import load_splits

__all__ = ["load_splits", "read_array", "read_collection", "read_image"]


def __getattr__(name: str) -> Any:
    if name != "load_splits":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxcovid.data.loading import load_splits  # reading an image should not start JAX

    return load_splits
