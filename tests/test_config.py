from pathlib import Path

import pytest

from distrec import InputError
from distrec.config import dump_yaml, load_config, values_of
from distrec.models.registry import with_model_defaults
from distrec.tuning.entries import _points

BASE = {
    "output": "runs/a",
    "task": "rating",
    "data": {"interactions": {"path": "r.csv", "label": "stars"}},
    "model": {"name": "fusion"},
}


def resolve(*overrides):
    return with_model_defaults(load_config(BASE, overrides))


def test_overrides_take_the_type_of_their_key():
    config = resolve("output=007", "train.lr=1e-4", "model.layers=[8, 4]", "model.history=false", "eval.k=5")
    assert (config.output, config.train.lr, config.eval.k) == ("007", 0.0001, [5])
    assert (config.model["layers"], config.model["history"]) == ([8, 4], False)
    assert "train" not in BASE


@pytest.mark.parametrize(("text", "separator"), [("::", "::"), ("|", "|"), (r"\t", "\t"), ('" "', " ")])
def test_separators_survive_as_overrides(text, separator):
    assert resolve(f"data.interactions.separator={text}").data.interactions.separator == separator


@pytest.mark.parametrize(("text", "value"), [("all", "all"), ("100", 100), ("rivals.csv", "rivals.csv")])
def test_candidates_are_all_a_number_or_a_file(text, value):
    assert resolve(f"eval.candidates={text}").eval.candidates == value


def test_spark_properties_keep_their_dots():
    assert resolve("data.spark.spark.master=local[1]").data.spark == {"spark.master": "local[1]"}


def test_split_sizes_default_by_method():
    split = resolve("data.split.method=last").data.split
    assert (split.validation, split.test) == (1, 1)


def test_the_users_value_beats_the_models_default():
    assert resolve().train.l2 > 0
    assert resolve("train.l2=0").train.l2 == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", 'train.epoch: unknown key. Did you mean "epochs"'),
        ("model.dims=3", 'model.dims: unknown key. Did you mean "dim"'),
        ("model.name=neumff", 'model.name: there is no model "neumff". Did you mean "neumf"'),
        ("train.epochs=many", "train.epochs: .*integer.*'many'"),
        ("train.lr=nan", "train.lr: .*finite"),
        ("train.epochs", "is not an override"),
        ("model.layers=[1,", "model.layers: .* not valid YAML"),
        ("data.split.test=0.95", "data.split: .*below 1"),
        ("data.split.test=test.csv", "needs method=given"),
        ("data.interactions.label=null", "needs data.interactions.label"),
        ("data.interactions.numeric=[stars]", 'column "stars" is used twice'),
        ("data.interactions.encoding=klingon", "not an encoding"),
        ("data.dataset=ml-1m", "either interactions or dataset"),
        ("eval.candidates=0", "eval.candidates: sample at least 1"),
    ],
)
def test_a_mistake_names_its_key(override, message):
    with pytest.raises(InputError, match=message):
        resolve(override)


@pytest.mark.parametrize(
    ("text", "message"), [("a: [", "not valid YAML"), ("", "not a config"), ("a: 1\na: 2", "duplicate key")]
)
def test_a_broken_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(path)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("conf/**/*.yaml")), ids=lambda p: p.stem
)
def test_a_shipped_config_resolves_and_reads_back(path, tmp_path):
    for _, _, own in _points(load_config(path)):  # a comparison has many
        (saved := tmp_path / "config.yaml").write_text(dump_yaml(config := with_model_defaults(own)))
        assert values_of(load_config(saved)) == values_of(config)
