"""Collectives among the CPU workers of one machine, over Unix sockets.

gloo hands each call to two threads of its own. With a worker on every core, those wait for their turn and
displace the workers. Here the calling thread does it all. A peer's death ends any wait.
"""

import selectors
import socket
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from distrec.distributed.communicator import Communicator

_BUFFER_BYTES = 1 << 22  # or as many as the system allows
_ONE_ROUND_BYTES = 1 << 16  # more of these take longer to send than a second round does


class OneMachine(Communicator):
    """`group` is used only to meet. The sockets are named after `venue`, in a folder that is this user's."""

    def __init__(self, group: Communicator, venue: Path) -> None:
        super().__init__(group.rank, group.world_size, group.device)
        self._peers: dict[int, socket.socket] = {}
        with socket.create_server(
            f"{venue}-{self.rank}", family=socket.AF_UNIX, backlog=self.world_size
        ) as door:
            group.barrier()
            for rank in range(self.rank):
                peer = self._peers[rank] = socket.socket(socket.AF_UNIX)
                peer.connect(f"{venue}-{rank}")
                peer.sendall(self.rank.to_bytes(4))
            group.barrier()  # so that nobody waits at the door for a worker that has died
            for _ in range(self.rank + 1, self.world_size):
                peer, _ = door.accept()
                self._peers[int.from_bytes(peer.recv(4, socket.MSG_WAITALL))] = peer
        for peer in self._peers.values():
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            peer.setblocking(False)

    def all_reduce(self, values: Tensor) -> Tensor:
        """In rank order, so that every worker gets the same bits."""
        flat, workers = values.contiguous().view(-1), self.world_size
        if flat.nbytes * (workers - 2) <= _ONE_ROUND_BYTES:
            return self._added([flat] * workers).view(values.shape)
        shares = flat.tensor_split(workers)
        self._swap([own := self._added(shares)] * workers, shares)
        shares[self.rank].copy_(own)
        return flat.view(values.shape)

    def all_to_all(self, values: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        arrived = values.new_empty(sum(receive))
        self._exchange(values.contiguous().split(list(send)), arrived.split(list(receive)))
        return arrived

    def all_to_all_into(self, output: Tensor, values: Tensor, split_sizes: Sequence[int]) -> None:
        self._exchange(values.split(list(split_sizes)), output.split(list(split_sizes)))

    def _exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        incoming[self.rank].copy_(outgoing[self.rank])
        self._swap(outgoing, incoming)

    def _added(self, outgoing: Sequence[Tensor]) -> Tensor:
        """The sum of what the workers have for this one."""
        own = outgoing[self.rank]
        incoming = [torch.empty_like(own) if rank in self._peers else own for rank in range(self.world_size)]
        self._swap(outgoing, incoming)
        return sum(incoming[1:], start=incoming[0])

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """By rank. Sending and receiving take turns, or two full buffers would block each other."""
        unsent, unfilled = (
            {rank: _bytes(side[rank]) for rank in self._peers} for side in (outgoing, incoming)
        )
        while waiting := [rank for rank in self._peers if unsent[rank] or unfilled[rank]]:
            with selectors.PollSelector() as selector:
                for rank in waiting:
                    events = selectors.EVENT_WRITE * bool(unsent[rank]) | selectors.EVENT_READ * bool(
                        unfilled[rank]
                    )
                    selector.register(self._peers[rank], events, rank)
                ready = [(key.data, events) for key, events in selector.select()]
            for rank, events in ready:
                if events & selectors.EVENT_WRITE:
                    unsent[rank] = unsent[rank][self._peers[rank].send(unsent[rank]) :]
                if events & selectors.EVENT_READ:
                    if not (count := self._peers[rank].recv_into(unfilled[rank])):
                        raise ConnectionError(f"Worker {rank} has gone.")
                    unfilled[rank] = unfilled[rank][count:]


def _bytes(values: Tensor) -> memoryview:
    """They are contiguous; but then, with under two of them, torch allows any stride."""
    return values.detach().as_strided([len(values)], [1]).view(torch.uint8).numpy().data
