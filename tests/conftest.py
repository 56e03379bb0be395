import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import settings
from ray_support import Command
from support import require

import distrec
from distrec import demo

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """The `data` section for small generated files with planted structure."""
    folder = tmp_path_factory.mktemp("planted")
    demo.generate(folder / "files", users=300, items=120, per_user=20)
    return demo.data_section(folder / "files") | {"engine": "duckdb", "cache": folder / "prepared"}


@pytest.fixture
def config(planted, tmp_path):
    return {
        "output": tmp_path / "run",
        "task": "rating",
        "data": planted,
        "model": {"name": "mf"},
        "train": {"epochs": 2, "batch_size": 256},
    }


@pytest.fixture
def own_rows(tmp_path):
    """Make a config, with nothing held out, from the text of an interactions file."""
    numbers = itertools.count()

    def make(text, task="ranking", **interactions):
        path = tmp_path / f"rows-{next(numbers)}.csv"
        path.write_text(text)
        label = {"label": "rating"} if task == "rating" else {}
        return {
            "output": path.with_suffix(""),
            "task": task,
            "data": {
                "interactions": {"path": path, **label, **interactions},
                "split": {"validation": 0, "test": 0},
                "engine": "duckdb",
            },
            "model": {"name": "popular"},
        }

    return make


@pytest.fixture(scope="session")
def public_data():
    if "DISTREC_TEST_DATA" not in os.environ:
        pytest.skip("set DISTREC_TEST_DATA to a folder of public data sets")
    return Path(os.environ["DISTREC_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def java():
    require(shutil.which("java") or "JAVA_HOME" in os.environ, "Spark needs Java, which was not found")


@pytest.fixture(scope="session")
def weed():
    require(shutil.which("weed"), "SeaweedFS, the S3 server, was not found")


@pytest.fixture(scope="session")
def ranking_run(planted, tmp_path_factory):
    config = {"output": tmp_path_factory.mktemp("neumf"), "task": "ranking", "data": planted}
    return distrec.train(config, "model.name=neumf", "train.epochs=4", "train.batch_size=128", quiet=True)


@pytest.fixture
def start(config):
    commands = []

    def start(*overrides, **options):
        commands.append(Command(config, *overrides, **options))
        return commands[-1]

    yield start
    for process in (process for command in commands for process in command.processes()):
        with suppress(psutil.NoSuchProcess):
            process.kill()
