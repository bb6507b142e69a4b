"""The programs of whole jobs, compiled by XLA for H100s that need not be there."""

import functools
import os
from pathlib import Path

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxcovid
from benchmarks import hlo
from benchmarks.rehearsal import Rehearsal, train_and_predict
from benchmarks.workers.pipelines import write_images
from jaxcovid.models import Target
from jaxcovid.runtime import devices, memory

SCRATCH = Path(os.environ["JAXCOVID_CACHE"])
# The SXM card, as XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000  device_memory_size: 84942979072  l2_cache_size: 52428800
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
# What JAX takes of a card, unless it is told otherwise.
SHARE_OF_CARD = 0.75


def programs(case):
    folder, compiled = SCRATCH / f"images-{case['images']}", {}
    if not folder.exists():
        write_images(folder, case["images"], 48, "png")

    def compile_once(program):
        if id(program) not in compiled:
            compiled[id(program)] = compile_for_h100(program)
        return compiled[id(program)]

    target = Target("gpu", memory=int(SHARE_OF_CARD * case["card_gb"] * 1e9))
    # A checkpoint would fall due while a program compiles, and the host waits for each.
    keys = {"train.epochs": 3, "train.checkpoint_seconds": 1e6} | case.get("keys", {})
    with Rehearsal(target, lambda program: memory.bytes_in(compile_once(program))) as rehearsal:
        if "study" in case:
            out = SCRATCH / case["case"]
            jaxcovid.study(folder, out, case["recipe"], overrides=keys, **case["study"])
        else:
            recipe = jaxcovid.load_recipe(case["recipe"], keys)
            train_and_predict(folder, recipe, case.get("predict", 0), case.get("maps", 0))
    rows = []
    for program in rehearsal.programs:
        if program.calls and program.in_axes:
            own = compile_once(program)
            path = Path(case["texts"], f"{case['case']}, {len(rows) + 1} {program.name}.txt")
            path.write_text(own.as_text())
            sizes = _work_of(program) | {"peak_bytes": memory.bytes_in(own)}
            rows.append({"name": program.name, **sizes, **hlo.counts(own.as_text())})
    loops = {"waits": rehearsal.waits, "epochs": rehearsal.epochs}
    return {"seconds": [], "programs": rows, "room": target.memory, "notes": loops}


def compile_for_h100(program):
    def placed(axis, tree):
        sharding = NamedSharding(_mesh(), PartitionSpec(*[devices.AXIS] * (axis == 0)))
        return jax.tree.map(lambda x: x.update(sharding=sharding), tree)

    arguments = jax.tree.map(
        placed, program.in_axes, program.arguments, is_leaf=lambda x: x is None
    )
    return jax.jit(program.exported.call, donate_argnums=program.donate).lower(*arguments).compile()


@functools.cache
def _mesh():
    shape = f"1x1x{jax.device_count()}"
    return Mesh(
        topologies.get_topology_desc(platform="cuda", target_config=H100, topology=shape).devices,
        devices.AXIS,
    )


def _work_of(program):
    """Of one call on one device: its steps, the fits in step, and each one's images in a step."""
    if program.name == "steps":
        _, steps, images = program.arguments[2].indices.shape
        return {"steps": steps, "fits": 1, "images": images}
    if program.name == "stacked_steps":
        _, fits, _, steps, images = program.arguments[1][1].indices.shape
        return {"steps": steps, "fits": fits, "images": images}
    is_inference = len(program.arguments) == 1
    images = jax.tree.leaves(program.arguments[0][1])[0].shape[1] if is_inference else ""
    return {"steps": 1, "fits": 1, "images": images}
