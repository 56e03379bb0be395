"""The pauses in which the workers agree to save or to stop.

Clocks and signals differ among workers, but all must pause after the same piece of work. So at each
meeting they also agree how many pieces to do before the next. In between, a GPU is never waited for.
"""

import time

import torch

from distrec.control import Control, Wish
from distrec.distributed import Communicator

_SECONDS_BETWEEN = 0.5


class Meetings:
    def __init__(
        self, communicator: Communicator, control: Control, longest_gap: float = _SECONDS_BETWEEN
    ) -> None:
        self._communicator, self._control = communicator, control
        self._gap = min(longest_gap, _SECONDS_BETWEEN)
        self._planned, self._done, self._since = 1, 0, time.monotonic()

    def is_due(self) -> bool:
        """To be asked after each piece of work."""
        self._done += 1
        return self._done >= self._planned

    def hold(self) -> Wish:
        """Collective. The strongest wish of any worker."""
        wish, seconds = self._control(), time.monotonic() - self._since
        votes = torch.tensor([wish == Wish.SAVE, wish == Wish.STOP, seconds], dtype=torch.float64)
        save, stop, seconds = self._communicator.all_reduce(votes).tolist()
        fitting = self._done * self._gap * self._communicator.world_size / max(seconds, 1e-6)
        self._planned = max(1, min(int(fitting), 4 * self._planned))  # a quick start may mislead
        self._done, self._since = 0, time.monotonic()
        return Wish.STOP if stop else Wish.SAVE if save else Wish.GO_ON
