"""The process that connects to Ray. It gets a mission over a pipe, and sends back progress and errors."""

import os
import pkgutil
import re
import shutil
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import ray
from ray._private.utils import get_num_cpus

from distrec.cluster.embedded import adopt_orphans, end_session
from distrec.cluster.messages import Failed, Message, Mission
from distrec.cluster.process import stop_threads_preempting_each_other
from distrec.config import ClusterConfig
from distrec.errors import DistrecError, InputError, root_cause

_OBJECT_STORE_BYTES = 100 << 20  # rows and gradients never pass through it
_SECONDS_TO_CONNECT = 20


def main(caller: Connection, scratch: Path) -> None:
    adopt_orphans()
    mission: Mission = caller.recv()
    stop, sending = threading.Event(), threading.Lock()
    listening = threading.Thread(target=_listen, args=(caller, stop, scratch))
    listening.start()

    def send(message: Message | None) -> None:
        with sending:
            caller.send(message)

    try:
        _connect(mission.cluster)
        # Ray's Jobs API stops a job by signalling all its processes. The caller will ask for a checkpoint.
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        pkgutil.resolve_name(mission.function)(mission.argument, scratch, send, stop)
        send(None)
    except DistrecError as error:
        send(error)
    except BaseException as error:
        with suppress(OSError):  # the log's disk may be full
            traceback.print_exc()
        send(Failed(root_cause(error)))
    finally:
        listening.join()


def _listen(caller: Connection, stop: threading.Event, scratch: Path) -> None:
    """The caller may ask for a stop. Its end of the pipe closes when it is done, or killed outright."""
    with suppress(EOFError, ConnectionError):
        while caller.recv():
            stop.set()
    end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _connect(cluster: ClusterConfig) -> None:
    if cluster.address:
        try:
            if place := re.fullmatch(r"([\w.-]+):(\d{1,5})", cluster.address):
                # Ray itself would keep trying for a quarter of an hour.
                socket.create_connection((place[1], int(place[2])), _SECONDS_TO_CONNECT).close()
            ray.init(cluster.address)
        except (OSError, OverflowError) as error:
            raise InputError(f"cluster.address: cannot join Ray at {cluster.address}: {error}") from None
        return
    stop_threads_preempting_each_other()
    # Ray's count respects a container's quota. With more workers than cores, they share.
    cpus = max(int(get_num_cpus()), cluster.workers * (cluster.cpus or 1))
    ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Path(sys.argv[2]))
