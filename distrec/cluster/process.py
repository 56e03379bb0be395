"""Settings of the operating system that make a training process faster."""

import ctypes
import os
import platform
from contextlib import suppress

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def stop_threads_preempting_each_other() -> None:
    """With every core busy, gloo's threads wake each other up and then wait on the one that they displaced.

    Linux's batch policy lets the running thread go on. On 2 cores, it halves the time of a step. Child
    processes inherit it, so that the timers of a private Ray do not displace the workers either.
    """
    for thread in psutil.Process().threads() if psutil.LINUX else ():
        with suppress(OSError):  # the thread has ended, or a sandbox forbids it
            os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))


def keep_freed_memory() -> None:
    """glibc would hand a step's tensors back to the kernel, and fault them in again for the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
