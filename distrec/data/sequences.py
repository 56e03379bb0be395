"""Cutting a lane's training rows into the windows that a sequence model learns from."""

import numpy as np

from distrec.data.bags import Indices, offsets_of, ranges


class Windows:
    """Every row but a user's first is a target, in exactly one window of at most `width` adjacent ones.

    They are counted from the user's latest row, so only their earliest window is short. It holds a few
    numbers for each user, and none for each row.
    """

    def __init__(self, rows_by_user: Indices, width: int) -> None:
        self._width, self._user_starts = width, offsets_of(rows_by_user)
        targets = np.maximum(rows_by_user - 1, 0)
        self._window_starts = offsets_of(-(-targets // width))
        self.count, self.targets = int(self._window_starts[-1]), int(targets.sum())

    def rows_of(self, windows: Indices) -> tuple[Indices, Indices, Indices]:
        """Their targets' rows; how many each has; and the place of its last in the user's history."""
        users = self._window_starts.searchsorted(windows, "right") - 1
        lasts = self._user_starts[users + 1] - 1 - (windows - self._window_starts[users]) * self._width
        places = lasts - self._user_starts[users]
        sizes = np.minimum(places, self._width)
        return ranges(lasts + 1 - sizes, sizes), sizes, places
