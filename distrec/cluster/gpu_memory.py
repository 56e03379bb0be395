"""Reading the GPU memory of a running cluster, in Ray's driver."""

import threading
from collections.abc import Callable
from pathlib import Path

import ray
import torch

from distrec.cluster.messages import Message, Output
from distrec.cluster.nodes import on_node
from distrec.distributed.gpu import validate_gpu
from distrec.errors import InputError
from distrec.progress import Note

_PROBE_GPU_FRACTION = 0.01  # Ray hides the GPUs from a task that reserves none
_BUSY_NODE_TIMEOUT_SECONDS = 15


def send_gpu_memory(
    argument: None, scratch: Path, send: Callable[[Message], None], stop: threading.Event
) -> None:
    """Send the bytes of the smallest GPU, out of one on each node that has a GPU available."""
    gpu_nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    if not gpu_nodes:
        send(Note("The cluster has no GPU node. Waiting for one to join; press Ctrl-C to cancel."))
    probe = ray.remote(num_cpus=0, num_gpus=_PROBE_GPU_FRACTION)(_read_gpu_memory)
    # This task may run on any node, so it waits for the first available GPU, and triggers the autoscaler.
    first_task = probe.remote()
    node_tasks = [probe.options(**on_node(node)).remote() for node in gpu_nodes if len(gpu_nodes) > 1]
    results = [ray.get(first_task)]
    if node_tasks:
        finished, _ = ray.wait(node_tasks, num_returns=len(node_tasks), timeout=_BUSY_NODE_TIMEOUT_SECONDS)
        for task in finished:
            try:
                results.append(ray.get(task))
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError:
                continue  # the node was lost
    for result in results:
        if isinstance(result, InputError):
            raise result
    send(Output(min(result for result in results if isinstance(result, int))))


def _read_gpu_memory() -> int | InputError:
    try:
        return torch.cuda.get_device_properties(validate_gpu()).total_memory
    except InputError as error:
        return error
