"""Start Ray's driver as a process of its own, and follow it.

Ray reads its settings from the environment as it is imported, prints from many threads, and takes over
signals. Apart, it does none of that to the caller, and ends with it whatever happens.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from distrec.cluster.embedded import end_session, private_environment
from distrec.cluster.messages import Began, Failed, Lost, Mission, Output
from distrec.control import Control, Wish
from distrec.errors import DistrecError, InputError, StoppedError
from distrec.progress import Note, Observer, Working

_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
    # A sweep keeps its own records.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "inf",
    "RAY_COLOR_PREFIX": "0",
    "PYTHONUNBUFFERED": "1",
}
# Just after a node is lost, Ray Train still counts on it, and waits this long before it counts again.
_ELASTIC_SETTINGS = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10"}
_SECONDS_TO_END = 10
_SECONDS_BETWEEN_LOOKS = 0.1


def run_on_ray(
    mission: Mission,
    log: Path,
    observe: Observer,
    control: Control,
    receive: Callable[[Any], None] | None = None,
) -> None:
    cluster = mission.cluster
    observe(Working("Starting Ray"))
    settings = _SETTINGS | (_ELASTIC_SETTINGS if cluster.min_workers else {})
    ours, theirs = multiprocessing.Pipe()
    # Not under TMPDIR, which may be long: Ray's sockets go here, and a socket's path has at most 107 bytes.
    with (
        tempfile.TemporaryDirectory(prefix="distrec-", dir="/tmp") as scratch,
        log.open("ab") as output,
        ours,
    ):
        private = {} if cluster.address else private_environment(Path(scratch))
        with theirs:
            driver = subprocess.Popen(
                [sys.executable, "-P", "-m", "distrec.cluster.driver", str(theirs.fileno()), scratch],
                env=settings | dict(os.environ) | private,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            ours.send(mission)
            cause = _follow(ours, observe, control, receive)
        except EOFError, ConnectionError:
            cause = "its driver has died."
        finally:
            ours.close()  # the driver takes this as the sign to end everything that it started
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                driver.wait(_SECONDS_TO_END)
            end_session(driver.pid)
            driver.wait()
    if cause:
        raise DistrecError(
            f"{mission.activity} on Ray failed: {cause}\nThe rest is in {log}. Run the same command to go on."
        )


def _follow(
    driver: Connection, observe: Observer, control: Control, receive: Callable[[Any], None] | None
) -> str | None:
    """Until Ray is done. Returns the cause, if it failed."""
    is_training = has_asked = False
    while True:
        if control() == Wish.STOP:
            if not is_training:
                raise StoppedError("Stopped. Run the same command to go on.")
            if not has_asked:
                driver.send(Wish.STOP)
                has_asked = True
        if not driver.poll(_SECONDS_BETWEEN_LOOKS):
            continue
        match message := driver.recv():
            case None:
                return None
            case Failed(cause):
                return cause
            case DistrecError():
                raise message
            case Output(value):
                assert receive
                receive(value)
            case Began():
                is_training = True
            case Lost(cause):
                is_training = False
                observe(Note(f"The workers were lost: {cause}"))
                observe(Working("Starting Ray workers again"))
            case _:
                observe(message)


@contextmanager
def create_temporary_log() -> Iterator[Path]:
    """Yield the path of a log for `run_on_ray`. It is kept only after an error that may refer to it."""
    with tempfile.NamedTemporaryFile(prefix="distrec-", suffix=".log", delete=False) as file:
        log = Path(file.name)
    try:
        yield log
    except InputError:
        log.unlink()
        raise
    log.unlink()
