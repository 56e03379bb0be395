"""Prepared data and comparison entries of release 0.1.0 are found under their stored names."""

import dataclasses
import hashlib
from pathlib import Path

import pytest
from archive_support import RESUME_ARCHIVE, extract_archive, list_prepared_directories, read_expected_results

import distrec
from distrec.config import load_config
from distrec.models.registry import with_model_defaults
from distrec.preprocess.recipe import Recipe
from distrec.preprocess.sources import Column, Table
from distrec.preprocess.version_1_fingerprint import compute_version_1_fingerprint
from distrec.run_folder import RunIdentity
from distrec.tuning.entries import plan_entries

FINGERPRINT_RECORDS = read_expected_results("fingerprints.json")


@pytest.fixture(autouse=True)
def extract_input_files(tmp_path, monkeypatch):
    extract_archive(RESUME_ARCHIVE, tmp_path, "files", "finished/adam")
    monkeypatch.chdir(tmp_path)


def make_recipe(record):
    return Recipe.of(with_model_defaults(load_config(record["config"], record["overrides"])))


def compute_expected_fingerprint(record):
    """Return the fingerprint that release 0.1.0 would compute in the working directory."""
    return hashlib.sha256(record["hashed_text"].replace("{ROOT}", str(Path.cwd())).encode()).hexdigest()[:16]


@pytest.mark.parametrize("record", FINGERPRINT_RECORDS)
def test_version_1_fingerprint_is_reproduced(record):
    fingerprint = compute_version_1_fingerprint(make_recipe(record).description)
    assert fingerprint == compute_expected_fingerprint(record)


def test_fingerprints_differ_between_recipes():
    assert len({make_recipe(record).fingerprint for record in FINGERPRINT_RECORDS}) == len(
        FINGERPRINT_RECORDS
    )


def test_newer_setting_never_matches_version_1_data():
    description = make_recipe(FINGERPRINT_RECORDS[0]).description
    assert compute_version_1_fingerprint(description | {"new_setting": True}) is None


def test_description_accounts_for_every_recipe_attribute():
    """After adding an attribute, add it to `Recipe.description`, and only then update these counts."""
    assert [len(dataclasses.fields(kind)) for kind in (Recipe, Table, Column)] == [7, 8, 8]


def test_new_run_reuses_version_1_prepared_data(tmp_path):
    record = FINGERPRINT_RECORDS[0]
    extract_archive(RESUME_ARCHIVE, tmp_path, "prepared", "unfinished/kernel_adam/run.json")
    stored_name = RunIdentity.load(tmp_path / "unfinished/kernel_adam").data
    Path("prepared", stored_name).rename(Path("prepared", compute_expected_fingerprint(record)))
    prepared_directories = list_prepared_directories(tmp_path / "prepared")
    distrec.train(record["config"], quiet=True)
    assert list_prepared_directories(tmp_path / "prepared") == prepared_directories


@pytest.mark.parametrize("record", read_expected_results("entry_names.json"))
def test_version_1_entry_names_are_reproduced(record):
    def prepare(config):
        return distrec.prepare(config, quiet=True), None

    entries = plan_entries(load_config(record["config"]), Path("entries"), prepare)
    assert [entry.folder.name for entry in entries] == record["names"]
