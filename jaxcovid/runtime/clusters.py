"""Joining the other processes of a job, under a scheduler or by hand."""

import importlib.util
import os

import jax

from jaxcovid.errors import InputError

HEARTBEAT_SECONDS = 30
BY_HAND = "give --coordinator HOST:PORT, --processes N and --process I"


def join(
    coordinator: str | None = None, processes: int | None = None, process: int | None = None
) -> None:
    """Join a job, before any other use of JAX. With no arguments, JAX detects the cluster.

    A coordinator on a loopback address listens there only.
    """
    local = coordinator is not None and coordinator.startswith(("localhost:", "127.", "[::1]:"))
    method = None
    devices: list[int] | None = [] if _has_its_gpus_to_itself() else None  # [] hides none
    if _is_open_mpi_5() and None in (coordinator, processes, process):
        if not importlib.util.find_spec("mpi4py"):
            raise InputError(f"Open MPI 5 needs `pip install mpi4py` on every host. Or {BY_HAND}.")
        method = "mpi4py"
    # JAX's own service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            local_device_ids=devices,
            cluster_detection_method=method,
            coordinator_bind_address=coordinator if local else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (ValueError, TypeError) as error:
        remedy = f"Outside SLURM, Open MPI, Kubernetes or a TPU pod, {BY_HAND}."
        if "KUBERNETES_SERVICE_HOST" in os.environ and not importlib.util.find_spec("kubernetes"):
            remedy = f"Kubernetes needs `pip install kubernetes` in every pod. Or {BY_HAND}."
        raise InputError(f"Could not join the other hosts: {error} {remedy}") from error


def _has_its_gpus_to_itself() -> bool:
    """Else JAX gives each of a node's tasks the one GPU of its own number."""
    variables = os.environ
    if "JAX_LOCAL_DEVICE_IDS" in variables:
        return False
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
        return variables["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    nodes = variables.get("SLURM_STEP_NUM_NODES")
    return bool(nodes) and (
        nodes == variables.get("SLURM_NTASKS") or "SLURM_GPUS_PER_TASK" in variables
    )


def _is_open_mpi_5() -> bool:
    """JAX finds the coordinator by a variable that only earlier versions set."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ and "OMPI_MCA_orte_hnp_uri" not in os.environ
