"""Two Ray nodes that share nothing but a network and S3."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from ray_support import JOIN
from servers import Machine, s3_server
from support import require

import distrec
from distrec.cluster.embedded import private_environment

OVERRIDES = "task=ranking", "train={precision: fp64, epochs: 1, batch_size: 3}"


class Cluster:
    def __init__(self, stack, folder):
        self.head, self.other = Machine("head", "10.77.0.1"), Machine("other", "10.77.0.2")
        self._stack, self.address = stack, f"{self.head.address}:6379"
        stack.callback(self.head.end)
        stack.callback(self.other.end)
        self.head.connect(self.other)
        s3 = stack.enter_context(s3_server(folder, self.head.address, self.head.in_network))
        own = {key: value for key, value in private_environment(folder).items() if "IFNAME" not in key}
        inherited = {key: value for key, value in os.environ.items() if "IFNAME" not in key}
        self._environment = inherited | own | s3 | {"TMPDIR": "/mnt", "RAY_TMPDIR": "/mnt"}
        self._environment["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9/"
        # Ray would take a minute to give up on a silent node.
        self._environment |= {"RAY_health_check_timeout_ms": "3000", "RAY_health_check_period_ms": "1000"}
        size = "--num-cpus=1", f"--object-store-memory={100 << 20}"
        self._ray(
            "start", "--head", "--include-dashboard=false", f"--node-ip-address={self.head.address}", *size
        )
        join = [*self.other.inside, sys.executable, "-c", JOIN, self.address, self.other.address, "0"]
        with (folder / "node").open("w") as output:
            subprocess.run(join, env=self._environment, check=True, stdout=output)
        self._other_node = (folder / "node").read_text().split()[-1]

    def warn_of_eviction(self):
        """What `ray start --block` does on SIGTERM."""
        reason = (
            "--reason=DRAIN_NODE_REASON_PREEMPTION",
            "--reason-message=test",
            "--deadline-remaining-seconds=60",
        )
        self._ray("drain-node", f"--address={self.address}", f"--node-id={self._other_node}", *reason)

    def _ray(self, *arguments):
        command = [*self.head.inside, Path(sys.executable).with_name("ray"), *arguments]
        subprocess.run(command, env=self._environment, check=True, stdout=subprocess.DEVNULL)

    def logs(self):
        """Those of failed commands, which go with the head."""
        return subprocess.getoutput(
            shlex.join([*map(str, self.head.inside), "sh", "-c", "tail -n 60 /mnt/distrec-*.log"])
        )

    def python(self, *arguments):
        """On the head."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            [*self.head.inside, sys.executable, *arguments], env=self._environment, **pipes
        )
        self._stack.callback(process.stdout.close)
        return process


@pytest.fixture
def cluster(weed, tmp_path):
    require(os.geteuid() == 0, "namespaces need root")
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path)


def read_until(process, text):
    screen = ""
    while text not in screen:
        screen += (line := process.stdout.readline())
        assert line, screen
    return screen


@pytest.mark.parametrize("warned", [False, True], ids=["power cut", "eviction"])
def test_a_run_on_s3_survives_the_loss_of_a_node(cluster, config, tmp_path, warned):
    data = {key: value for key, value in config["data"].items() if key != "cache"}
    (file := tmp_path / "config.yaml").write_text(json.dumps(config | {"data": data}, default=str))
    on_cluster = f"cluster={{address: '{cluster.address}', workers: 2, min_workers: 1, placement: row_wise}}"
    train = "-m", "distrec", "train", file, *OVERRIDES, on_cluster

    if warned:
        refused = cluster.python(*train, "output=/mnt/run")
        assert "the node 10.77.0.2 cannot train" in refused.communicate(timeout=120)[0]
        assert refused.returncode == 2

    training = cluster.python(
        *train, "output=s3://bucket/run", f"train.checkpoint_seconds={600 if warned else 2}"
    )
    read_until(training, "Plan for 2 workers")
    if warned:
        cluster.warn_of_eviction()
    read_until(training, "Saved a checkpoint in epoch 1")
    cluster.other.vanish()
    screen = training.communicate(timeout=300)[0]
    assert training.returncode == 0, screen + cluster.logs()
    assert "Resuming mf in epoch 1" in screen
    assert "Plan for" not in screen, "only one worker is left"

    show = "import distrec, json; print(json.dumps(distrec.load('s3://bucket/run').metrics['test']))"
    metrics = json.loads(cluster.python("-c", show).communicate(timeout=60)[0])
    assert metrics == pytest.approx(distrec.train(config, *OVERRIDES, quiet=True).metrics["test"], abs=1e-9)
