"""2,000 tiny trials, killed twice: what is lost, the time of a trial, and the driver's memory and the disk.

python benchmarks/many_trials.py [TRIALS]
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
from harness import DISTREC, save_config

from distrec import demo
from distrec.tuning.records import Ledger

PARALLEL = 2


def disk(*folders):
    """In MB, as the file system counts it."""
    usage = subprocess.run(["du", "-sck", *folders], capture_output=True, text=True).stdout
    return int(usage.split()[-2]) / 1e3


def run_until(file, started_trials, every):
    """Kill the command once that many have started. Returns the records of those that had ended."""
    with psutil.Popen(
        [DISTREC, "tune", file], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as command:
        shown = None
        while command.poll() is None and (count := len([*Path("sweep/trials").glob("*")])) < started_trials:
            if count // every != shown and count > PARALLEL and (drivers := command.children()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    memory, shown = drivers[0].memory_info(), count // every
                    scratch = drivers[0].cmdline()[-1]
                    sizes = (memory.rss - memory.shared) / 1e6, disk("sweep"), disk(scratch)
                    print(f"| {count:,} | {' | '.join(f'{size:.0f}' for size in sizes)} |", flush=True)
            time.sleep(0.5)
        assert command.poll() in (None, 0)
        family = [command, *command.children(recursive=True)] if command.poll() is None else []
        if family:
            command.kill()
        psutil.wait_procs(family, timeout=30)
    return [record for record in Ledger(Path("sweep")).read() if record.status != "running"]


def main(trials):
    demo.generate(files := Path("files").absolute(), users=100, items=60, per_user=10)
    config = {
        "task": "rating",
        "data": demo.data_section(files),
        "model": {"name": "mf"},
        "train": {"epochs": 3},
    }
    file = save_config("sweep", config | {"tune": {"trials": trials, "parallel": PARALLEL}})
    print("| Trials | Driver, MB | The sweep's folder, MB | Ray's folder, MB |\n|---|---|---|---|")
    *killed, final = [run_until(file, share * trials, trials // 10) for share in (0.15, 0.3, 2)]

    table = pq.read_table("sweep/trials.parquet").to_pydict()
    checks = {
        "Ended at the kills": [*map(len, killed)],
        "All of those kept unchanged": all(record in final for records in killed for record in records),
        "Each number once": table["trial"] == [*range(trials)],
        "Each ended once": sorted(record.ended for record in final) == [*range(trials)],
        "Distinct values": len({repr(record.values) for record in final}),
        "Failed": table["status"].count("failed"),
    }
    print(*(f"{name}: {value}" for name, value in checks.items()), sep="\n")
    last = sorted(final, key=lambda record: record.ended)[len(killed[-1]) + 10 :]
    each = PARALLEL * (last[-1].ended_at - last[0].ended_at) / (len(last) - 1)
    epochs = np.mean([len(record.losses) for record in last])
    print(f"A trial holds its core for {each:.3f} s, with its {epochs:.1f} epochs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        main(int(sys.argv[1]) if sys.argv[1:] else 2000)
