"""Convolution, pooling and normalisation: the only code that knows the hardware."""

from jaxcovid.ops.activations import silu
from jaxcovid.ops.compilation import keep_compiled_programs, with_full_vectors
from jaxcovid.ops.convolution import add_to_each, conv, matmul, prepare_kernel, store
from jaxcovid.ops.dense import dense
from jaxcovid.ops.hardware import FLOAT32, STOCK, Policy, Precision, choose_policy
from jaxcovid.ops.normalisation import Batch
from jaxcovid.ops.pooling import average_pool, max_pool, pool_to_grid
from jaxcovid.ops.scheduling import chain, images_per_call, micro_batch, streams

__all__ = [
    "FLOAT32",
    "STOCK",
    "Batch",
    "Policy",
    "Precision",
    "add_to_each",
    "average_pool",
    "chain",
    "choose_policy",
    "conv",
    "dense",
    "images_per_call",
    "keep_compiled_programs",
    "matmul",
    "max_pool",
    "micro_batch",
    "pool_to_grid",
    "prepare_kernel",
    "silu",
    "store",
    "streams",
    "with_full_vectors",
]
