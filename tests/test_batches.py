import queue
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import CPU, get_single_ids, list_batches, make_sampler, to_matrix
from support import as_matrix, prepared_lanes

from distrec.data.column_reader import ColumnReader
from distrec.data.dataset import PartitionedDataset
from distrec.data.loader import Loader
from distrec.data.negatives import draw_candidates
from distrec.data.order import BLOCK_ROWS, shuffled_rows
from distrec.data.schema import UNKNOWN, Part
from distrec.data.vocabulary import Vocabulary
from distrec.kernels.cpu.sampling import draw_negatives
from distrec.kernels.interface import Ranges
from distrec.randomness import permute
from distrec.storage import map_arrow, write_arrow

KEYS = st.integers(0, 2**63 - 1)


def examples(lanes, epoch=1, **train):
    """For each step, its (user, positive, negatives...) as codes."""
    steps = []
    for batch in list_batches(make_sampler(lanes, **train), epoch):
        items = np.reshape(get_single_ids(batch.items["item"]), batch.labels.shape)
        steps.append([*map(tuple, np.column_stack([get_single_ids(batch.queries["user"]), items]))])
    return steps


@pytest.fixture
def lanes(config):
    return prepared_lanes(config, "task=ranking")


@given(KEYS, st.integers(1, 300))
def test_permute_is_a_permutation(key, size):
    assert sorted(permute(key, position, size) for position in range(size)) == list(range(size))


@given(KEYS, st.sets(st.integers(1, 12)))
def test_negatives_are_uniform_over_what_the_user_lacks(key, owned):
    ids = torch.tensor([1, 2, *sorted(owned)], dtype=torch.int32)
    positives = Ranges(ids, None, torch.full([1000], 2), torch.full([1000], len(owned), dtype=torch.int32))
    counts = Counter(draw_negatives(key, torch.arange(1000), positives, 12, 6).flatten().tolist())
    assert set(counts) == (set(range(1, 13)) - owned or {UNKNOWN})
    assert list(counts.values()) == pytest.approx([6000 / len(counts)] * len(counts), rel=0.25)


@given(KEYS, st.sets(st.integers(1, 25)))
def test_candidates_are_distinct_and_not_excluded(key, excluded):
    ids = np.array(list(excluded), np.int64)
    [drawn] = draw_candidates(key, np.array([7]), np.array([0, len(ids)]), ids, 20, 12)
    free = set(range(1, 21)) - excluded
    assert len(free & set(drawn)) == np.count_nonzero(drawn) == min(12, len(free))


@given(st.lists(st.tuples(st.text(max_size=3), st.integers(0, 3))), st.lists(st.none() | st.text(max_size=3)))
def test_a_vocabulary_finds_its_own_values_and_no_others(entries, others):
    values = [value for value, _ in entries]
    vocabulary = Vocabulary.build(pa.array(values, pa.string()), np.array([tier for _, tier in entries], int))
    codes = {value: code for code, value in enumerate(vocabulary.values.to_pylist(), 1)}
    assert codes.keys() == set(values)
    asked = values + others
    assert vocabulary.encode(pa.array(asked, pa.string())).tolist() == [codes.get(v, UNKNOWN) for v in asked]


def test_text_matches_an_integer_id_only_when_it_is_spelt_the_same():
    vocabulary = Vocabulary.build(pa.array([7, 2**63 - 1]), np.zeros(2, int))
    asked = ["7", "007", "7.0", "x", None, str(2**63 - 1), str(2**63), "9" * 30]
    assert vocabulary.encode(pa.array(asked)).tolist() == [1, 0, 0, 0, 0, 2, 0, 0]


@pytest.mark.parametrize("batch_size", [7, 500, 10**6])
def test_an_epoch_has_every_row_once_in_even_steps(lanes, batch_size):
    steps = examples(lanes, batch_size=batch_size, unknown_share=0)
    rows = pa.Table.from_batches(lanes.rows(Part.TRAIN))
    training = sorted(zip(rows["user"].to_pylist(), rows["item"].to_pylist(), strict=True))
    assert sorted(example[:2] for step in steps for example in step) == training
    assert max(map(len, steps)) <= min(batch_size, min(map(len, steps)) + 1)
    assert not set(training) & {(user, item) for step in steps for user, _, *items in step for item in items}


def test_steps_are_the_same_on_any_number_of_workers(lanes):
    shares = [examples(PartitionedDataset(lanes.folder, rank, 5), batch_size=100) for rank in range(5)]
    joined = [sorted(example for share in step for example in share) for step in zip(*shares, strict=True)]
    assert joined == [sorted(step) for step in examples(lanes, batch_size=100)]
    assert joined[0] != sorted(examples(lanes, epoch=2, batch_size=100)[0])


