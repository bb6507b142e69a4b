"""Fuzzy measures as pytrees. Build them with the checked functions in `constructors`.

A measure's arrays may end in a class axis, which gives each class a measure of its own.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid.fusion.compiler import in_own_loop
from jaxcovid.fusion.mobius import member_count, membership, mobius

# For each member, whether it is in the set: an array, or a bool where that is known when tracing.
Inside = Sequence[jax.Array | np.ndarray | bool]
Subset = tuple[int, ...]

MAX_TABLE_MEMBERS = 20
# Up to this many unknown members, choosing among table entries beats a gather.
MAX_SELECT_MEMBERS = 4


class Measure(ABC):
    """A monotone set function over the members, 0 on the empty set and 1 on the whole."""

    @property
    @abstractmethod
    def members(self) -> int: ...

    @property
    @abstractmethod
    def class_shape(self) -> tuple[int, ...]:
        """`(classes,)` for a measure per class, else `()`."""

    @abstractmethod
    def worth(self, inside: Inside) -> jax.Array:
        """g(A), elementwise over the sets that `inside` describes."""

    def gain(self, inside: Inside, joined: Inside, member: int | np.ndarray) -> jax.Array:
        """g(A + member) - g(A), where `joined` describes A + member."""
        return self.worth(joined) - self.worth(inside)

    @abstractmethod
    def chain(self, order: jax.Array) -> jax.Array:
        """g of the first 1, 2, ... members of `order[members, ...]`."""

    @abstractmethod
    def interaction(self, subset: Subset) -> np.ndarray:
        """Grabisch's interaction index of some members. For one member, its Shapley value."""

    @property
    def table(self) -> jax.Array:
        """Every set's worth, as `[bitmask]` or `[bitmask, classes]`; bit i is member i."""
        if self.members > MAX_TABLE_MEMBERS:
            raise ValueError(f"a table holds at most {MAX_TABLE_MEMBERS} members")
        inside = membership(self.members)
        return self.worth(list(inside[..., None] if self.class_shape else inside))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LambdaMeasure(Measure):
    """`g(A + B) = g(A) + g(B) + lam g(A) g(B)` for disjoint A and B."""

    densities: jax.Array
    lam: jax.Array

    @property
    def members(self) -> int:
        return len(self.densities)

    @property
    def class_shape(self) -> tuple[int, ...]:
        return self.densities.shape[1:]

    def worth(self, inside: Inside) -> jax.Array:
        factors, total = self._factors(), None
        # A member that is surely inside goes first, where it needs no selection.
        for j in sorted(range(self.members), key=lambda j: inside[j] is not True):
            density = self.densities[j]
            if total is None:
                total = _choose(inside[j], density, jnp.zeros_like(density))
            else:
                total = _choose(inside[j], total * factors[j] + density, total)
        assert total is not None
        return total

    def gain(self, inside: Inside, joined: Inside, member: int | np.ndarray) -> jax.Array:
        factors, product = self._factors(), _lookup(self.densities, member)
        for j, flag in enumerate(inside):
            product = _choose(flag, product * factors[j], product)
        return product

    def chain(self, order: jax.Array) -> jax.Array:
        densities = _lookup(self.densities, order)
        return jax.lax.associative_scan(lambda a, b: a + b + self.lam * a * b, densities)

    def interaction(self, subset: Subset) -> np.ndarray:
        # Owen's integral along the diagonal of the multilinear extension; the rule is exact here.
        densities, lam = np.asarray(self.densities, np.float64), np.asarray(self.lam, np.float64)
        others = lam * np.delete(densities, subset, axis=0)
        nodes, weights = _gauss_legendre(self.members // 2 + 1)
        integral = weights @ (1 + np.multiply.outer(nodes, others)).prod(1)
        return lam ** (len(subset) - 1) * densities[list(subset)].prod(0) * integral

    def _factors(self) -> jax.Array:
        return 1 + self.lam * self.densities


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Capacity(Measure):
    """Any measure, as `values[bitmask]`."""

    values: jax.Array

    @property
    def members(self) -> int:
        return member_count(len(self.values))

    @property
    def class_shape(self) -> tuple[int, ...]:
        return self.values.shape[1:]

    def worth(self, inside: Inside) -> jax.Array:
        known = sum(1 << j for j, flag in enumerate(inside) if flag is True)
        unknown = [j for j, flag in enumerate(inside) if not isinstance(flag, bool)]
        if len(unknown) > MAX_SELECT_MEMBERS:
            return _lookup(
                self.values, sum((inside[j] * jnp.int32(1 << j) for j in unknown), known)
            )

        def select(mask: int, rest: list[int]) -> jax.Array:
            if not rest:
                return self.values[mask]
            j, *rest = rest
            return jnp.where(inside[j], select(mask | 1 << j, rest), select(mask, rest))

        return select(known, unknown)

    def chain(self, order: jax.Array) -> jax.Array:
        return _lookup(self.values, jnp.cumsum(1 << order, axis=0))

    def interaction(self, subset: Subset) -> np.ndarray:
        masks, wanted = np.arange(len(self.values)), sum(1 << member for member in subset)
        supersets = masks[masks & wanted == wanted]
        return (1 / (np.bitwise_count(supersets) - len(subset) + 1)) @ self._masses[supersets]

    @functools.cached_property
    def _masses(self) -> np.ndarray:
        return mobius(np.asarray(self.values, np.float64))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SymmetricMeasure(Measure):
    """`g(A) = levels[|A|]`. Its Choquet integral is an ordered weighted average."""

    levels: jax.Array

    @property
    def members(self) -> int:
        return len(self.levels) - 1

    @property
    def class_shape(self) -> tuple[int, ...]:
        return self.levels.shape[1:]

    def worth(self, inside: Inside) -> jax.Array:
        size, worth = sum(jnp.asarray(flag, jnp.int32) for flag in inside), self.levels[0]
        for count in range(1, len(self.levels)):
            worth = jnp.where(size == count, self.levels[count], worth)
        return worth

    def chain(self, order: jax.Array) -> jax.Array:
        return _lookup(self.levels, 1 + jax.lax.broadcasted_iota(jnp.int32, order.shape, 0))

    def interaction(self, subset: Subset) -> np.ndarray:
        return np.diff(np.asarray(self.levels, np.float64), len(subset), axis=0).mean(0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class KAdditiveMeasure(Measure):
    """`g(A)` is the sum of the Moebius `masses` of those `subsets` that lie in A."""

    masses: jax.Array
    subsets: tuple[Subset, ...] = field(metadata={"static": True})
    size: int = field(metadata={"static": True})

    @property
    def members(self) -> int:
        return self.size

    @property
    def class_shape(self) -> tuple[int, ...]:
        return self.masses.shape[1:]

    def worth(self, inside: Inside) -> jax.Array:
        flags = jnp.stack(jnp.broadcast_arrays(*inside, jnp.zeros(self.class_shape, bool)))
        within = functools.reduce(operator.and_, (flags[column] for column in self._padded().T))
        return (within * self._masses_like(within)).sum(0)

    def chain(self, order: jax.Array) -> jax.Array:
        # A subset's mass arrives with the last of its members.
        rank = jnp.argsort(order, axis=0)
        last = functools.reduce(jnp.maximum, (rank[column] for column in self._padded().T))
        places = jnp.indices(last.shape, sparse=True)[1:]
        arrivals = jnp.zeros(order.shape, self.masses.dtype)
        return jnp.cumsum(arrivals.at[(last, *places)].add(self._masses_like(last)), axis=0)

    def interaction(self, subset: Subset) -> np.ndarray:
        padded = self._padded()
        contains = np.all([(padded == member).any(1) for member in subset], axis=0)
        extra = np.array([len(term) for term in self.subsets])[contains] - len(subset)
        return (1 / (extra + 1)) @ np.asarray(self.masses, np.float64)[contains]

    def _padded(self) -> np.ndarray:
        """The subsets as rows of one length, with a member repeated to fill them."""
        k = max(map(len, self.subsets))
        return np.array([term + term[:1] * (k - len(term)) for term in self.subsets])

    def _masses_like(self, terms: jax.Array) -> jax.Array:
        return jnp.expand_dims(self.masses, range(1, 1 + terms.ndim - self.masses.ndim))


def _choose(flag: jax.Array | np.ndarray | bool, yes: jax.Array, no: jax.Array) -> jax.Array:
    if isinstance(flag, bool):
        return yes if flag else no
    return jnp.where(flag, yes, no)


def _lookup(table: jax.Array, index: jax.Array | np.ndarray | int) -> jax.Array:
    """`table[index]`, from each class's own column where the table has one."""
    if isinstance(index, int):
        return table[index]
    # A gather is not vectorised, and would keep the rest of its loop from it too.
    index = in_own_loop(jnp.asarray, index)
    columns = (jnp.arange(size) for size in table.shape[1:])
    return table.at[(index, *columns)].get(mode="promise_in_bounds", wrap_negative_indices=False)


@functools.cache
def _gauss_legendre(points: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(points)
    return (nodes + 1) / 2, weights / 2
