"""Loops that suit a device."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxcovid.ops.policy import Policy

State = TypeVar("State")


def repeat_while(
    goes_on: Callable[[State], jax.Array],
    advance: Callable[[Any, State], State],
    state: State,
    limit: int,
    policy: Policy,
) -> State:
    """`state = advance(round, state)` for as long as `goes_on(state)`, in at most `limit` rounds.

    A GPU would ask the host about every round. So an accelerator runs them all, and keeps the state
    as it is once the condition fails.
    """
    if policy.hardware.is_cpu:
        return jax.lax.while_loop(
            lambda now: (now[0] < limit) & goes_on(now[1]),
            lambda now: (now[0] + 1, advance(*now)),
            (0, state),
        )[1]

    def masked(number: jax.Array, old: State) -> State:
        wanted = goes_on(old)
        return jax.tree.map(
            lambda new, old: old if new is old else jnp.where(wanted, new, old),
            advance(number, old),
            old,
        )

    return jax.lax.fori_loop(0, limit, masked, state)
