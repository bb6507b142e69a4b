"""Checked ways to build a measure.

Each raises a ValueError that names the fault. Under `jit`, `vmap` and `grad` the values are not
known, so only shapes are checked; invalid densities then give a lambda of NaN.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.fusion.lambda_solver import solve_lambda
from jaxcovid.fusion.measures import (
    MAX_TABLE_MEMBERS,
    Capacity,
    KAdditiveMeasure,
    LambdaMeasure,
    SymmetricMeasure,
)
from jaxcovid.fusion.mobius import inverse_mobius, member_count, membership

# Room for values that were computed in float32.
TOLERANCE = 1e-5


def lambda_measure(densities: Any) -> LambdaMeasure:
    """Sugeno's measure with `g({i}) = densities[i]`, from `[members]` or `[members, classes]`.

    Lambda solves `1 + lam = prod(1 + lam g_i)`. It is 0 if the densities sum to 1, in [-1, 0)
    if they sum to more, and positive if to less.

    Example:
        >>> round(float(lambda_measure([0.4, 0.25, 0.37, 0.2]).lam), 6)
        -0.4403
    """
    values = _numbers(densities, "densities")
    if isinstance(values, jax.Array):
        return LambdaMeasure(values, solve_lambda(values))
    _require((values >= 0) & (values <= 1), values, "densities", "is outside [0, 1]")
    if np.any(((values > 0).sum(0) < 2) & (values.max(0) < 1)):
        raise ValueError("no lambda-measure has these densities: two must be above 0, or one be 1")
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        # Near a sum of 1, rounding the densities to float32 would change lambda's leading digits.
        lam = np.asarray(solve_lambda(jax.device_put(values, _device_for_float64())))
    if np.any(lam > np.finfo(jnp.result_type(float)).max):
        raise ValueError("the densities are so small that lambda overflows")
    return LambdaMeasure(jnp.asarray(values), jnp.asarray(lam))


def capacity(values: Any) -> Capacity:
    """Any monotone measure, from `values[bitmask]` or `[bitmask, classes]`; bit i is member i.

    Example:
        >>> capacity([0.0, 0.3, 0.6, 1.0]).members
        2
    """
    table = _numbers(values, "values")
    members = member_count(len(table))
    if members > MAX_TABLE_MEMBERS:
        raise ValueError(f"a capacity has at most {MAX_TABLE_MEMBERS} members, not {members}")
    if isinstance(table, np.ndarray):
        _require_ends(table[0], table[-1])
        _require_monotone(table)
    return Capacity(jnp.asarray(table))


def symmetric_measure(levels: Any) -> SymmetricMeasure:
    """The measure `g(A) = levels[|A|]`, from `members + 1` levels that rise from 0 to 1.

    Example:
        >>> symmetric_measure([0.0, 0.0, 1.0, 1.0]).members  # its integrals are the median
        3
    """
    values = _numbers(levels, "levels")
    if isinstance(values, np.ndarray):
        _require_ends(values[0], values[-1])
        rising = np.diff(values, axis=0, prepend=0) >= -TOLERANCE
        _require(rising, values, "levels", "is below the level before it: not monotone")
    return SymmetricMeasure(jnp.asarray(values))


def k_additive_measure(
    masses: Mapping[Iterable[int], Any], *, members: int | None = None
) -> KAdditiveMeasure:
    """A measure from the Moebius masses of small subsets; k is the size of the largest.

    It needs no table, so it suits many members. `members` defaults to the highest index plus 1.

    Example:
        >>> k_additive_measure({(0,): 0.5, (1,): 0.75, (0, 1): -0.25}).table.tolist()
        [0.0, 0.5, 0.75, 1.0]
    """
    subsets = tuple(tuple(sorted({int(member) for member in subset})) for subset in masses)
    if not subsets or not all(subsets) or len(set(subsets)) < len(subsets):
        raise ValueError("masses needs subsets that are not empty, each named once")
    highest = max(subset[-1] for subset in subsets)
    members = highest + 1 if members is None else members
    if highest >= members or min(subset[0] for subset in subsets) < 0:
        raise ValueError(f"masses names a member outside 0 to {members - 1}")
    values = _numbers(list(masses.values()), "masses")
    if isinstance(values, np.ndarray):
        _require_ends(np.zeros(()), values.sum(0))
        for member in range(members):
            terms = {s: mass for s, mass in zip(subsets, values, strict=True) if member in s}
            if terms and np.any(_least_gain(member, terms) < -TOLERANCE):
                raise ValueError(f"not monotone: adding member {member} lowers the worth of a set")
    return KAdditiveMeasure(jnp.asarray(values), subsets, members)


def _device_for_float64() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return jax.local_devices()[0]


def _least_gain(member: int, terms: dict[tuple[int, ...], np.ndarray]) -> np.ndarray:
    """The least that `member` adds to any set, or a lower bound on it that is not negative."""
    bound = sum(mass if len(s) == 1 else np.minimum(mass, 0) for s, mass in terms.items())
    if np.all(bound >= -TOLERANCE) or max(map(len, terms)) <= 2:
        return np.asarray(bound)
    others = sorted({other for subset in terms for other in subset} - {member})
    if len(others) > MAX_TABLE_MEMBERS:
        raise ValueError(
            f"cannot show that the measure is monotone: member {member} has negative masses with "
            f"k above 2, and interacts with more than {MAX_TABLE_MEMBERS} others"
        )
    table = np.zeros((1 << len(others), *np.shape(bound)))
    for subset, mass in terms.items():
        table[sum(1 << others.index(other) for other in subset if other != member)] = mass
    return inverse_mobius(table).min(0)


def _numbers(values: Any, name: str) -> np.ndarray | jax.Array:
    """Float64 on the host where the values are known, else the traced array."""
    array: np.ndarray | jax.Array
    try:
        array = np.array(values, np.float64)
    except jax.errors.TracerArrayConversionError:
        array = jnp.asarray(values) * 1.0
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"{name} must be a vector, or one column per class, not {array.shape}")
    if isinstance(array, np.ndarray):
        _require(np.isfinite(array), array, name, "is NaN or infinite")
    return array


def _require(holds: np.ndarray, values: np.ndarray, name: str, fault: str) -> None:
    if not holds.all():
        index = tuple(np.argwhere(~holds)[0].tolist())
        raise ValueError(f"{name}{list(index)} = {values[index]:g} {fault}")


def _require_ends(empty: np.ndarray, whole: np.ndarray) -> None:
    if np.any(np.abs(empty) > TOLERANCE):
        raise ValueError(f"the empty set must be worth 0, not {empty}")
    if np.any(np.abs(whole - 1) > TOLERANCE):
        raise ValueError(f"the set of all members must be worth 1, not {whole}")


def _require_monotone(table: np.ndarray) -> None:
    inside = membership(member_count(len(table)))
    for member, within in enumerate(inside):
        falls = np.argwhere(table[within] < table[~within] - TOLERANCE)
        if len(falls):
            mask, column = np.flatnonzero(~within)[falls[0][0]], tuple(falls[0][1:])
            raise ValueError(
                f"not monotone: adding member {member} to {np.flatnonzero(inside[:, mask]).tolist()} "
                f"lowers the worth from {table[mask][column]:g} to "
                f"{table[mask | 1 << member][column]:g}"
            )
