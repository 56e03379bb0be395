"""The failures that are explained to the user in one message, without a traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class DistrecError(Exception):
    """A job failed for a reason that the message explains."""


class InputError(DistrecError, ValueError):
    """The user's config or data is wrong. The message names the place and the remedy."""


class DivergedError(DistrecError):
    """The loss or the weights are no longer finite."""


class StoppedError(DistrecError):
    """Training was asked to stop, and did so after a checkpoint."""


def is_disk_full(error: BaseException) -> bool:
    """By the system's own words, which Python, Arrow and DuckDB all pass on in their different errors."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


@contextmanager
def full_disk_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_disk_full(error):
            raise
        raise DistrecError(
            "A disk is full: the output's, or that of the temporary folder. Free some space, and run the "
            "same command to go on from the last checkpoint."
        ) from None


def root_cause(error: BaseException | str) -> str:
    """One line. Ray's and Spark's errors hold whole tracebacks, and torch's end in C++ frames."""
    lines = str(error).strip().splitlines() or [repr(error)]
    return next((line for line in reversed(lines) if re.match(r"[\w.]+Error: ", line)), lines[-1])


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the nearest valid one, or lists them all."""
    choices = list(valid)
    if nearest := difflib.get_close_matches(wrong, choices, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(choices)}."
