"""Runs that release 0.1.0 left unfinished resume to the results of its uninterrupted runs."""

import json

import pytest
from archive_support import (
    RESUME_ARCHIVE,
    RESUME_MODELS_ARCHIVE,
    extract_archive,
    list_prepared_directories,
    read_expected_results,
)
from support import history, interrupt
from torch import nn

import distrec
from distrec import InputError
from distrec.models import registry
from distrec.training import parameter_names
from distrec.training.checkpoints import Checkpoint
from distrec.training.parameter_names import VERSION_1_PARAMETERS, ParameterRename

RESUME_CASES = read_expected_results("resume.json")
WARM_START_CASES = read_expected_results("warm_start.json")
TOLERANCE = 1e-9


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def extract_unfinished_run(case, output_directory):
    """Return the path of the run's config."""
    for archive_path in (RESUME_ARCHIVE, RESUME_MODELS_ARCHIVE):
        extract_archive(archive_path, output_directory, "files", "prepared", f"unfinished/{case}")
    return output_directory / "unfinished" / case / "config.yaml"


def assert_results_match(run, expected):
    predictions = run.predict("files/rows.csv")["prediction"].to_pylist()
    assert predictions == pytest.approx(expected["predictions"], rel=0, abs=TOLERANCE)
    losses = [line["loss"] for line in history(run.path)]
    assert losses == pytest.approx(expected["losses"], rel=0, abs=TOLERANCE)


def rename_genre_network(monkeypatch):
    """Store `genre_mf`'s layers under names that sort in the opposite order. Return the renames."""
    model_class = registry.model_class("genre_mf")
    original_init = model_class.__init__
    new_names = {"0": "lower", "2": "inner", "4": "final"}

    def init_with_renamed_layers(model, *arguments):
        original_init(model, *arguments)
        renamed_network = nn.Sequential()
        for name, layer in model.network.named_children():
            renamed_network.add_module(new_names.get(name, name), layer)
        model.network = renamed_network

    monkeypatch.setattr(model_class, "__init__", init_with_renamed_layers)
    return [
        ParameterRename(f"network.{old}", f"network.{new}", ("genre_mf",)) for old, new in new_names.items()
    ]


def test_archive_covers_every_version_1_gradient_model():
    assert VERSION_1_PARAMETERS.keys() <= RESUME_CASES.keys()


@pytest.mark.parametrize("case", RESUME_CASES)
def test_resume_matches_uninterrupted_run(case, tmp_path, capsys):
    config_path = extract_unfinished_run(case, tmp_path)
    prepared_directories = list_prepared_directories(tmp_path / "prepared")
    run = distrec.train(config_path, "train.checkpoint_seconds=600")
    assert f"Resuming {RESUME_CASES[case]['stage']} in epoch 2, after step 2" in capsys.readouterr().err
    assert_results_match(run, RESUME_CASES[case])
    # The refit's data is found by fingerprint, which includes the input files' original directory.
    if case != "refit":
        assert list_prepared_directories(tmp_path / "prepared") == prepared_directories


@pytest.mark.parametrize("case", WARM_START_CASES)
def test_warm_start_restores_dense_optimizer_state(case, tmp_path):
    extract_archive(RESUME_ARCHIVE, tmp_path, "files", f"finished/{case}")
    assert_results_match(distrec.train(WARM_START_CASES[case]["config"], quiet=True), WARM_START_CASES[case])


def test_resumed_run_keeps_version_1_batch_size_limit(tmp_path):
    run = distrec.train(extract_unfinished_run("mf", tmp_path), quiet=True)
    latest_directory = max((run.path / "checkpoints/mf").iterdir())
    assert json.loads((latest_directory / "checkpoint.json").read_text())["version"] == 2
    checkpoint = Checkpoint.load(latest_directory)
    assert (checkpoint.epoch, checkpoint.max_auto_batch_size) == (3, 8192)
    assert Checkpoint().max_auto_batch_size == 65_536


@pytest.mark.parametrize("checkpoint_version", [1, 2])
def test_parameter_rename_requires_migration(checkpoint_version, tmp_path, monkeypatch):
    config_path = extract_unfinished_run("genre_mf", tmp_path)
    if checkpoint_version == 2:
        with interrupt(monkeypatch, "step", 10):
            distrec.train(config_path, quiet=True)
    renames = rename_genre_network(monkeypatch)
    with pytest.raises(InputError, match=r'do not match the model: .*"network\.\w+\.\w+".*PARAMETER_RENAMES'):
        distrec.train(config_path, quiet=True)
    monkeypatch.setattr(parameter_names, "PARAMETER_RENAMES", renames)
    assert_results_match(distrec.train(config_path, quiet=True), RESUME_CASES["genre_mf"])


def test_saved_model_loads_after_parameter_rename(tmp_path, monkeypatch):
    run_path = distrec.train(extract_unfinished_run("genre_mf", tmp_path), quiet=True).path
    renames = rename_genre_network(monkeypatch)
    with pytest.raises(InputError, match="do not match the model"):
        distrec.load(run_path).predict("files/rows.csv")
    monkeypatch.setattr(parameter_names, "PARAMETER_RENAMES", renames)
    assert_results_match(distrec.load(run_path), RESUME_CASES["genre_mf"])