@given(KEYS, st.integers(1, 40_000), st.integers(1, 3))
def test_a_shuffle_has_every_row_and_reads_one_window_at_a_time(key, size, blocks):
    window = blocks * BLOCK_ROWS
    rows = shuffled_rows(key, size, window, 0, size)
    assert np.array_equal(np.sort(rows), np.arange(size))
    assert all(
        len(np.unique(rows[at : at + window] // BLOCK_ROWS)) <= blocks for at in range(0, size, window)
    )


def test_loader_aligns_chunks_and_reads_ahead_up_to_the_last_epoch():
    reads = queue.Queue()
    loader = Loader(lambda *key: reads.put(key) or key, list, 8, 3, last_epoch=2, reader_count=1, device=CPU)
    chunks = loader.iterate_epoch(1, first_step=4)
    assert next(chunks) == (range(3, 6), [1, range(3, 6)])
    assert [reads.get(timeout=30) for _ in range(3)] == [(1, range(3, 6)), (1, range(6, 8)), (2, range(3))]
    assert [steps for steps, _ in chunks] == [range(6, 8)]
    assert [chunk for _, chunk in loader.iterate_epoch(2)] == [
        [2, range(3)],
        [2, range(3, 6)],
        [2, range(6, 8)],
    ]
    loader.close()
    assert [reads.get_nowait() for _ in range(reads.qsize())] == [(2, range(3, 6)), (2, range(6, 8))]


def test_column_reader_gathers_codes_numbers_and_lists(tmp_path):
    schema = pa.schema({"code": pa.int32(), "number": pa.float64(), "list": pa.large_list(pa.int32())})
    contents = [[[1, 2, 3], [0.5, 1.5, 2.5], [[7, 8], [], [9]]], [[], [], []], [[4], [3.5], [[]]]]
    partitions = []
    for index, columns in enumerate(contents):
        write_arrow(tmp_path / str(index), pa.table(columns, schema=schema))
        partitions.append(map_arrow(tmp_path / str(index)))
    rows, targets = (
        [np.array(indices, np.int64) for indices in lists] for lists in ([[2, 0], [], [0]], [[0, 2], [], [1]])
    )
    scalars, list_offsets, list_values = ColumnReader(partitions, schema.names, pins_memory=False).read(
        rows, targets
    )
    assert (scalars["code"].tolist(), scalars["number"].tolist()) == ([3, 4, 1, 0], [2.5, 3.5, 0.5, 0])
    assert (list_offsets["list"].tolist(), list_values[:3].tolist()) == ([0, 1, 1, 3, 3], [9, 7, 8])


def test_multi_valued_context_is_the_same_in_training_and_scoring(own_rows):
    text = "user,item,tags,moods\n1,a,x|y,p\n1,b,,q|p|r\n2,a,z,\n3,c,y|z|x,q\n"
    dataset = prepared_lanes(own_rows(text, multi={"tags": "|", "moods": "|"}))
    sampler = make_sampler(dataset, dataset.schema.context)
    rows = pa.concat_batches(dataset.rows(Part.TRAIN)).take(sampler.sample(1, range(1)).row_numbers)
    [batch] = list_batches(sampler)
    for name, bags in dataset.features.query_inputs(sampler.fields, rows, Part.TRAIN).items():
        np.testing.assert_array_equal(to_matrix(batch.queries[name], 4), as_matrix(bags, 4))


def test_a_share_of_ids_is_unknown(lanes):
    ids = np.concatenate(examples(lanes, unknown_share=0.1))
    assert (ids == UNKNOWN).mean(axis=0) == pytest.approx(0.1, abs=0.02)


def test_a_history_is_the_latest_known_items_without_the_rows_own(own_rows):
    text = "user,item\n1,d\n1,c\n1,b\n1,a\n1,e\n2,a\n"
    store = prepared_lanes(own_rows(text), "data.split={method: last}").features

    def history(known, **rows):
        bags = store.query_inputs([store.schema.history_field(3)], pa.record_batch(rows), known)["history"]
        return "".join(store.vocabulary("item").decode(bags.ids).to_pylist()), bags.weights.tolist()

    assert history(Part.TRAIN, user=[1]) == ("dcb", pytest.approx([3**-0.5] * 3))
    assert history(Part.VALIDATION, user=[1])[0] == "cba"
    assert history(Part.TRAIN, user=[1, 2, UNKNOWN], item=[3, 3, 3]) == (
        "dba",
        pytest.approx([0.5**0.5] * 2 + [1]),
    )
