"""The GPU start-up check, the process group's settings and the kernel caches. No test needs a GPU."""

import json
import os
import socket
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from ray_support import start_two_node_cluster

import distrec
from distrec.cluster import group
from distrec.cluster.embedded import private_environment
from distrec.distributed import gpu

DRIVER_ERROR = RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")


@pytest.fixture
def fake_gpu(monkeypatch):
    """Make torch report one H100 and a CUDA 13 build. The result's attributes change what it reports."""
    state = SimpleNamespace(error=None, driver=(13, 0), capability=(9, 0), name="NVIDIA H100")

    def initialize():
        if state.error:
            raise state.error

    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", initialize)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0 if state.error else 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100a", "sm_75", "sm_90", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: state.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: state.name)
    monkeypatch.setattr(gpu, "_read_driver_cuda_version", lambda: state.driver)
    return state


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 1)])
def test_supported_gpu_passes(fake_gpu, capability):
    fake_gpu.capability = capability
    assert gpu.validate_gpu() == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"error": DRIVER_ERROR, "driver": (12, 4)},
            r"driver is too old: it supports CUDA 12\.4.*driver 580",
        ),
        ({"error": RuntimeError("Found no NVIDIA driver"), "driver": None}, "No NVIDIA driver was found"),
        ({"error": RuntimeError("No CUDA GPUs are available")}, "initialize.*: No CUDA GPUs are available"),
        ({"capability": (7, 0), "name": "Tesla V100"}, r"V100 is too old.* 7\.0, .*requires 7\.5"),
    ],
    ids=["old driver", "no driver", "no device", "old device"],
)
def test_training_names_the_cuda_problem(fake_gpu, config, changes, message):
    vars(fake_gpu).update(changes)
    with pytest.raises(distrec.InputError, match=message):
        distrec.train(config, "cluster.gpus=1", quiet=True)


def test_more_workers_than_gpus_is_an_error(fake_gpu, config):
    with pytest.raises(distrec.InputError, match="2 workers need a GPU each, and this machine has 1"):
        distrec.train(config, "cluster.gpus=1", "cluster.workers=2", quiet=True)


def test_one_error_lists_every_problem(fake_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(distrec.InputError, match=r"without CUDA.*Triton cannot be imported.*gcc nor clang"):
        gpu.validate_gpu()


def test_cc_overrides_the_compiler_on_path(fake_gpu, monkeypatch, tmp_path):
    compiler = tmp_path / "custom-cc"
    monkeypatch.setenv("CC", str(compiler))
    with pytest.raises(distrec.InputError, match='custom-cc" is not an executable'):
        gpu.validate_gpu()

    compiler.write_text("#!/bin/sh\necho 'fatal error: Python.h: No such file' >&2\nexit 1\n")
    compiler.chmod(0o755)
    with pytest.raises(distrec.InputError, match=r"cannot include Python\.h \(fatal error"):
        gpu.validate_gpu()

    compiler.write_text("#!/bin/sh\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    gpu.validate_gpu()


def test_ray_workers_report_an_unusable_gpu(config, ranking_run, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "missing-compiler")  # so that the check fails on a machine with a GPU too
    monkeypatch.setattr("distrec.tuning.planning._gpu_memory_by_address", {})
    message = f'^cluster.gpus: host {socket.gethostname()} cannot use GPUs.*CC="missing-compiler".*unset CC.$'
    with start_two_node_cluster(monkeypatch, gpus_per_node=1) as cluster:
        overrides = f"cluster.address={cluster.address}", "cluster.gpus=1", "cluster.workers=2"
        with pytest.raises(distrec.InputError, match=message):
            distrec.train(config, *overrides, quiet=True)
        with pytest.raises(distrec.InputError, match=message):
            distrec.recommend(ranking_run.path, *overrides, out=tmp_path / "top.csv", quiet=True)
        # The check fails in the memory probe, in a single-worker trial, and in a two-worker trial.
        for index, sweep in enumerate([[], ["cluster.memory=1GB"], ["cluster.memory=1GB", "tune.workers=2"]]):
            with pytest.raises(distrec.InputError, match=message):
                distrec.tune(config, *overrides, *sweep, f"output={tmp_path / str(index)}", quiet=True)


@pytest.mark.parametrize(("user_interface", "expected_interface"), [(None, "=lo"), ("ib0", "ib0")])
def test_gpu_process_group_binds_device_and_interface(
    monkeypatch, tmp_path, user_interface, expected_interface
):
    calls = []
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": user_interface} if user_interface else {})
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(
        group.dist, "init_process_group", lambda backend, **options: calls.append((backend, options))
    )
    monkeypatch.setattr(group, "TorchDistributed", lambda device: None)
    device = torch.device("cuda", 2)
    group.join(tmp_path / "store", 4, 7, device, "torch")
    current_device, (backend, options) = calls
    assert current_device == options["device_id"] == device
    assert backend == "cpu:gloo,cuda:nccl"
    assert options["timeout"] >= timedelta(hours=1)
    assert os.environ["NCCL_SOCKET_IFNAME"] == expected_interface


PRINT_CACHE_DIRECTORIES = """
import json, os
from numba.misc.appdirs import AppDirs
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from triton import knobs
cuda = os.environ.get("CUDA_CACHE_PATH", os.path.expanduser("~/.nv/ComputeCache"))
print(json.dumps([knobs.cache.dir, default_cache_dir(), cuda, AppDirs("numba", False).user_cache_dir]))
"""


@pytest.mark.parametrize("is_customized", [False, True])
def test_private_ray_keeps_the_kernel_cache_directories(monkeypatch, tmp_path, is_customized):
    def read_cache_directories(environment):
        return json.loads(
            subprocess.check_output([sys.executable, "-c", PRINT_CACHE_DIRECTORIES], env=environment)
        )

    for name in ("TRITON_HOME", "CUDA_CACHE_PATH", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
        if is_customized:
            monkeypatch.setenv(name, str(tmp_path / name))
    environment = os.environ | private_environment(tmp_path)
    assert read_cache_directories(environment) == read_cache_directories(os.environ)
