"""What each release stored still opens. If one of these fails, write a migration; never a new archive."""

import importlib
import json
import re
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from archive_support import ARCHIVE_DIRECTORY
from support import history

import distrec
from distrec.storage import Document

# For each release that changed a format, the archive that `make_archive.py` generated with it.
RELEASE_ARCHIVES = {"0.1.0": "1.tar.xz"}
ARCHIVES = [ARCHIVE_DIRECTORY / name for name in RELEASE_ARCHIVES.values()]
# Formats that no release has written. They need no archive until the next release.
UNRELEASED_FORMATS = {("checkpoint.json", 2), ("model.json", 2)}
LATEST_RELEASE = "0.1.0"


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_model_predicts_and_recommends_as_it_did(stored):
    for path, expected in json.loads((stored / "expected.json").read_text()).items():
        run = distrec.load(path)
        predictions, scores = run.predict("files/rows.csv")["prediction"], run.recommend([1, 2], k=3)["score"]
        assert predictions.to_pylist() == pytest.approx(expected["predictions"], abs=1e-4), path
        assert scores.to_pylist() == pytest.approx(expected["scores"], abs=1e-4), path


def test_a_checkpoint_resumes_on_its_prepared_data(stored, capsys):
    prepared, first_epoch = set(stored.glob("prepared/*/")), history(stored / "unfinished")
    run = distrec.train("unfinished/config.yaml")
    assert "Resuming fusion in epoch 2" in capsys.readouterr().err
    assert (set(stored.glob("prepared/*/")), history(run.path)[:1]) == (prepared, first_epoch)
    assert run.metrics["test"] == pytest.approx(distrec.load("runs/whole").metrics["test"], abs=1e-3)


def test_a_finished_run_is_found_finished_and_starts_a_warm_one(stored):
    old = distrec.train("runs/whole/config.yaml", quiet=True)
    new = distrec.train(
        "runs/whole/config.yaml", "output=warm", "train.warm_start=runs/whole", "train.epochs=0", quiet=True
    )
    assert new.metrics["test"]["rmse"] == pytest.approx(old.metrics["test"]["rmse"], abs=0.05)


def test_a_sweep_and_a_comparison_go_on(stored):
    trials, runs = (pq.read_table(file) for file in ("sweep/trials.parquet", "comparison/runs.parquet"))
    assert distrec.tune("sweep.yaml", "tune.trials=4", quiet=True).trials[:3].select(
        ["seconds"]
    ) == trials.select(["seconds"])
    assert distrec.compare("comparison.yaml", quiet=True).runs["seconds"] == runs["seconds"]


def list_document_classes(base=Document):
    classes = [base] if hasattr(base, "FILE") and base.__module__.startswith("distrec.") else []
    return classes + [kind for subclass in base.__subclasses__() for kind in list_document_classes(subclass)]


def test_every_released_format_has_an_archive_and_migrations():
    archived_formats = set()
    for archive_path in ARCHIVES:
        with tarfile.open(archive_path) as archive:
            for member in archive:
                if member.name.endswith(".json"):
                    version = json.load(archive.extractfile(member)).get("version")
                    archived_formats.add((Path(member.name).name, version))
    importlib.import_module("distrec.tuning.pipeline")  # defines the remaining documents
    classes = list_document_classes()
    assert len(classes) > 10
    formats = {(kind.FILE, version) for kind in classes for version in range(1, kind.VERSION + 1)}
    assert formats - archived_formats == UNRELEASED_FORMATS
    for kind in classes:
        assert set(kind.MIGRATIONS) == set(range(1, kind.VERSION)), kind.FILE


def test_release_archives_its_formats():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    latest_release = re.search(r"^## (\d\S*)", changelog, re.MULTILINE)[1]
    assert latest_release == LATEST_RELEASE, "Archive UNRELEASED_FORMATS, then update LATEST_RELEASE."
