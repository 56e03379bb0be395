"""Adding or removing a config key keeps stored runs, sweeps and comparisons valid."""

from pathlib import Path
from unittest import mock

import pytest
from archive_support import ARCHIVE_DIRECTORY, extract_archive
from pydantic.fields import FieldInfo

import distrec
from distrec import InputError
from distrec.config import Attributes, Config, DataConfig, Split, TrainConfig, dump_yaml, load_config
from distrec.config.migrations import (
    MIGRATIONS,
    NO_DEFAULT,
    AddedKey,
    RemovedKey,
    get_config_version,
    get_implied_value,
)
from distrec.config.version_1_keys import MODEL_KEYS
from distrec.models.registry import model_class, with_model_defaults
from distrec.preprocess.recipe import Recipe
from distrec.tuning import pipeline
from distrec.tuning.entries import plan_entries

RUN_CONFIG = "runs/whole/config.yaml"


@pytest.fixture(autouse=True)
def extract_stored_results(tmp_path, monkeypatch):
    paths = ("files", "prepared", "runs/whole", "sweep", "sweep.yaml", "comparison", "comparison.yaml")
    extract_archive(ARCHIVE_DIRECTORY / "1.tar.xz", tmp_path, *paths)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "run_on_ray", lambda *_: pytest.fail("Stored results were not reused."))


@pytest.fixture
def set_field():
    """Return a function that adds a field to a config section, or removes it if `default` is omitted."""
    original_fields = {}

    def rebuild_sections():
        for section in (*original_fields, DataConfig, Config):
            section.model_rebuild(force=True)

    def set_field(section, name, default=None):
        original_fields.setdefault(section, section.__pydantic_fields__)
        fields = {key: field for key, field in section.__pydantic_fields__.items() if key != name}
        if default is not None:
            fields[name] = FieldInfo.from_annotated_attribute(type(default), default)
        section.__pydantic_fields__ = fields
        rebuild_sections()

    yield set_field
    for section, fields in original_fields.items():
        section.__pydantic_fields__ = fields
    rebuild_sections()


@pytest.fixture
def add_migration(monkeypatch):
    return lambda *changes: monkeypatch.setitem(MIGRATIONS, get_config_version(), list(changes))


def list_result_times():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("metrics.json")}


def assert_results_are_reused(*overrides):
    result_times = list_result_times()
    distrec.train(RUN_CONFIG, quiet=True).predict("files/rows.csv")
    distrec.train("sweep/best.yaml", "output=sweep/best", quiet=True)
    distrec.tune("sweep.yaml", *overrides, quiet=True)
    distrec.compare("comparison.yaml", *overrides, quiet=True)
    assert list_result_times() == result_times


def list_entry_names(*overrides):
    prepared_directory = distrec.prepare("comparison.yaml", quiet=True)
    config = load_config("comparison.yaml", overrides)
    entries = plan_entries(config, Path("comparison/entries"), lambda _: (prepared_directory, None))
    return [entry.folder.name for entry in entries]


def test_added_keys_need_no_migration(set_field):
    fingerprint = Recipe.of(load_config(RUN_CONFIG)).fingerprint
    entry_names = list_entry_names("compare.models=[mf]")
    set_field(TrainConfig, "gradient_clip", 1.5)
    set_field(Attributes, "language", "en")
    set_field(Split, "gap_days", 0)
    assert load_config(RUN_CONFIG).train.gradient_clip == 1.5
    assert_results_are_reused()
    assert Recipe.of(load_config(RUN_CONFIG)).fingerprint == fingerprint
    assert list_entry_names("compare.models=[mf]") == entry_names


def test_added_key_with_another_value_differs(set_field):
    set_field(Split, "gap_days", 0)
    override = "data.split.gap_days=7"
    with pytest.raises(InputError, match=r"run that differs: data\.split\.gap_days was 0 and is now 7"):
        distrec.train(RUN_CONFIG, override, quiet=True)
    with pytest.raises(InputError, match=r"sweep that differs: data\.split\.gap_days was 0 and is now 7"):
        distrec.tune("sweep.yaml", override, quiet=True)
    assert not set(list_entry_names(override)) & set(list_entry_names())
    fingerprints = {
        Recipe.of(load_config(RUN_CONFIG, overrides)).fingerprint for overrides in ([], [override])
    }
    assert len(fingerprints) == 2


def test_added_model_option_is_migrated(set_field, add_migration):
    model_names = ("fusion", "mf", "als")
    for model_name in model_names:
        set_field(model_class(model_name).Config, "temperature", 1.0)
    add_migration(AddedKey("model.temperature", model_names, previous_value=1.0))
    assert_results_are_reused()


def test_stored_config_keeps_previous_value_of_added_key(set_field, add_migration):
    set_field(Split, "gap_days", 7)
    add_migration(AddedKey("data.split.gap_days", previous_value=0))
    assert load_config(RUN_CONFIG).data.split.gap_days == 0
    assert load_config("sweep.yaml").data.split.gap_days == 7  # written by the user, without a version
    assert_results_are_reused("data.split.gap_days=0")


def test_removed_keys_are_migrated(set_field, add_migration):
    entry_names = list_entry_names("compare.models=[mf]")
    set_field(TrainConfig, "margin")
    set_field(model_class("als").Config, "bias_l2")
    add_migration(
        RemovedKey("train.margin", upgrade_step="Delete it.", stored_values=(0.5,)),
        RemovedKey("model.bias_l2", ("als",), upgrade_step="Delete it.", stored_values=(1.0, 5)),
    )
    with mock.patch.object(model_class("als").Config, "bias_l2", 5, create=True):  # the model still reads it
        assert_results_are_reused()
        assert list_entry_names("compare.models=[mf]") == entry_names


@pytest.mark.parametrize("model_name", MODEL_KEYS)
def test_new_model_options_are_declared(model_name):
    new_options = model_class(model_name).Config.model_fields.keys() - set(MODEL_KEYS[model_name].split())
    undeclared = [
        name for name in new_options if get_implied_value(f"model.{name}", model_name) is NO_DEFAULT
    ]
    assert not undeclared, "Add an AddedKey to distrec/config/migrations.py."


@pytest.mark.parametrize("path", [RUN_CONFIG, "sweep/best.yaml"])
def test_stored_config_is_rewritten_with_a_version(path):
    assert "resident: true" in Path(path).read_text()
    config = with_model_defaults(load_config(path))
    Path(path).write_text(dump_yaml(config))
    assert Path(path).read_text().startswith(f"version: {get_config_version()}\n")
    assert load_config(path) == config


@pytest.mark.parametrize("override", ["cluster.resident=false", "cluster={resident: true}"])
def test_removed_key_override_reports_upgrade_step(override):
    with pytest.raises(InputError, match=r"cluster\.resident: this key was removed\. Delete it"):
        distrec.train(RUN_CONFIG, override, quiet=True)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("2", r"cluster\.resident: this key was removed"),
        ("99", r"config\.yaml has format version 99, .* Upgrade distrec"),
        ("latest", "invalid format version: 'latest'"),
    ],
)
def test_config_version_is_validated(version, message):
    Path(RUN_CONFIG).write_text(f"version: {version}\n{Path(RUN_CONFIG).read_text()}")
    with pytest.raises(InputError, match=message):
        load_config(RUN_CONFIG)
