import shutil

import numpy as np
import pandas as pd
import pytest
from reference import list_batches
from support import (
    assert_same_weights,
    history,
    make_job,
    on_workers,
    pairs,
    prepared_lanes,
    split_for,
    stored_weights,
    summary_of,
    trainer_for,
    whole_jobs,
)

import distrec
from distrec import InputError
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part
from distrec.distributed import SingleProcess
from distrec.training.checkpoints import best_in


@pytest.fixture
def story(config, tmp_path):
    """The old rows, the new ones, and a function that trains on some."""
    rows = pd.read_csv(config["data"]["interactions"]["path"])
    rows["user"] = (rows["user"] * 37) % 301  # so that the new codes fall among the old
    is_new = (rows["user"] % 15 == 0) | rows["item"].isin(["film-10", "film-55"]) | (rows.index > 5700)

    def train(name, some, *overrides, start=None):
        some.to_csv(path := tmp_path / f"{name}.csv", index=False)
        own = f"output={tmp_path / name}", f"data.interactions.path={path}", *overrides
        own += (f"train.warm_start={start.path}",) if start else ()
        train.arguments = config, *own
        return distrec.train(config, *own, quiet=True)

    return rows[~is_new], rows[is_new], train


def predictions(run, rows):
    return run.predict(rows[["user", "item"]])["prediction"].to_numpy()


@pytest.mark.parametrize(
    ("name", "task", "optimizer"),
    [
        ("fusion", "rating", "adagrad"),
        ("neumf", "ranking", "adam"),
        ("dlrm", "click", "adagrad"),
        ("sasrec", "ranking", "adagrad"),
        ("genre_mf", "rating", "kernel_adam"),
    ],
)
def test_before_its_first_step_known_pairs_score_as_in_the_old_run(story, name, task, optimizer):
    old_rows, new_rows, train = story
    label = "liked" if task == "click" else "rating"
    own = (
        f"model.name={name}",
        f"task={task}",
        f"data.interactions.label={label}",
        split_for(name),
        f"train.table_optimizer={optimizer}",
    )
    old = train("old", old_rows, *own)
    new = train("new", new_rows, *own, "train.epochs=0", start=old)
    # A user with new rows has a longer history.
    known = old.recommend(sorted(set(old_rows["user"]) - set(new_rows["user"])), k=30).to_pandas()
    known = known[known["item"].isin(old_rows["item"])]
    assert len(known) > 300
    assert predictions(new, known) == pytest.approx(predictions(old, known), abs=1e-5)
    assert np.isfinite(train("on", new_rows, *own, start=old).metrics["test"][old.config.headline])


def test_the_optimizers_state_moves_with_its_row(story):
    old_rows, new_rows, train = story
    old = train("old", old_rows)
    new = train("new", new_rows, "train.epochs=0", start=old)

    def squares(run):
        features = run.recommender.scorer.features
        folder, state = best_in(run.path / "checkpoints" / "mf")
        rows = features.schema.fields["user"].rows
        values = stored_weights(folder / "user.vector", rows, "squares")[1:].tolist()
        return state.step, dict(zip(features.vocabulary("user").values.to_pylist(), values, strict=False))

    (old_step, before), (new_step, after) = squares(old), squares(new)
    assert (new_step, after) == (old_step, dict.fromkeys(after, 0) | before)
    assert min(before.values()) > 0 < len(after) - len(before)


def test_it_learns_the_new_ids_and_remembers_the_old(story):
    old_rows, new_rows, train = story
    own = "train.epochs=15", "train.batch_size=64", "data.split={validation: 0, test: 0}", "model.name=fm"
    old = train("old", old_rows, *own)
    new = train("new", new_rows, *own, start=old)

    def error(run, rows):
        return np.sqrt(np.mean(np.square(predictions(run, rows) - rows["rating"])))

    assert error(new, new_rows) < 0.9 * error(old, new_rows)
    assert error(new, old_rows) < 0.6 * old_rows["rating"].std()
    lists, everything = new.recommend(k=120).to_pandas(), pd.concat([old_rows, new_rows])
    assert len(lists) == 300 * 120 - len(everything)
    assert lists.merge(everything, on=["user", "item"]).empty


def test_what_the_old_run_trained_on_is_never_held_out(story):
    old_rows, new_rows, train = story
    old = train("old", old_rows, "data.split={validation: 0, test: 0}")
    train("new", pd.concat([old_rows, new_rows]), "data.split.test=0.5", start=old)
    lanes = prepared_lanes(*train.arguments)
    held_out = {*pairs(lanes, Part.TEST), *pairs(lanes, Part.VALIDATION)}
    assert held_out
    assert held_out <= set(zip(new_rows["user"], new_rows["item"], strict=True))


