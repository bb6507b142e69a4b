"""A per-user cache of compiled programs, so that a second run starts at once."""

import functools
import os
import platform

import jax
import numpy as np

from jaxcovid import storage


@functools.cache
def keep_compiled_programs() -> None:
    """Turn JAX's persistent cache on, unless the user has set it up or the folder is read-only."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    # A home folder may be shared by machines that cannot run each other's code.
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    folder = storage.cache_root() / "programs" / storage.digest(platform.machine(), features)
    try:
        storage.cache_root().mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
