"""Models by name."""

import pkgutil
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from distrec.config import Config, TrainConfig, validate
from distrec.data.schema import Schema
from distrec.errors import InputError, suggest
from distrec.models.ensemble import Ensemble
from distrec.models.model import Model, ModelConfig, SteppedConfig
from distrec.models.solver import Solver
from distrec.randomness import make_key

# As `module:class`, since a model is imported only when it is used: some need SciPy, which is slow to load.
MODELS = {
    "fusion": "fusion:Fusion",
    "fm": "fusion:FM",
    "dnn": "fusion:DNN",
    "wide_deep": "fusion:WideDeep",
    "deepfm": "fusion:DeepFM",
    "dcn": "fusion:DCN",
    "mf": "ncf:MF",
    "gmf": "ncf:GMF",
    "mlp": "ncf:MLP",
    "neumf": "ncf:NeuMF",
    "dlrm": "dlrm:DLRM",
    "genre_mf": "genre_mf:GenreMF",
    "svdpp": "svdpp:SVDpp",
    "lrml": "lrml:LRML",
    "sasrec": "sasrec:SASRec",
    "long_short": "long_short:LongShort",
    "tcup": "tcup:TCUP",
    "hosvd": "tucker:HOSVD",
    "precon": "tucker:Precon",
    "als": "als:ALS",
    "ials": "als:IALS",
    "user_knn": "knn:UserKNN",
    "item_knn": "knn:ItemKNN",
    "ease": "ease:EASE",
    "popular": "popular:Popular",
}


def model_class(name: str) -> type[Model]:
    return pkgutil.resolve_name(f"distrec.models.{MODELS[name]}")


def model_config(section: Mapping[str, Any]) -> ModelConfig:
    """Check the `model` section against the options of the model that it names."""
    name = str(section.get("name", ""))
    if name not in MODELS:
        problem = f'there is no model "{name}".' if name else "this key is required."
        raise InputError(f"model.name: {problem} {suggest(name, MODELS)}")
    return validate(model_class(name).Config, dict(section), under=("model",))


def with_model_defaults(config: Config) -> Config:
    """`config` with every option of its model spelt out, and that model's defaults for `train`."""
    model = model_config(config.model)
    if config.task not in model.TASKS:
        others = ", ".join(name for name in MODELS if config.task in model_class(name).Config.TASKS)
        raise InputError(
            f"model.name: {model.name} is for {' and '.join(model.TASKS)}. "
            f"For {config.task}, use one of {others}."
        )
    split = config.data.split
    cuts_at_random = split.method in ("random", "given") and split.validation + split.test_size
    if model.IS_SEQUENTIAL and cuts_at_random:
        raise InputError(
            f"data.split: {model.name} predicts a user's next item, so the held-out rows must be the latest. "
            "Set data.split.method to last or time; or, with given, set data.split.validation=0."
        )
    defaults = model.train_defaults(config.task)
    if config.train.warm_start:
        if issubclass(model_class(model.name), Solver):
            raise InputError(
                f"train.warm_start: {model.name} is fitted in one go. Fit it again, on all the rows."
            )
        # It has no slow first epochs to sit out; and the dense layers serve the users without new rows too.
        defaults |= {"patience": 1, "lr": TrainConfig(**defaults).lr / 10}
        if model.IS_SEQUENTIAL:
            defaults["replay"] = 0
            if config.train.model_dump(exclude_unset=True).get("replay"):
                raise InputError(
                    f"train.replay: a sample of old rows is no sequence, as {model.name} needs. Use 0."
                )
    train = TrainConfig(**defaults | config.train.model_dump(exclude_unset=True))
    return config.model_copy(update={"model": model.model_dump(), "train": train})


def build_model(config: ModelConfig, schema: Schema, seed: int = 0) -> Model:
    """The same initial weights on every worker, and the caller's generator left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(make_key(seed, "dense"))
        build = partial(model_class(config.name), config, schema)
        if isinstance(config, SteppedConfig) and (config.members > 1 or config.output != "linear"):
            return Ensemble(config, schema, build)
        return build()
