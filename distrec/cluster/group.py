"""Making a group of Ray actors into the workers of one job."""

import os
import secrets
from datetime import timedelta
from pathlib import Path

import psutil
import ray
import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from distrec.cluster.process import keep_freed_memory, stop_threads_preempting_each_other
from distrec.distributed import Communicator, OneMachine, TorchDistributed

type Venue = Path | tuple[str, int]
"""Where the workers meet: a file, or an address and a port."""

_LOOPBACK_ADDRESS = "127.0.0.1"
# The other ranks wait in a collective while rank 0 copies the features to storage. Recovery does not depend
# on this timeout: Ray detects a lost worker, and kills its peers even inside a collective.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


class Host:
    """Rank 0's, for as long as the group lasts. Under a private Ray, all workers are on this machine."""

    def __init__(self, private_scratch: Path | None) -> None:
        self.venue: Venue
        if private_scratch:
            self.venue = private_scratch / secrets.token_hex(8)
        else:
            address = ray.util.get_node_ip_address()
            self._server = TCPStore(address, 0, is_master=True, wait_for_workers=False)
            self.venue = address, self._server.port


def join(venue: Venue, rank: int, size: int, device: torch.device, backend: str) -> Communicator:
    """Create the default process group. Host tensors use gloo, and CUDA tensors use NCCL."""
    address = _LOOPBACK_ADDRESS if isinstance(venue, Path) else ray.util.get_node_ip_address()
    _select_network_interface(address)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    uses_nccl = device.type == "cuda" and backend == "torch"
    store: Store = FileStore(str(venue), size) if isinstance(venue, Path) else TCPStore(*venue)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if uses_nccl else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=_COLLECTIVE_TIMEOUT,
        # Without it, torch binds NCCL to `rank % device_count`, which is wrong on nodes of unequal size.
        device_id=device if uses_nccl else None,
    )
    group = TorchDistributed(device)
    if backend == "torch":
        return OneMachine(group, venue) if isinstance(venue, Path) and device.type == "cpu" else group
    from distrec.distributed.horovod import Horovod

    return Horovod(group, address, os.environ["GLOO_SOCKET_IFNAME"])


def _select_network_interface(address: str) -> None:
    """Make gloo and NCCL use the interface that has `address`, unless the user has selected one."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without "=", eth1 also matches eth10


def dedicate_process(threads: int) -> None:
    """For a process that does nothing but train. It should have joined its group."""
    torch.set_num_threads(threads)
    stop_threads_preempting_each_other()
    keep_freed_memory()
