"""The start-up check of every process that uses a GPU."""

import ctypes
import importlib
import os
import shutil
import socket
import subprocess
import sysconfig
import warnings

import torch

from distrec.errors import InputError

_MIN_DRIVER_BY_CUDA_MAJOR = {12: 525, 13: 580}


def validate_gpu(index: int | None = None) -> torch.device:
    """Return CUDA device `index` (by default the current one), or raise InputError with all that it lacks."""
    problems = [_find_cuda_problem(index), _find_triton_problem(), _find_compiler_problem()]
    if any(problems):
        details = " ".join(problem for problem in problems if problem)
        raise InputError(f"cluster.gpus: host {socket.gethostname()} cannot use GPUs. {details}")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def _find_cuda_problem(index: int | None) -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch."
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of the problems that are reported here
            torch.cuda.init()
    except RuntimeError as error:
        return _describe_initialization_error(error)
    device_count = torch.cuda.device_count()
    if device_count <= (index or 0):
        return f"CUDA device {index or 0} is required, and {device_count} GPUs are visible."
    return _find_architecture_problem(index) if torch.version.cuda else None


def _describe_initialization_error(error: RuntimeError) -> str:
    """Name the driver if it is the cause: torch counts 0 devices when the driver is missing or too old."""
    if torch.version.cuda:
        cuda_major = int(torch.version.cuda.partition(".")[0])
        min_driver = _MIN_DRIVER_BY_CUDA_MAJOR.get(cuda_major)
        required = f"driver {min_driver} or newer" if min_driver else f"a driver for CUDA {cuda_major}"
        requirement = f"torch {torch.__version__} uses CUDA {torch.version.cuda}, which requires {required}"
        driver_cuda_version = _read_driver_cuda_version()
        if driver_cuda_version is None:
            return f"No NVIDIA driver was found (libcuda.so.1 cannot be loaded); {requirement}."
        driver_major, driver_minor = driver_cuda_version
        if driver_major < cuda_major:
            return (
                f"The NVIDIA driver is too old: it supports CUDA {driver_major}.{driver_minor}, and "
                f"{requirement}. Upgrade the driver, or install a torch build for CUDA {driver_major}."
            )
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    setting = "" if visible_devices is None else f' with CUDA_VISIBLE_DEVICES="{visible_devices}"'
    return f"CUDA failed to initialize{setting}: {cause}."


def _read_driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA (major, minor) that the driver supports, or None if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def _find_architecture_problem(index: int | None) -> str | None:
    # The entries are like "sm_90", "sm_100a" or "compute_120".
    capabilities = [int(name.split("_")[1].rstrip("af")) for name in torch.cuda.get_arch_list()]
    min_major, min_minor = divmod(min(capabilities, default=0), 10)
    major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) >= (min_major, min_minor):
        return None
    return (
        f"The {torch.cuda.get_device_name(index)} is too old: it has compute capability {major}.{minor}, and "
        f"torch {torch.__version__} requires {min_major}.{min_minor} or newer. Use a newer GPU, or a torch "
        "build that supports this one."
    )


def _find_triton_problem() -> str | None:
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error}). Install the triton version that torch requires."
    return None


def _find_compiler_problem() -> str | None:
    """Triton compiles its launchers against Python.h, with $CC if that is set, or else with gcc or clang."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "Triton requires a C compiler, and neither gcc nor clang is on PATH. Install one, or set CC."
    if not shutil.which(compiler):
        return f'Triton requires a C compiler, and CC="{compiler}" is not an executable. Fix or unset CC.'
    # Debian's default scheme points at /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    command = [compiler, "-E", "-x", "c", "-I", sysconfig.get_path("include", scheme), "-o", os.devnull, "-"]
    result = subprocess.run(
        command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace"
    )
    if not result.returncode:
        return None
    error_lines = (line for line in result.stderr.splitlines() if "error" in line)
    cause = next(error_lines, f"exit status {result.returncode}")
    return (
        f"Triton requires the C and Python headers, and {compiler} cannot include Python.h ({cause}). "
        "Install them (on Debian, libc6-dev and python3-dev)."
    )
