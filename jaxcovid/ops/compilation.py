"""The compiler's options, and a per-user cache of its programs for a quick second start."""

import functools
import os
import platform
from collections.abc import Callable
from typing import Any

import jax

from jaxcovid import storage
from jaxcovid.ops.hardware import cpu_features, on_cpu


def with_full_vectors(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A jitted or pmapped function, compiled for all 512 bits of a CPU's vectors, not XLA's 256.

    The result cannot be called under a transform. `options` are `jax.jit`'s.
    """
    if not (on_cpu() and cpu_features().get("AVX512BF16")) or jax.process_count() > 1:
        return function
    return jax.jit(function, compiler_options={"xla_cpu_prefer_vector_width": 512}, **options)


@functools.cache
def keep_compiled_programs() -> None:
    """Turn JAX's persistent cache on, unless the user has set it up or the folder is read-only."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    # A home folder may be shared by machines that cannot run each other's code.
    features = cpu_features()
    folder = storage.cache_root() / "programs" / storage.digest(platform.machine(), features)
    try:
        storage.cache_root().mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
