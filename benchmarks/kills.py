"""Kill two-worker runs at random moments, and fill their disk. Each must end with an unbroken run's bytes.

python benchmarks/kills.py    # as root, for a small file system of its own
"""

import contextlib
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import DISTREC, digests, history, save_config

from distrec.synthetic import Clicks, write_log

RUNS, KILLS_EACH = 5, 6
VICTIMS = {"worker": "ray::RayTrainWorker", "driver": "distrec.cluster.driver", "command": f"{DISTREC} train"}
MOMENTS = ("at any moment", "during a checkpoint")


def start(config, *overrides):
    return psutil.Popen(
        [DISTREC, "train", config, *overrides], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    )


def finish(command):
    _, screen = command.communicate()
    assert command.returncode == 0, screen


def half_written(run):
    folders = sorted(Path(run).glob("checkpoints/*/*"))
    return [folder.name for folder in folders[-1:] if not (folder / "checkpoint.json").exists()]


def kill_repeatedly(config, run, plan, rng):
    """Returns how many kills left a half-written checkpoint behind."""
    command, torn = None, 0
    for victim, moment in plan:
        command = command or start(config, f"output={run}")
        assert any("Plan for" in line for line in command.stderr), "the run ended before its kills"
        family = [command, *command.children(recursive=True)]
        target = rng.choice([p for p in family if p.is_running() and VICTIMS[victim] in command_line(p)])
        time.sleep(rng.uniform(0.2, 4))
        while moment == "during a checkpoint" and not half_written(run):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.03))
        target.kill()
        time.sleep(0.5)
        torn += bool(half_written(run))
        if victim != "worker":  # a worker, Ray Train replaces
            command.communicate()
            command = None
    finish(command or start(config, f"output={run}"))
    return torn


def command_line(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def fill_the_disk(config):
    """Room for one checkpoint and a half, and then for all."""
    size = sum(path.stat().st_size for path in max(Path("unbroken/checkpoints/dlrm").iterdir()).rglob("*"))
    Path("small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size * 3 // 2}", "none", "small"], check=True)
    try:
        _, screen = (command := start(config, "output=small/run")).communicate()
        assert (command.returncode, "A disk is full" in screen, "Traceback" in screen) == (1, True, False), (
            screen
        )
        assert list(Path("small/run").glob("checkpoints/*/*/checkpoint.json"))
        subprocess.run(["mount", "-o", f"remount,size={size * 8}", "small"], check=True)
        finish(start(config, "output=small/run"))
        return digests("small/run/model")
    finally:
        subprocess.run(["umount", "small"], check=True)


def main():
    config = write_log(Clicks(categorical=6, numeric=3, values=100_000), Path("log").absolute(), 300_000)
    config["data"]["cache"] = "prepared"
    config["train"] = {"epochs": 8, "patience": 0, "checkpoint_seconds": 0.5}
    config["cluster"] = {"workers": 2, "cpus": 1, "retries": KILLS_EACH}
    finish(start(file := save_config("unbroken", config)))
    expected, rng = digests("unbroken/model"), random.Random(0)

    kills = [(victim, moment) for victim in VICTIMS for moment in MOMENTS] * RUNS
    rng.shuffle(kills)
    print("| Run | Kills | Left a half-written checkpoint | Same bytes |\n|---|---|---|---|")
    for run in range(RUNS):
        plan = kills[run::RUNS]
        torn = kill_repeatedly(file, f"run-{run}", plan, rng)
        counts = ", ".join(
            f"{count} {victim}" for victim, count in Counter(victim for victim, _ in plan).items()
        )
        same = digests(f"run-{run}/model") == expected
        metrics = [[epoch["validation"] for epoch in history(name)] for name in (f"run-{run}", "unbroken")]
        print(f"| {run + 1} | {counts} | {torn} | {same and metrics[0] == metrics[1]} |", flush=True)
    print(f"| Full disk | | | {fill_the_disk(file) == expected} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        main()
