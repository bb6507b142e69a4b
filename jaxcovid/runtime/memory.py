"""How a device's memory is shared out: a third each for data, for training and for inference."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxcovid.runtime.target import Target

HOST_DATA_BYTES = 1 << 30
# What clusters commonly grant for each core.
CORE_BYTES = 2 << 30
# The rest is for the gaps between buffers, and for what waits in the queue.
USABLE = 0.9
EXHAUSTED = "RESOURCE_EXHAUSTED"


def room_for_data() -> int:
    """Bytes of training data that may stay on one device."""
    memory = Target.local().memory
    return memory // 3 if memory else HOST_DATA_BYTES // jax.local_device_count()


def room_for_work() -> int:
    """Bytes that the fits which share a device may take together, and that inference may."""
    target = Target.local()
    return target.memory // 3 if target.memory else CORE_BYTES * target.streams


def bytes_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def bytes_to_run(program: Any, *arguments: Any) -> int:
    """On each device, with the arguments. The program is compiled, and keeps that for its call."""
    return bytes_in(program.lower(*arguments).compile())


def bytes_in(compiled: Any) -> int:
    use = compiled.memory_analysis()
    kept = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return kept + use.temp_size_in_bytes


def most_that_fit(bytes_for: Callable[[int], int], count: int, room: int) -> int:
    """`count` if that many fit, else a power of two that does, or else 1."""
    while count > 1:
        try:
            if (needed := bytes_for(count)) <= room:
                break
        except jax.errors.JaxRuntimeError as error:  # compiling tries kernels out on real buffers
            if EXHAUSTED not in str(error):
                raise
            needed = 2 * room
        count = power_of_two_below(count * room / needed)
    return count


def power_of_two_below(limit: float) -> int:
    """The greatest that is no more than the limit, and at least 1."""
    return 1 << math.floor(math.log2(max(limit, 1)))