def test_ids_may_become_text_and_tables_may_list_only_the_new(story, config, tmp_path):
    old_rows, new_rows, train = story
    old = train("old", old_rows, "model.name=fm", "model.history=false")
    (items := tmp_path / "items.csv").write_text("item,genres\nfilm-10,aardvarks|drama\n")
    new_rows = new_rows.assign(user=new_rows["user"].astype(str).replace("15", "guest"))
    new = train(
        "new",
        new_rows,
        "model={name: fm, history: false}",
        "train.epochs=0",
        f"data.items.path={items}",
        start=old,
    )
    assert predictions(new, old_rows) == pytest.approx(predictions(old, old_rows), abs=1e-5)
    assert new.recommend(["guest", "1"], k=1)["source"].to_pylist() == ["model", "model"]


def test_any_number_of_workers_carry_over_the_same(story, tmp_path):
    old_rows, new_rows, train = story
    old = train("old", old_rows, "train.precision=fp64", "model.name=fusion")
    alone = train("alone", new_rows, "train.precision=fp64", "model.name=fusion", start=old)
    on_workers(
        3,
        whole_jobs,
        make_job(*train.arguments, f"output={tmp_path / 'three'}", "cluster.placement=row_wise"),
    )
    assert_same_weights(alone.path, tmp_path / "three")


def test_without_checkpoints_only_the_optimizer_starts_afresh(story):
    old_rows, new_rows, train = story
    shutil.rmtree((old := train("old", old_rows)).path / "checkpoints")
    new = train("new", new_rows, "train.epochs=0", start=old)
    assert predictions(new, old_rows) == pytest.approx(predictions(old, old_rows), abs=1e-5)
    assert history(new.path) == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.dim=8", r"another shape\. Set model\.dim=64"),
        ("model.name=als", "fitted in one go"),
        ("task=ranking", "has task=rating"),
        ("data.users=null", 'has the features .*"group"'),
        ("train.warm_start=nowhere", "nowhere is not a finished run"),
    ],
)
def test_what_cannot_carry_over_is_refused(story, override, message):
    old_rows, new_rows, train = story
    with pytest.raises(InputError, match=message):
        train("new", new_rows, f"train.warm_start={train('old', old_rows).path}", override)


def test_negatives_are_all_the_trained_items_that_the_user_never_had(own_rows):
    old = distrec.train(
        own_rows("user,item\n1,a\n1,held out\n2,b\n2,c\n2,d\n2,a\n"),
        "model.name=mf",
        "data.split={method: last, validation: 0}",
        quiet=True,
    )
    job = make_job(
        own_rows("user,item\n1,b\n"),
        "model.name=mf",
        "train={negatives: 50, unknown_share: 0}",
        f"train.warm_start={old.path}",
    )
    trainer, _ = trainer_for(job, SingleProcess())
    [batch] = list_batches(trainer.sampler)
    items = (
        PartitionedDataset(job.prepared)
        .features.vocabulary("item")
        .decode(batch.item_codes[:, 1:].numpy().ravel())
    )
    assert set(items.to_pylist()) == {"c", "d"}


def test_old_rows_of_the_same_users_are_replayed_with_their_labels_from_run_to_run(own_rows):
    def lanes_after(start, text, *overrides):
        config = own_rows("user,item,rating\n" + text, "rating")
        own = "model.name=mf", "train.epochs=1", f"train.warm_start={start or 'null'}", *overrides
        return distrec.train(config, *own, quiet=True).path, prepared_lanes(config, *own)

    first, _ = lanes_after(None, "1,a,1.5\n1,b,2\n2,a,5\n")
    second, _ = lanes_after(first, "1,c,4\n")
    _, lanes = lanes_after(second, "1,b,5\n", "train.replay=9")
    labels = [label for lane in lanes.rows(Part.TRAIN) for label in lane["label"].to_pylist()]
    assert dict(zip(pairs(lanes, Part.TRAIN), labels, strict=True)) == {
        (1, "a"): 1.5,
        (1, "b"): 5,
        (1, "c"): 4,
    }
    assert (summary_of(lanes).rows, summary_of(lanes).replayed) == (1, (2, 0))
    assert summary_of(lanes_after(second, "1,b,5\n")[1]).replayed == (1, 0)


@pytest.mark.parametrize("task", ["rating", "ranking"])
def test_the_old_validation_rows_still_pick_the_epoch_and_the_old_test_rows_do_not(story, task):
    old_rows, new_rows, train = story
    old = train("old", old_rows, f"task={task}")
    before = prepared_lanes(*train.arguments)
    new = train("new", new_rows, f"task={task}", start=old)
    after = prepared_lanes(*train.arguments)
    assert set(pairs(before, Part.VALIDATION)) < set(pairs(after, Part.VALIDATION))
    assert set(pairs(before, Part.TEST)).isdisjoint(pair for part in Part for pair in pairs(after, part))
    assert old.config.loss(new.metrics["validation"]) < old.config.loss(old.metrics["validation"]) + 0.05
    assert summary_of(after).rows == len(new_rows)
