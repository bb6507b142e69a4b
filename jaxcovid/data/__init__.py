"""Images, collections, splits, caches, augmentation and enhancement."""

from jaxcovid.data.collections import read_collection
from jaxcovid.data.images import read_array, read_image

__all__ = ["read_array", "read_collection", "read_image"]
