"""The environment that keeps a private Ray to itself, and the way to end it."""

import ctypes
import os
import secrets
import site
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def private_environment(scratch: Path) -> dict[str, str]:
    """For a Ray that contacts nothing but loopback, wants a token, and keeps its files in `scratch`."""
    home = scratch / "home"
    home.mkdir()
    # Even with usage statistics off, a head asks the cloud metadata addresses who its provider is,
    # unless this file is in its home.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".aws").symlink_to(Path.home() / ".aws")  # the workers may need the user's way into S3
    return _get_kernel_cache_environment() | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # packages in the real home stay importable
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this makes Ray use 127.0.0.1, and not probe a public DNS server for its address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # At Ray's own 15, any other busy program would leave the workers a thirtieth of a core.
        "RAY_worker_niceness": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def _get_kernel_cache_environment() -> dict[str, str]:
    """Return the variables that keep the caches of compiled kernels in the user's home when HOME changes.

    Inductor's cache is in the temporary directory, which does not change.
    """
    home = Path.home()
    defaults = {
        "TRITON_HOME": home,
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
        # Numba uses it if the package directory is read-only, and torch for its NVRTC kernels.
        "XDG_CACHE_HOME": home / ".cache",
    }
    return {name: os.environ.get(name) or str(path) for name, path in defaults.items()}


def adopt_orphans() -> None:
    """Let this process reap all its descendants. In a container, often nothing else would."""
    if psutil.LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_session(leader: int) -> None:
    """Kill every other process of the session that `leader` began; Ray's workers leave its group."""
    while members := [process for process in psutil.process_iter() if _is_member(process, leader)]:
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(members, timeout=0.05)
    if leader == os.getpid():
        psutil.wait_procs(psutil.Process().children(), timeout=1)


def _is_member(process: psutil.Process, leader: int) -> bool:
    with suppress(OSError, psutil.Error):
        is_other = process.pid != os.getpid()
        return is_other and os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE
    return False
