"""Sweeps and comparisons, with their work done in this process in place of Ray Tune."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scipy import stats
from support import files_of, history, split_for, write_config

import distrec
from distrec.cli import main
from distrec.config import load_config
from distrec.evaluation.evaluator import Evaluator
from distrec.models.registry import MODELS, model_class
from distrec.training.checkpoints import best_in
from distrec.training.trainer import Trainer
from distrec.tuning import member
from distrec.tuning.comparison import Outcome
from distrec.tuning.planning import dimensions_of, plan_sweep
from distrec.tuning.records import Ledger
from distrec.tuning.statistics import holm, margin, paired_p_value


class TwoAtATime:
    """Takes turns between two pieces of work, an epoch at a time."""

    def __init__(self):
        self.steps_left, self.starts = np.inf, 0

    def __call__(self, mission, log, observe, control):
        self.starts += 1
        agenda, running = mission.argument.agenda.work(observe), []
        while True:
            while len(running) < 2 and (work := next(agenda, None)):
                running.append((work, member.Member(work.order)))
                running[-1][1].take(work.order)
            if not running:
                return
            if (steps_left := self.steps_left) <= 0:
                self.steps_left = np.inf
                raise KeyboardInterrupt
            self.steps_left = steps_left - 1
            work, worker = running.pop(0)
            if work.hear(worker.step()):
                running.append((work, worker))


@pytest.fixture(autouse=True)
def ray(monkeypatch):
    monkeypatch.setattr("distrec.tuning.pipeline.run_on_ray", runner := TwoAtATime())
    monkeypatch.setattr(member, "dedicate_process", lambda threads: None)
    return runner


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("distrec.tuning.plots.write_plots", lambda *arguments: None)


@pytest.fixture
def sweep(config, no_plots):
    return config | {"train": {"epochs": 4, "batch_size": 1024}, "tune": {"trials": 8, "first_rung": 1}}


def plan_of(config, *overrides):
    config = load_config(config, overrides)
    return plan_sweep(config, dimensions_of(config), lambda own: (distrec.prepare(own, quiet=True), None))


def test_a_sweep_leaves_a_winner_that_train_reproduces(config, tmp_path, monkeypatch, capsys):
    parts, evaluate = [], Evaluator.evaluate
    monkeypatch.setattr(Evaluator, "evaluate", lambda *given: parts.append(given[2].key) or evaluate(*given))
    assert main(["tune", write_config(config), "tune.trials=9", "train.epochs=5", "tune.first_rung=1"]) == 0
    assert (parts.count("test"), parts[-2:]) == (2, ["test", "test"])  # the baseline, and the winner

    output = config["output"]
    trials, best = pq.read_table(output / "trials.parquet").to_pylist(), distrec.load(output / "best")
    winner = min(trials, key=lambda trial: trial["rmse"])
    assert [trial["trial"] for trial in trials] == [*range(9)]
    assert {trial["status"] for trial in trials} == {"completed", "pruned"}
    assert best.metrics["validation"]["rmse"] == winner["rmse"] == min(winner["curve"])
    assert f"train.l2={winner['train.l2']}" in capsys.readouterr().out
    assert [path.parent.name for path in output.glob("trials/*/run")] == [f"{winner['trial']:06}"]
    assert len((best.path / "history.jsonl").read_text().splitlines()) == winner["epochs"]
    assert list(files_of(output / "plots")) == ["best-so-far.png", "parameters.png"]
    page = (output / "report.html").read_text(encoding="utf-8")
    assert (page.count("data:image/png"), f"<title>trial {winner['trial']}<" in page) == (2, True)
    assert best_in(best.path / "checkpoints" / "mf")  # for a warm start

    assert distrec.train(output / "best.yaml", quiet=True).path == best.path
    again = distrec.train(output / "best.yaml", f"output={tmp_path / 'again'}", quiet=True)
    assert again.metrics == best.metrics
    assert files_of(again.path / "model") == files_of(best.path / "model")


def test_a_sweep_refits_its_winner_alone(sweep, tmp_path):
    result = distrec.tune(sweep, "train.refit=true", "tune.trials=3", quiet=True)
    assert {line["model"] for line in history(result.best.path)} == {"mf", "mf-refit"}
    assert result.best.metrics["validation"]["rmse"] == min(result.trials["rmse"].to_pylist())
    again = distrec.train(result.path / "best.yaml", f"output={tmp_path / 'again'}", quiet=True)
    assert again.metrics == result.best.metrics


@pytest.mark.parametrize(
    ("name", "task"), [(name, task) for name in MODELS for task in model_class(name).Config.TASKS[:2]]
)
def test_every_model_has_a_space_that_holds_its_defaults(config, name, task):
    if (name, task) == ("popular", "ranking"):
        with pytest.raises(distrec.InputError, match="Give a space"):
            distrec.tune(config, "task=ranking", "model.name=popular", quiet=True)
        return
    plan = plan_of(config | {"train": {}}, f"model.name={name}", f"task={task}", split_for(name))
    assert plan.space.values(plan.space.point(plan.start)) == {
        key: plan.start[key] for key in plan.space.dimensions
    }


def test_keys_that_the_config_sets_are_not_tuned_unless_the_space_says_so(config):
    assert set(plan_of(config, "model.dim=8").space.dimensions) == {"train.table_lr", "train.l2", "train.lr"}
    plan = plan_of(
        config,
        "model.dim=8",
        "tune.space.model.dim={range: [4, 9]}",
        "tune.space.train.averaging={range: [0, 1]}",
    )
    assert plan.space.values(np.array([0.6, 0.25])) == {"model.dim": 7, "train.averaging": 0.25}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{train.lrr: [1]}", 'tune.space.train.lrr: unknown key. Did you mean "train.lr"?'),
        ("{model.layers: [[8]]}", "tune.space.model.layers: unknown key"),
        ("{train.lr: 0.1}", "write a list of choices"),
        ("{train.lr: {log: [0, 1]}}", "greater than 0"),
        ("{train.lr: {range: [1, 0.1]}}", "below the second"),
        ("{train.lr: {range: [0, 1]}}", "tune.space.train.lr: Input should be greater than 0"),
        ("{model.dim: [8, wide]}", "tune.space.model.dim: Input should be a valid integer"),
        ("{train.precision: {range: [0, 1]}}", "tune.space.train.precision"),
        ("{data.min_count: {range: [1, 9]}}", "give a list of choices"),
        ("{data.min_cont: [1, 2]}", 'Did you mean "min_count"?'),
        ("{data.split.seed: [1, 2]}", "cannot be compared"),
        ("{data.split: [{method: last}, {method: time}]}", "cannot be compared"),
        ("{data.interactions.label: [rating, liked]}", "cannot be compared"),
        ("{cluster.workers: [1, 2]}", "does not change a run's result"),
    ],
)
def test_a_wrong_space_is_refused_before_ray_starts(config, ray, space, message):
    with pytest.raises(distrec.InputError, match=re.escape(message)):
        distrec.tune(config, f"tune.space={space}", quiet=True)
    assert not ray.starts


def test_choices_may_be_numpys_or_tuples(config):
    space = {"model.dim": np.array([4, 8]), "train.lr": (np.float32(0.5), 0.25), "seed": range(2)}
    plan = plan_of(config | {"tune": {"space": space}})
    assert plan.space.values(np.full(3, 0.9)) == {"model.dim": 8, "train.lr": 0.25, "seed": 1}


def test_a_sweep_needs_validation_rows(config):
    with pytest.raises(distrec.InputError, match=r"data\.split\.validation"):
        distrec.tune(config, "data.split.validation=0", quiet=True)


def test_a_space_may_hold_models_and_data_keys(sweep):
    space = "{model.name: [popular, mf], model.dim: [4], data.min_count: [1, 19]}"
    result = distrec.tune(sweep, f"tune={{space: {space}, search: grid, scheduler: none}}", quiet=True)
    assert len(set(result.trials["rmse"].to_pylist())) == 4
    assert result.trials["status"].to_pylist() == ["completed"] * 4
    assert load_config(result.path / "best.yaml").data.min_count == result.values["data.min_count"]


@pytest.mark.parametrize("model", ["{name: popular}", "{name: neumf, pretrain: true}"])
def test_solvers_and_pretrained_models_are_tuned_too(sweep, model):
    result = distrec.tune(sweep, f"model={model}", "tune.trials=3", "train.epochs=2", quiet=True)
    assert result.best.metrics["validation"]["rmse"] == min(result.trials["rmse"].to_pylist())


def test_an_interrupted_sweep_goes_on_and_a_finished_one_starts_nothing(sweep, ray):
    ledger, before = Ledger(sweep["output"]), []
    for steps in (7, 5):
        ray.steps_left = steps
        with pytest.raises(KeyboardInterrupt):
            distrec.tune(sweep, quiet=True)
        before += ledger.read()
        assert "running" in pq.read_table(sweep["output"] / "trials.parquet")["status"].to_pylist()
    first = distrec.tune(sweep, quiet=True)

    after = ledger.read()
    assert sorted(record.ended for record in after) == [*range(8)]
    assert all(record.values == after[record.number].values for record in before)
    assert all(record == after[record.number] for record in before if record.status != "running")
    starts, files = ray.starts, files_of(first.best.path)
    assert distrec.tune(sweep, quiet=True).trials == first.trials
    assert (ray.starts, files_of(first.best.path)) == (starts, files)

    more = distrec.tune(sweep, "tune.trials=30", quiet=True)
    assert more.trials[:8] == first.trials
    assert more.best.metrics["validation"]["rmse"] == min(more.trials["rmse"].to_pylist())
    assert more.values != first.values


def test_an_interrupted_trial_resumes_from_its_checkpoint(sweep, ray, monkeypatch):
    ray.steps_left, steps, step = 3, [], Trainer.step
    with pytest.raises(KeyboardInterrupt):
        distrec.tune(sweep, "tune.trials=1", quiet=True)
    monkeypatch.setattr(Trainer, "step", lambda trainer, batch: steps.append(1) or step(trainer, batch))
    assert distrec.tune(sweep, "tune.trials=1", quiet=True).trials["epochs"].to_pylist() == [4]
    assert len(steps) == 5  # one epoch


def test_other_settings_do_not_cost_a_first_trial_its_checkpoint(sweep, ray):
    ray.steps_left = 3
    with pytest.raises(KeyboardInterrupt):
        distrec.tune(sweep, "tune.trials=1", quiet=True)
    with pytest.raises(distrec.InputError, match="holds a sweep that differs"):
        distrec.tune(sweep, "train.epochs=5", quiet=True)


def test_a_sweep_refuses_other_settings_or_data_but_not_a_touched_file(sweep, tmp_path):
    ratings = shutil.copy(sweep["data"]["interactions"]["path"], tmp_path)
    own = f"data.interactions.path={ratings}", "tune.trials=2"
    distrec.tune(sweep, *own, quiet=True)
    with pytest.raises(distrec.InputError, match=r'tune\.search was .* and is now "random"'):
        distrec.tune(sweep, *own, "tune.search=random", quiet=True)
    with pytest.raises(distrec.InputError, match=r"train\.epochs was 4 and is now 5"):
        distrec.tune(sweep, *own, "train.epochs=5", quiet=True)
    os.utime(ratings, (0, 0))
    assert len(distrec.tune(sweep, *own, "tune.trials=3", quiet=True).trials) == 3
    with open(ratings, "r+") as file:  # noqa: PTH123
        file.write(file.readlines()[-1])
    with pytest.raises(distrec.InputError, match="has changed"):
        distrec.tune(sweep, *own, quiet=True)


def test_a_sweep_leaves_the_users_own_files_alone_and_lives_beside_a_run(sweep):
    (notes := sweep["output"] / "plots").mkdir(parents=True)
    with pytest.raises(distrec.InputError, match="its plots would be lost"):
        distrec.tune(sweep, quiet=True)
    notes.rmdir()
    model = files_of(distrec.train(sweep, quiet=True).path / "model")
    distrec.tune(sweep, "tune.trials=2", quiet=True)
    assert files_of(distrec.train(sweep, quiet=True).path / "model") == model
    assert [
        "The winner" in (sweep["output"] / name).read_text() for name in ("report.html", "sweep.html")
    ] == [False, True]


def test_a_trial_that_diverges_or_runs_out_of_memory_stops_no_other(sweep, monkeypatch):
    step = Trainer.step

    def greedy(trainer, batch):
        if trainer.tables.shards["user.vector"]["weights"].shape[1] == 5:
            torch.empty(1 << 60, dtype=torch.uint8)
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", greedy)
    space = "tune.space={train.table_lr: [0.1, 1e12], model.dim: [4, 5]}"
    result = distrec.tune(sweep, space, "train.table_optimizer=sgd", quiet=True)
    failures = {(t["train.table_lr"], t["model.dim"]): t["failure"] for t in result.trials.to_pylist()}
    assert result.values == {"train.table_lr": 0.1, "model.dim": 4}
    assert "diverged" in failures[1e12, 4]
    assert "allocate memory" in failures[0.1, 5]


def test_a_sweep_whose_trials_all_fail_stops_early_and_starts_afresh_once_mended(sweep):
    space = "tune.space.train.table_lr={log: [1e12, 1e13]}"
    with pytest.raises(distrec.DistrecError, match=r"All 1\d trials failed.* Training diverged"):
        distrec.tune(sweep, space, "train.table_optimizer=sgd", "tune.trials=500", quiet=True)
    assert distrec.tune(sweep, "tune.trials=2", quiet=True).trials["failure"].null_count == 2


def test_a_full_disk_stops_the_sweep_and_fails_no_trial(sweep, monkeypatch):
    def fill(*arguments):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(Trainer, "save", fill)
    with pytest.raises(distrec.DistrecError, match="A disk is full"):
        distrec.tune(sweep, quiet=True)
    assert {record.status for record in Ledger(sweep["output"]).read()} == {"running"}


def test_a_budget_in_time_ends_the_running_trials_and_outlasts_a_restart(sweep, ray):
    budget = "tune={minutes: 0.005, scheduler: none}", "train={epochs: 100000, patience: 0}"
    result = distrec.tune(sweep, *budget, quiet=True)
    assert set(result.trials["status"].to_pylist()) == {"timed out"}
    assert result.best.metrics["validation"]["rmse"] == min(result.trials["rmse"].to_pylist())
    assert (distrec.tune(sweep, *budget, quiet=True).trials, ray.starts) == (result.trials, 1)


def test_a_trial_gets_the_fewest_workers_that_hold_the_largest_tables(config):
    def footprint(dims, *overrides):
        space = f"tune.space.model.dim={dims}"
        return (
            plan_of(config, space, "cluster.workers=8", "cluster.memory=1MB", *overrides)
            .variants[0]
            .footprint
        )

    assert (footprint([8, 64]).workers, footprint([8, 512, 64]).workers) == (1, 3)
    assert footprint([8], "tune.workers=2").workers == 2
    assert [footprint([dim], "cluster.gpus=1").gpus for dim in (8, 100, 512)] == [0.25, 0.5, 1]
    with pytest.raises(distrec.InputError, match="The tables do not fit"):
        footprint([4096, 8192])


def test_trials_on_a_cluster_are_sized_by_its_gpu_memory(config, monkeypatch):
    missions = []

    def send_gpu_memory(mission, log, observe, control, receive):
        missions.append(mission)
        receive(1_000_000)

    def get_footprint(dim, *overrides):
        cluster = "cluster={address: '127.0.0.1:6379', gpus: 1, workers: 8}"
        return plan_of(config, f"tune.space.model.dim=[{dim}]", cluster, *overrides).variants[0].footprint

    monkeypatch.setattr("distrec.tuning.planning.run_on_ray", send_gpu_memory)
    monkeypatch.setattr("distrec.tuning.planning._gpu_memory_by_address", {})
    assert get_footprint(512, "cluster.memory=1GB").workers == 1
    assert missions == []
    assert get_footprint(512).workers == 3
    assert get_footprint(100).gpus == 0.5
    assert len(missions) == 1


def test_a_comparison_tabulates_its_runs_and_can_grow(config, ray, capsys):
    compare = {
        "models": ["popular", "mf"],
        "seeds": 2,
        "grid": {"model.dim": [2, 8], "data.split.test": [0.1, 0.3]},
    }
    result = distrec.compare(config | {"compare": compare}, quiet=True)
    entries, runs = result.table.to_pylist(), result.runs.to_pylist()
    assert (len(entries), len(runs)) == (6, 12)  # popular has no dim
    assert result.grid.rows[-1][3] in (result.path / "report.html").read_text(encoding="utf-8")

    for share in (0.1, 0.3):
        group = [entry for entry in entries if entry["data.split.test"] == share]
        best = min(group, key=lambda entry: entry["validation"])
        assert [entry["best"] for entry in group] == [entry is best for entry in group]
        assert [entry["p_value"] is None for entry in group] == [entry is best for entry in group]
    scores = [run["rmse"] for run in runs if (run["model.dim"], run["data.split.test"]) == (8, 0.3)]
    assert (entries[-1]["rmse"], entries[-1]["rmse_margin"]) == pytest.approx(
        (np.mean(scores), margin(scores))
    )
    alone = distrec.train(config, "model.dim=8", "data.split.test=0.3", "seed=1", quiet=True)
    assert alone.metrics["test"]["rmse"] == scores[1] != scores[0]
    assert distrec.load(runs[-1]["run"]).metrics == alone.metrics

    assert main(["compare", write_config(config | {"compare": compare}), "compare.seeds=3"]) == 0
    screen = capsys.readouterr()
    assert re.findall(r"seed (\d)", screen.err) == ["2"] * 6
    assert (screen.out.count("±"), screen.out.count(" best  ")) == (12, 2)


def test_a_comparison_gives_each_model_the_same_budget_and_survives_a_failure(config, ray):
    overrides = (
        "compare={models: [popular, {name: mf, dim: 4}], tune: true, seeds: [5]}",
        "compare.grid.train.table_optimizer=[adagrad, sgd]",
        "tune={trials: 3, space: {model.damping: {log: [1, 9]}, train.l2: {log: [0.01, 0.1]}}}",
        "train.table_lr=0.1",
    )
    ray.steps_left = 6
    with pytest.raises(KeyboardInterrupt):
        distrec.compare(config, *overrides, quiet=True)
    entries = distrec.compare(config, *overrides, quiet=True).table.to_pylist()
    assert [len(Ledger(folder).read()) for folder in (config["output"] / "entries").iterdir()] == [3] * 3
    assert [("damping" in entry["tuned"], entry["model"]) for entry in entries[:2]] == [
        (True, "popular"),
        (False, "mf(dim=4)"),
    ]

    failing = (
        "compare={models: [mf], seeds: 1, grid: {train.table_lr: [0.1, 1e12]}}",
        "train.table_optimizer=sgd",
    )
    good, bad = distrec.compare(config, *failing, quiet=True).table.to_pylist()
    assert (good["best"], bad["rmse"], "diverged" in bad["failure"]) == (True, None, True)


def test_a_model_may_have_a_label_and_training_settings_of_its_own(config):
    models = "[{name: mf, train: {epochs: 1}}, {name: mf, label: longer, train: {epochs: 3}}]"
    runs = distrec.compare(config, f"compare={{models: {models}, seeds: 1}}", quiet=True).runs.to_pylist()
    epochs = {run["model"]: len(history(Path(run["run"]))) for run in runs}
    assert epochs == {"mf(train.epochs=1)": 1, "longer": 3}


def test_a_model_skips_the_tasks_of_the_grid_that_it_lacks(config):
    compare = "compare={models: [ease, als, popular], seeds: 1, grid: {task: [rating, ranking]}}"
    entries = distrec.compare(config, compare, quiet=True).table.to_pylist()
    assert [f"{entry['model']} {entry['task']}" for entry in entries] == [
        "als rating",
        "popular rating",
        "ease ranking",
        "popular ranking",
    ]
    grid = "compare.grid={task: [rating], train.lr: [0.1, 0.2]}"  # and a solver has no use for `train`
    assert distrec.compare(config, compare, grid, quiet=True).table["model"].to_pylist() == ["als", "popular"]


def test_a_comparisons_budget_can_grow_but_not_shrink(sweep):
    overrides = "compare={tune: true, seeds: 1}", "tune.space={train.table_lr: {log: [0.001, 0.3]}}"
    overrides += ("train.table_lr=0.001",)
    [first], [second] = (
        distrec.compare(sweep, *overrides, f"tune.trials={trials}", quiet=True).table.to_pylist()
        for trials in (1, 4)
    )
    assert [len(Ledger(folder).read()) for folder in (sweep["output"] / "entries").iterdir()] == [4]
    assert second["validation"] < first["validation"]
    with pytest.raises(distrec.InputError, match="has had 4 already"):
        distrec.compare(sweep, *overrides, "tune.trials=2", quiet=True)


def test_entries_are_tested_against_those_with_the_same_test_rows(config):
    grid = "compare.grid={data.min_count: [1, 19], data.split.method: [random, last]}"
    planted = {key: value for key, value in config["data"].items() if key != "split"}
    data = planted | {"split": {"method": "random"}}
    result = distrec.compare(
        config | {"data": data}, grid, "compare.seeds=1", "model.name=popular", quiet=True
    )
    assert result.table["p_value"].null_count == sum(result.table["best"].to_pylist()) == 2
    assert distrec.load(result.runs["run"][1].as_py()).metrics["test"]["rows"] == 300


@pytest.mark.parametrize("task", ["rating", "ranking"])
def test_the_sums_by_lane_add_up_to_the_metric(config, task):
    [run] = distrec.compare(config, f"task={task}", "compare.seeds=1", quiet=True).runs.to_pylist()
    counts, sums = np.array(Outcome.load(distrec.load(run["run"]).path).test_by_lane)
    assert np.count_nonzero(counts) == 48
    assert sums.sum() / counts.sum() == pytest.approx(
        run["rmse"] ** 2 if task == "rating" else run["ndcg@10"]
    )


def by_lane(means):
    return np.stack([np.ones_like(means), means], axis=1)


def test_without_seed_noise_the_test_is_the_paired_t_test():
    first, second = np.random.default_rng(0).normal(size=(2, 1, 48))
    expected = stats.ttest_rel(first[0], second[0]).pvalue
    assert paired_p_value(by_lane(first), by_lane(second)) == pytest.approx(expected)
    assert paired_p_value(by_lane(first), by_lane(first)) == 1


@pytest.mark.parametrize(("of_seeds", "of_lanes"), [(1, 0.1), (0.01, 1), (0.2, 1)])
def test_equal_models_are_rarely_called_different(of_seeds, of_lanes):
    random = np.random.default_rng(0)

    def model():
        return by_lane(random.normal(0, of_seeds, (3, 1)) + random.normal(0, of_lanes, 48))

    assert 0.02 < np.mean([paired_p_value(model(), model()) < 0.05 for _ in range(1000)]) < 0.075


def test_intervals_and_holms_correction():
    low, high = stats.t.interval(0.95, 2, 3, stats.sem([1, 2, 6]))
    assert (margin([1, 2, 6]), margin([1])) == (pytest.approx((high - low) / 2), None)
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
