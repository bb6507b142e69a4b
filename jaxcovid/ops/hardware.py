"""Which number formats and convolution paths suit the device at hand."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Precision = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class Policy:
    """How layers compute. Parameters are float32 under every policy.

    Attributes:
        bfloat16: Round the operands of products and convolutions to bfloat16.
        tuned: Use the CPU paths of this package on a CPU. False leaves every layer to XLA.
    """

    bfloat16: bool = False
    tuned: bool = True

    @property
    def cpu_paths(self) -> bool:
        return self.tuned and on_cpu()

    @property
    def operands(self) -> DTypeLike:
        return jnp.bfloat16 if self.bfloat16 else jnp.float32

    @property
    def activations(self) -> DTypeLike:
        # A CPU has no elementwise bfloat16 arithmetic: it would convert at every operation.
        return jnp.float32 if self.cpu_paths else self.operands

    @property
    def for_heads(self) -> "Policy":
        # A head uses each weight for a few rows only, so on a CPU rounding it costs more than it saves.
        return Policy(False, self.tuned) if on_cpu() else self

    @property
    def precision(self) -> jax.lax.Precision | None:
        # Left alone, accelerators round float32 operands to TF32 or bfloat16.
        return None if self.bfloat16 or on_cpu() else jax.lax.Precision.HIGHEST


FLOAT32 = Policy()
STOCK = Policy(tuned=False)


def choose_policy(precision: Precision = "auto") -> Policy:
    """The fastest policy at a precision. "auto" is bfloat16 where the hardware multiplies it."""
    if precision not in ("auto", "float32", "bfloat16"):
        raise ValueError(f"precision must be auto, float32 or bfloat16, not {precision!r}")
    return Policy(bfloat16=_has_bfloat16() if precision == "auto" else precision == "bfloat16")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cpu_features() -> dict[str, bool]:
    return np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]


def _has_bfloat16() -> bool:
    if on_cpu():
        return cpu_features().get("AVX512BF16", False)
    # NVIDIA GPUs before Ampere only emulate it.
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return capability.split(".")[0] not in ("5", "6", "7")
