"""Raters, rated histories and time fields: what they hold, and that no held-out label is among it."""

import numpy as np
import pyarrow as pa
import pytest
from reference import list_batches, make_sampler, to_matrix
from support import as_matrix, make_job, pairs_by_part, prepared_lanes, trainer_for

import distrec
from distrec.data.features import FeatureStore
from distrec.data.schema import MOST_RATERS, Part
from distrec.distributed import SingleProcess

ROWS = "user,item,rating\n1,a,1\n1,b,2\n1,c,5\n2,b,3\n2,a,4\n2,c,1\n3,a,5\n3,b,1\n"


def by_id(store, side, bags):
    return dict(zip(store.vocabulary(side).decode(bags.ids).to_pylist(), bags.weights.tolist(), strict=True))


def test_they_hold_the_training_ratings_but_the_rows_own(own_rows):
    dataset = prepared_lanes(own_rows(ROWS, "rating"), "data.split={method: last, validation: 0}")
    store = dataset.features
    schema, one = store.schema, np.array([1])  # the user 1, and the item a
    raters, history = schema.raters_field(10), schema.history_field()

    def standard(rating):
        return (rating - schema.label.mean) / schema.label.std

    def in_training(field):
        [batch] = list_batches(make_sampler(dataset, [field]))
        is_pair = (batch.users == 1) & (batch.item_codes[:, 0] == 1)
        return to_matrix(batch.items[field.name], field.rows)[is_pair.int().argmax()] * 2**0.5

    assert in_training(raters) == pytest.approx([0, 0, 1, 1], abs=1e-6)
    assert in_training(raters.rated()) == pytest.approx([0, 0, standard(4), standard(5)], abs=1e-6)
    assert store.raters(np.arange(4)).sizes.tolist() == [0, 3, 2, 0]  # the test has c, and 3's b

    inputs = store.query_inputs([history.rated()], pa.record_batch({"user": one, "item": one}), Part.TRAIN)
    assert by_id(store, "item", inputs["rated_history"]) == pytest.approx({"b": standard(2)})


def test_held_out_ratings_join_a_history_only_if_it_has_no_trained_ones(own_rows):
    config = own_rows("user,item,rating\n1,a,1\n1,b,2\n1,c,5\n2,b,3\n", "rating")
    store = prepared_lanes(config, "data.split={method: time, validation: 0.5, test: 0}").features
    inputs = store.query_inputs([store.schema.history_field(2)], pa.record_batch({"user": [1, 2]}), Part.TEST)
    assert store.vocabulary("item").decode(inputs["history"].ids).to_pylist() == ["a", "b", "b"]


def test_a_step_never_shows_a_row_its_own_rating(config):
    trainer, model = trainer_for(make_job(config, "model.name=fusion"), SingleProcess())
    fields = {field.name: field for field in model.fields}
    for batch in list_batches(trainer.sampler):
        examples = np.arange(len(batch.users))
        for name, own in (("rated_raters", batch.users), ("rated_history", batch.item_codes[:, 0])):
            weights = to_matrix((batch.queries | batch.items)[name], fields[name].rows)
            assert weights.any()
            assert weights[examples, own] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("length", [3, None])
@pytest.mark.parametrize("task", ["rating", "click"])
def test_training_and_scoring_make_the_same_history(config, task, length):
    label = "liked" if task == "click" else "rating"
    dataset = prepared_lanes(config, "data.min_count=25", f"task={task}", f"data.interactions.label={label}")
    field = dataset.schema.history_field(length)
    field = field.rated() if task == "rating" else field
    sampler = make_sampler(dataset, [field], batch_size=500)
    steps = range(2, 4)
    rows = pa.concat_batches(dataset.rows(Part.TRAIN)).take(sampler.sample(1, steps).row_numbers)
    scored = dataset.features.query_inputs([field], rows, Part.TRAIN)[field.name]
    trained = [bag for batch in list_batches(sampler, steps=steps) for bag in batch.queries[field.name]]
    np.testing.assert_allclose(to_matrix(trained, field.rows), as_matrix(scored, field.rows), atol=1e-5)


