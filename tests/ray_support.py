"""The command on a real Ray, and a running cluster."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from support import allow_ctrl_c, write_config

from distrec.cluster.embedded import end_session, private_environment

# With a distinct NCCL_HOSTID for each rank, these let several NCCL ranks share one GPU.
SHARED_GPU_NCCL_ENVIRONMENT = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}


class Command:
    """The command on two workers, as a user with an empty home and no Ray settings would run it."""

    def __init__(self, config, *overrides, verb="train", prefix=()):
        self.output, self._mark = config["output"], secrets.token_hex(8)
        self.home = self.output.with_name("home")
        self.home.mkdir(exist_ok=True)
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "GLOO_"))
        }
        command = [
            *prefix,
            sys.executable,
            "-m",
            "distrec",
            verb,
            write_config(config),
            "cluster.workers=2",
        ]
        self.process = subprocess.Popen(
            [*command, *overrides],
            # Ray's processes rename themselves, which would overwrite the environment that marks them.
            env=environment | {"HOME": str(self.home), "STARTED_BY_TEST": self._mark, "SPT_NOENV": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=allow_ctrl_c,
        )

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("STARTED_BY_TEST") == self._mark]

    def wait_for(self, text):
        return next(line for line in self.process.stdout if text in line)

    def finish(self):
        screen, _ = self.process.communicate(timeout=300)
        return self.process.returncode, screen


# `ray start` joins a cluster only with the setting under which Ray probes a public DNS server.
JOIN = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
size = {"num_cpus": 1, "num_gpus": int(sys.argv[3]), "object_store_memory": 100 << 20}
place = RayParams(gcs_address=sys.argv[1], node_ip_address=sys.argv[2], dashboard_agent_listen_port=0, **size)
print(Node(place, head=False, shutdown_at_exit=False, spawn_reaper=False).node_id)
"""

_HEAD = """
import json, os, pathlib, subprocess, sys, ray
options, join = json.loads(sys.argv[1]), sys.argv[2:]
address = ray.init("local", object_store_memory=100 << 20, **options).address_info["gcs_address"]
# As `ray start` does. Without it, a job would join any Ray that it finds on this machine.
pathlib.Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster").write_text(address)
if join:
    command = [sys.executable, "-c", *join, address, "127.0.0.1", str(options.get("num_gpus", 0))]
    environment = os.environ | {"NCCL_HOSTID": "second-node"}
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
print(address)
input()
"""


@dataclass(frozen=True)
class RunningCluster:
    address: str
    session_id: int

    def find_train_workers(self):
        """Return the processes of this cluster's Ray Train workers, and of no other cluster's."""
        workers = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                is_member = os.getsid(process.pid) == self.session_id
                if is_member and "ray::RayTrainWorker" in " ".join(process.cmdline()):
                    workers.append(process)
        return workers


@contextmanager
def running_cluster(monkeypatch, jobs_port=None):
    """Two CPUs. With a port for the Jobs API, they are on two nodes."""
    options = {"num_cpus": 1, "dashboard_port": jobs_port} if jobs_port else {"num_cpus": 2}
    options["include_dashboard"] = bool(jobs_port)
    with _start_cluster(monkeypatch, options, has_second_node=bool(jobs_port)) as cluster:
        yield cluster.address


def start_two_node_cluster(monkeypatch, gpus_per_node):
    """Start two nodes of one CPU each on this machine, as a context manager.

    Ray does not verify `gpus_per_node`, and gives both nodes' workers the first visible GPU. NCCL accepts
    that, because each node has its own NCCL_HOSTID.
    """
    for name, value in SHARED_GPU_NCCL_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("NCCL_HOSTID", "head-node")
    monkeypatch.setenv("SPT_NOENV", "1")  # otherwise Ray's process titles overwrite /proc/PID/environ
    options = {"num_cpus": 1, "num_gpus": gpus_per_node, "include_dashboard": False}
    return _start_cluster(monkeypatch, options, has_second_node=True)


@contextmanager
def _start_cluster(monkeypatch, options, has_second_node):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        for key, value in private_environment(Path(scratch)).items():
            monkeypatch.setenv(key, value)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        command = [sys.executable, "-uc", _HEAD, json.dumps(options), *([JOIN] if has_second_node else [])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as head:
            try:
                address = head.stdout.readline().strip()
                assert address, "the Ray head did not start"
                yield RunningCluster(address, head.pid)
                assert head.poll() is None
            finally:
                end_session(head.pid)
