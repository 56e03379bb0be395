"""Writing recommendations to a file: from this process, or from Ray workers."""

import os
from dataclasses import replace

import torch

from distrec.cluster.launch import create_temporary_log, run_on_ray
from distrec.cluster.messages import Mission
from distrec.config import ClusterConfig
from distrec.control import go_on
from distrec.distributed.gpu import validate_gpu
from distrec.errors import InputError
from distrec.evaluation.top_k import queries_at_a_time
from distrec.inference.device import validate_gpu_support
from distrec.inference.frames import FilePath, TableWriter, write_tables
from distrec.inference.lists import Order
from distrec.inference.run import Run
from distrec.progress import Note, Observer
from distrec.run_folder import RunFolder

# In pairs times the numbers that scoring one takes. Less is done in about the time that Ray takes to start.
_WORK_FOR_A_CLUSTER = 2e10


def write_lists(
    run: Run, order: Order, out: FilePath, insists: bool, uses_gpu: bool, observe: Observer
) -> int:
    """Write the recommendations, and return their row count.

    The run's cluster computes them, if it has one, and the work is large or the caller `insists`. `run` is
    open on the CPU. If `uses_gpu`, each process that scores opens it on a GPU.
    """
    scorer, among = run.recommender.scorer, order.terms.shelf.among
    items = scorer.features.schema.catalogue if among is None else len(among)
    is_large = len(order.audience) * items * scorer.model.pair_width >= _WORK_FOR_A_CLUSTER
    cluster = run.config.cluster.model_copy(update={"gpus": int(uses_gpu)}) if insists or is_large else None
    if uses_gpu:
        validate_gpu_support(RunFolder(run.path).model)
        block_size = queries_at_a_time(order.terms.k, torch.device("cuda"), scorer.model.query_width)
        order = replace(order, piece_size=block_size)
    if cluster and cluster.uses_ray:
        cluster = _limit_local_workers(cluster)
        if cluster.uses_ray:
            return _write_on_ray(run, order, out, cluster, observe)
    if uses_gpu:
        run = Run(run.path, ["cluster.gpus=1"], observe=observe)
    return write_tables(out, run.lists(order))


def _limit_local_workers(cluster: ClusterConfig) -> ClusterConfig:
    """Return `cluster` with at most one worker for each CPU or GPU, if it runs on this machine."""
    if cluster.address:
        return cluster
    if cluster.gpus:
        validate_gpu()
    device_count = torch.cuda.device_count() if cluster.gpus else os.cpu_count() or 1
    return cluster.model_copy(update={"workers": min(cluster.workers, device_count)})


def _write_on_ray(run: Run, order: Order, out: FilePath, cluster: ClusterConfig, observe: Observer) -> int:
    if cluster.has_jobs_api:
        raise InputError("cluster.address: give HOST:PORT, and run this on one of the cluster's nodes.")
    local_override = "cluster={gpus: 1}" if cluster.gpus else "cluster={}"
    observe(Note(f"Using the cluster of the run's config. To stay here, add '{local_override}'"))
    mission = Mission(
        cluster, "distrec.cluster.ray_lists:list_on_workers", (run.path, order, cluster), "Recommending"
    )
    # The log is not in the run directory, which may be read-only.
    with create_temporary_log() as log, TableWriter(out) as writer:
        run_on_ray(mission, log, observe, go_on, writer.write)
    return writer.rows