def test_a_popular_item_has_a_sample_of_distinct_raters(own_rows):
    text = "user,item,rating\n" + "".join(f"{user},a,{user % 5}\n" for user in range(1, 3 * MOST_RATERS))
    store = prepared_lanes(own_rows(text, "rating")).features
    raters = by_id(store, "user", store.raters(np.array([1]), with_labels=True))
    assert len(raters) == MOST_RATERS
    assert max(raters) > 2 * MOST_RATERS
    assert all(label == user % 5 for user, label in raters.items())


def test_a_warm_start_keeps_the_raters_of_old_items(own_rows):
    old = distrec.train(own_rows(ROWS, "rating"), "model.name=fm", "train.epochs=1", quiet=True)
    config = own_rows("user,item,rating\n0,a,2\n0,A,3\n", "rating")
    new = distrec.train(config, "model.name=fm", f"train.warm_start={old.path}", "train.epochs=1", quiet=True)
    store = FeatureStore(new.path / "model" / "features")
    a, capital = store.vocabulary("item").encode(pa.array(["a", "A"]))
    assert by_id(store, "user", store.raters(np.array([a]), with_labels=True)) == {1: 1, 2: 4, 3: 5}
    assert by_id(store, "user", store.raters(np.array([capital]), with_labels=True)) == {0: 3}


def test_time_fields_are_periods_in_utc(own_rows):
    text = "user,item,rating,at\n7,a,1,2024-12-30 23:30:00-02:00\n7,a,2,2024-12-31 01:59\n8,a,3,1735610400\n"
    config, fields = own_rows(text, "rating", time="at"), "[day, week, weekday, hour_of_day, user_hour]"
    lanes = prepared_lanes(config, f"data.time_fields={fields}")
    assert {
        f.of_time: lanes.features.vocabulary(f.name).values.to_pylist() for f in lanes.schema.context
    } == {
        "day": ["2024-12-31"],
        "week": ["2025-01"],
        "weekday": ["2"],
        "hour_of_day": ["01", "02"],
        "user_hour": ["2024-12-31 01 7", "2024-12-31 02 8"],
    }
    assert pairs_by_part(lanes) == pairs_by_part(prepared_lanes(config))


def test_a_prediction_follows_the_time_and_can_do_without(own_rows):
    rows = (
        f"{u},{i},{1 + 4 * ((u + i) % 2)},{86_400 * ((u + i) % 2)}\n" for u in range(20) for i in range(20)
    )
    config = own_rows("user,item,rating,at\n" + "".join(rows), "rating", time="at", time_unit="s")
    options = "model={name: fm, history: false}", "train={batch_size: 32, epochs: 10, time_l2: 0}"
    run = distrec.train(config, "data.time_fields=[day]", *options, quiet=True)
    low, high = run.predict({"user": [0, 0], "item": [0, 0], "at": [5, 86_405]})["prediction"].to_pylist()
    assert low + 2 < high
    assert low < run.predict({"user": [0], "item": [0]})["prediction"][0].as_py() < high
    with pytest.raises(distrec.InputError, match='"soon" in column "at" is not a time'):
        run.predict({"user": [0], "item": [0], "at": ["soon"]})


def test_time_fields_need_times(own_rows):
    with pytest.raises(distrec.InputError, match=r"time_fields needs interactions\.time"):
        distrec.prepare(own_rows(ROWS, "rating"), "data.time_fields=[day]", quiet=True)


def test_a_spreadsheets_day_numbers_make_no_time_fields(own_rows):
    config = own_rows("user,item,rating,time\n1,a,3,45322.77\n", "rating", time="time")
    with pytest.raises(distrec.InputError, match=r'line 2: "45322.77" .* spreadsheet'):
        distrec.prepare(config, "data.time_fields=[day]", quiet=True)
    assert distrec.prepare(config, "data.time_fields=[day]", "data.interactions.time_unit=s", quiet=True)
