"""The nodes of a running cluster: how many workers each holds, and whether it can run them."""

import importlib
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrec.config import ClusterConfig
from distrec.data.layout import Manifest
from distrec.errors import InputError, root_cause
from distrec.run_folder import Job

_SECONDS_TO_CHECK = 60


def places(cluster: ClusterConfig, threads: int) -> dict[str, float]:
    """For each living node, how many workers it can hold."""
    kind = "GPU" if cluster.gpus else "CPU"
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {node: min(has.get("CPU", 0) // threads, has.get(kind, 0)) for node, has in nodes.items()}


def even_share(cluster: ClusterConfig) -> int:
    """The most threads for each worker with which they all fit on the nodes."""
    most = int(max(node["Resources"].get("CPU", 0) for node in ray.nodes()))
    fitting = (n for n in range(most, 1, -1) if sum(places(cluster, n).values()) >= cluster.workers)
    return next(fitting, 1)


def on_node(node: str) -> dict[str, Any]:
    """The options that put a task or an actor there."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def check_nodes(job: Job, threads: int) -> None:
    """Ray would keep trying to start workers on a node that can never run them."""
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    nodes = [node for node, count in places(job.config.cluster, threads).items() if count]
    checks = {ray.remote(_check_here).options(**on_node(node)).remote(job): node for node in nodes}
    answered, _ = ray.wait(list(checks), num_returns=len(checks), timeout=_SECONDS_TO_CHECK)
    for check in answered:
        try:
            ray.get(check)
        except ray.exceptions.RayTaskError as error:
            node = addresses[checks[check]]
            raise InputError(f"cluster.address: the node {node} cannot train: {root_cause(error)}") from None
        except ray.exceptions.RayError:
            continue  # it has just been lost


def _check_here(job: Job) -> None:
    for folder, document in ((job.prepared, Manifest), (job.owner.folder, job.owner.identity)):
        if not document.is_in(folder):
            raise FileNotFoundError(f"it does not see {folder}. Use an s3:// URL, or a disk that all share.")
    if job.config.cluster.backend == "horovod":
        importlib.import_module("horovod.torch")
