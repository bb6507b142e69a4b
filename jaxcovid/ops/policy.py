"""Which number formats and convolution paths suit a device."""

from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxcovid.runtime.target import Target

Precision = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class Policy:
    """How layers compute. Parameters are float32 under every policy.

    Attributes:
        bfloat16: Round the operands of products and convolutions to bfloat16.
        tuned: Use this package's own paths for the hardware. False leaves every layer to XLA.
        target: The hardware. A recipe's layers are given theirs; None is the one at hand.
    """

    bfloat16: bool = False
    tuned: bool = True
    target: Target | None = None

    @property
    def hardware(self) -> Target:
        return self.target or Target.local()

    @property
    def cpu_paths(self) -> bool:
        return self.tuned and self.hardware.is_cpu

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
        return replace(self, bfloat16=False) if self.hardware.is_cpu else self

    @property
    def precision(self) -> jax.lax.Precision | None:
        # Left alone, accelerators round float32 operands to TF32 or bfloat16.
        return None if self.bfloat16 or self.hardware.is_cpu else jax.lax.Precision.HIGHEST


FLOAT32 = Policy()
STOCK = Policy(tuned=False)


def choose_policy(precision: Precision = "auto", target: Target | None = None) -> Policy:
    """The fastest policy at a precision. "auto" is bfloat16 where the hardware multiplies it."""
    if precision not in ("auto", "float32", "bfloat16"):
        raise ValueError(f"precision must be auto, float32 or bfloat16, not {precision!r}")
    target = target or Target.local()
    return Policy(target.bfloat16 if precision == "auto" else precision == "bfloat16", True, target)
