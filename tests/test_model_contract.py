"""What every registered model must do, on each of its tasks."""

import gc
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import make_job, prepared_lanes, split_for, trainer_for

import distrec
from distrec.config import load_config
from distrec.data.schema import Part
from distrec.distributed import SingleProcess
from distrec.evaluation.evaluator import Evaluator
from distrec.models.registry import MODELS, model_class
from distrec.models.solver import Solver
from distrec.training.saved_model import open_model

CASES = [(name, task) for name in MODELS for task in model_class(name).Config.TASKS]
# These know nothing of the user, shrink their ratings to the mean, or rank by ratings alone.
WEAK = {"popular", "hosvd", "precon"}


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def run(request, planted, tmp_path_factory):
    name, task = request.param
    config = {"output": tmp_path_factory.mktemp(name), "task": task, "data": planted}
    label = "liked" if task == "click" else "rating"
    batch_size = 16 if name == "sasrec" else 128
    overrides = f"model.name={name}", f"data.interactions.label={label}", f"train.batch_size={batch_size}"
    return distrec.train(config, *overrides, split_for(name), "train.epochs=8", quiet=True)


def test_it_learns_the_planted_structure(run):
    config = load_config(run.path / "config.yaml")
    is_weak = config.model["name"] in WEAK
    if config.task == "rating":
        assert run.metrics["test"]["rmse"] < 0.97 * prepared_lanes(config).schema.label.std
    elif config.task == "click":
        assert run.metrics["test"]["auc"] > (0.6 if is_weak else 0.7)
    else:
        chance = 10 / 100  # of the 120 items, a user has about 20
        assert run.metrics["test"]["recall@10"] > (1.5 if is_weak else 2.5) * chance


def test_the_saved_model_alone_gives_the_reported_metrics(run, tmp_path):
    config = load_config(run.path / "config.yaml")
    search = open_model(shutil.copytree(run.path / "model", tmp_path / "moved"))
    evaluator = Evaluator(config, prepared_lanes(config), SingleProcess())
    for part in (Part.VALIDATION, Part.TEST):
        assert evaluator.evaluate(search, part) == pytest.approx(run.metrics[part.key], abs=1e-6)


def test_it_recommends_the_unseen_items_that_it_predicts_highest(run, planted):
    users, k = [1, 2, 300], 5
    seen = run.predict(planted["interactions"]["path"]).to_pandas().query("user in @users")
    everything = {"user": np.repeat(users, 120), "item": [f"film-{item}" for item in range(120)] * len(users)}
    predicted = run.predict(everything).to_pandas().set_index(["user", "item"])["prediction"]
    unseen = predicted.drop(list(zip(seen["user"], seen["item"], strict=True)))

    recommended = run.recommend(users, 25).to_pandas()
    assert recommended["user"].tolist() == np.repeat(users, 25).tolist()
    assert recommended["rank"].tolist() == list(range(1, 26)) * len(users)
    if load_config(run.path / "config.yaml").task == "click":  # what was only shown may be shown again
        marked = recommended.merge(seen.query("liked == 'false'")[["user", "item", "liked"]], how="left")
        recommended = marked[marked["liked"].isna()]
    recommended = recommended.groupby("user").head(k)
    scores = pytest.approx(recommended["score"].tolist(), abs=1e-4)
    assert unseen[list(zip(recommended["user"], recommended["item"], strict=True))].tolist() == scores
    assert [score for user in users for score in unseen[user].nlargest(k)] == scores


def test_shared_items_score_as_each_querys_own(run):
    scorer = open_model(run.path / "model").scorer
    queries = scorer.encode_queries(pa.record_batch({"user": [0, 1, 2]}), Part.TRAIN)
    items = scorer.encode_items(np.arange(5))
    shared = scorer.model.score(queries, {key: values[None] for key, values in items.items()}).expand(3, 5)
    own = scorer.model.score(queries, {key: values.expand(3, *values.shape) for key, values in items.items()})
    torch.testing.assert_close(shared, own)
    assert own.isfinite().all()


@pytest.mark.parametrize("name", [name for name in MODELS if not issubclass(model_class(name), Solver)])
def test_every_weight_is_trained(name, config):
    job = make_job(
        config,
        f"model.name={name}",
        f"task={model_class(name).Config.TASKS[0]}",
        split_for(name),
        "train={weight_decay: 0, precision: fp32, batch_size: 64}",
    )
    trainer, model = trainer_for(job, SingleProcess())

    def weights():
        return dict(model.named_parameters()) | {
            key: s["weights"] for key, s in trainer.tables.shards.items()
        }

    before = {key: values.detach().clone() for key, values in weights().items()}
    for batch in trainer.iterate_epoch(1):
        trainer.step(batch)
    assert [key for key, values in weights().items() if torch.equal(values, before[key])] == []


def test_a_task_that_it_lacks_is_refused(config):
    with pytest.raises(distrec.InputError, match=r"ease is for ranking\. For rating, use one of fusion"):
        distrec.train(config, "model.name=ease", quiet=True)


@pytest.mark.parametrize("name", MODELS)
def test_its_options_are_described(name):
    assert all(
        option.description for key, option in model_class(name).Config.model_fields.items() if key != "name"
    )


@pytest.mark.parametrize("name", ["fusion", "neumf", "dlrm", "sasrec"])
def test_a_steps_tensors_are_freed_without_the_collector(config, name, monkeypatch):
    monkeypatch.setattr("distrec.training.dense_pass._MAX_RECORDINGS", 0)
    job = make_job(config, "task=ranking", f"model.name={name}", split_for(name))
    trainer, _ = trainer_for(job, SingleProcess())
    batch = next(trainer.iterate_epoch(1))
    trainer.step(batch)  # it may compile
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        trainer.step(batch)
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
