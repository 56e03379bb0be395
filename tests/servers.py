"""A real S3 server, and machines that are made of namespaces."""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager

import psutil

_MAKE_BUCKET = """
import sys, time
from pyarrow import fs
s3, deadline = fs.S3FileSystem(endpoint_override=sys.argv[1], allow_bucket_creation=True), time.time() + 90
while True:
    try:
        s3.create_dir("bucket")
        s3.open_output_stream("bucket/ready").close()
        break
    except OSError:
        assert time.time() < deadline
        time.sleep(0.2)
"""


@contextmanager
def s3_server(folder, address="127.0.0.1", prefix=()):
    """SeaweedFS, with the bucket `bucket`. Yields the environment that a client needs."""
    base = 20_000 + 10 * secrets.randbelow(200)  # each part also takes its port plus 10,000
    endpoint = f"http://{address}:{base}"
    environment = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
    }
    ports = [f"-{part}.port={base + n}" for n, part in enumerate(["s3", "master", "volume", "filer"])]
    options = ["-s3", "-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
    command = [
        *prefix,
        "weed",
        "server",
        "-dir=.",
        f"-ip={address}",
        f"-ip.bind={address}",
        "-volume.max=100",
    ]
    with (
        (folder / "weed.log").open("w") as log,
        subprocess.Popen(
            [*command, *ports, *options], cwd=folder, env=os.environ | environment, stderr=log
        ) as weed,
    ):
        try:
            client = [*prefix, sys.executable, "-c", _MAKE_BUCKET, endpoint]
            subprocess.run(client, env=os.environ | environment, check=True)
            yield environment
        finally:
            weed.kill()


class Machine:
    """Its own network, processes, host name and temporary folders. It has no route to anywhere else."""

    def __init__(self, name, address):
        self.address = address
        set_up = f"hostname {name} && ip link set lo up"
        set_up += " && mount -t tmpfs none /mnt && mount -t tmpfs none /dev/shm"
        namespaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = psutil.Popen(
            ["unshare", *namespaces, "sh", "-c", f"{set_up} && echo ready && exec sleep infinity"],
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        [self._init] = self._holder.children()
        self.in_network = ["nsenter", f"--target={self._init.pid}", "--net"]
        self.inside = [*self.in_network, "--uts", "--pid", "--mount", "--wdns=/mnt"]

    def connect(self, other):
        ends = (
            "eth0",
            "netns",
            str(self._init.pid),
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            str(other._init.pid),
        )
        subprocess.run(["ip", "link", "add", *ends], check=True)
        for machine in (self, other):
            machine._ip("address", "add", f"{machine.address}/24", "dev", "eth0")
            machine._ip("link", "set", "eth0", "up")

    def vanish(self):
        """As in a power cut: nothing tells its peers."""
        self._ip("address", "flush", "dev", "eth0")
        self.end()

    def end(self):
        if self._holder.poll() is None:
            self._holder.kill()
            self._holder.communicate()

    def _ip(self, *arguments):
        subprocess.run([*self.in_network, "ip", *arguments], check=True)
