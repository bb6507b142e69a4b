"""What a job runs on, in words."""

import importlib.util
import os
from pathlib import Path

import jax

from jaxcovid.runtime.progress import log
from jaxcovid.runtime.threads import core_count

NVIDIA_DRIVER = Path("/dev/nvidiactl")
DETERMINISTIC = "--xla_gpu_deterministic_ops"


def describe() -> str:
    """Such as "8 x NVIDIA H100 80GB HBM3, in 2 processes"."""
    device, count, processes = jax.local_devices()[0], jax.device_count(), jax.process_count()
    devices = f"{count} x {device.device_kind}"
    if device.platform == "cpu" and count == 1:
        devices = f"the CPU, with {core_count()} core{'s' * (core_count() > 1)}"
    return devices + f", in {processes} processes" * (processes > 1)


def warn_of_an_unused_gpu() -> None:
    if jax.default_backend() != "cpu" or jax.config.jax_platforms or not NVIDIA_DRIVER.exists():  # type: ignore[attr-defined]
        return
    if not importlib.util.find_spec("jax_plugins"):
        log.warning(
            "This machine has an NVIDIA GPU, but its JAX is for CPUs only. To use the GPU, run "
            "`pip install 'jax[cuda12]==%s'`. JAX_PLATFORMS=cpu stays on the CPU without this message.",
            jax.__version__,
        )


def use_deterministic_operations() -> None:
    """So that a GPU gives the same bits in every run. Call it before any other use of JAX."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {DETERMINISTIC}=true".strip()
