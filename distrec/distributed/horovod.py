"""Collectives over Horovod, with its gloo controller. Tensors travel through the host's memory."""

import os
import threading
from collections.abc import Sequence
from ipaddress import IPv4Address

import horovod.torch as hvd
import torch
from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer
from torch import Tensor

from distrec.distributed.communicator import Communicator


class Horovod(Communicator):
    """It needs no `horovodrun`: the workers of `group` start it among themselves.

    `address` is this worker's, on the network `interface`.
    """

    def __init__(self, group: Communicator, address: str, interface: str) -> None:
        super().__init__(group.rank, group.world_size, group.device)
        # Only Horovod's hierarchical operations care who shares a host, so each worker poses as one.
        hosts = [HostInfo(f"worker{rank}", slots=1) for rank in range(self.world_size)]
        slots, port = get_host_assignments(hosts, self.world_size), 0
        if self.rank == 0:
            # Horovod's own RendezvousServer would listen on every interface.
            server = RendezvousHTTPServer((address, 0), RendezvousHandler, verbose=0)
            server.init(slots)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            port = server.server_port
        settings = vars(slots[self.rank]) | {
            "controller": "gloo",
            "cpu_operations": "gloo",
            "gloo_iface": interface,
            "gloo_rendezvous_addr": IPv4Address(group.all_gather(int(IPv4Address(address)))[0]),
            "gloo_rendezvous_port": group.all_gather(port)[0],
        }
        os.environ |= {f"HOROVOD_{key.upper()}": str(value) for key, value in settings.items()}
        hvd.init()

    @torch.inference_mode(False)  # a thread of Horovod's own fills the results
    def all_reduce(self, values: Tensor) -> Tensor:
        return hvd.allreduce(values.cpu().contiguous(), op=hvd.Sum).to(values.device)

    @torch.inference_mode(False)
    def all_to_all(self, values: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        # Horovod lacks bf16. It only moves the bits, so they can pass as fp16.
        bits = values.view(torch.float16) if values.dtype is torch.bfloat16 else values
        arrived, _ = hvd.alltoall(bits.cpu().contiguous(), torch.tensor(send, dtype=torch.int32))
        return arrived.view(values.dtype).to(values.device)
