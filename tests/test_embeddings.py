"""Initial rows, stored rows and the optimizers' formulas."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distrec.data.schema import Field
from distrec.data.unique import find_unique
from distrec.embeddings.checkpoint import StoredRows, save_rows
from distrec.embeddings.kernel_adam import RateKernel
from distrec.embeddings.optimizer import SparseOptimizer
from distrec.embeddings.table import Table
from distrec.kernels.cpu import backend as kernels
from distrec.kernels.interface import BagGradients, Segments


def update_first_rows(optimizer, state, gradients, step):
    rows = torch.arange(len(gradients), dtype=torch.int32)
    hyperparameters = torch.tensor(optimizer.get_hyperparameters(step), dtype=torch.float64)
    optimizer.update_rows(state, BagGradients(gradients), Segments(rows, rows), hyperparameters, kernels)


def get_initial_rows(table, rows, seed):
    weights = torch.empty(len(rows), table.dim)
    table.initialize_rows(weights, rows, seed)
    return weights


def table(name, rows, dim=8):
    return Table(
        Field(name=name, side="item", kind="categorical", column=name, rows=rows), "vector", dim, 0.1
    )


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_a_long_average_of_a_constant_is_that_constant():
    optimizer = SparseOptimizer("sgd", lr=0.1, average_decay=np.exp(-1e-4))
    state = optimizer.create_state(torch.ones(1, 1))
    for step in range(1, 2001):
        update_first_rows(optimizer, state, torch.zeros(1, 1), step)
    assert optimizer.compute_final_weights(state, slice(None), 2000).item() == pytest.approx(1, abs=1e-5)


@given(st.lists(st.integers(0, 40) | st.integers(0, 2**40)))
def test_find_unique_inverts(ids):
    unique_ids, inverse_indices = find_unique(np.array(ids, np.int64))
    assert unique_ids[inverse_indices].tolist() == ids
    assert len(unique_ids) == len(set(ids))


def test_no_record_batch_of_a_table_exceeds_a_slice(tmp_path, monkeypatch):
    monkeypatch.setattr("distrec.embeddings.table.SLICE_BYTES", 100)
    weights = noise(23, 3)
    save_rows(tmp_path, {"weights": weights})
    reader = pa.ipc.open_file(tmp_path / "0-of-1.arrow")
    assert [len(reader.get_batch(index)) for index in range(reader.num_record_batches)] == [8, 8, 7]
    rows = np.array([22, 0, 8, 7, 8, 16])
    assert torch.equal(StoredRows(tmp_path).take("weights", rows), weights[rows])


@pytest.mark.parametrize("slice_bytes", [40, 10**6])
@pytest.mark.parametrize(("saved_by", "read_by"), [(1, 3), (2, 2), (2, 3), (4, 6), (6, 4), (3, 1), (30, 7)])
def test_any_number_of_workers_reads_what_any_number_saved(
    tmp_path, monkeypatch, saved_by, read_by, slice_bytes
):
    monkeypatch.setattr("distrec.embeddings.table.SLICE_BYTES", slice_bytes)
    whole = {"weights": noise(23, 3), "squares": noise(23)}
    for rank in range(saved_by):
        save_rows(tmp_path, {name: array[rank::saved_by] for name, array in whole.items()}, rank, saved_by)
    for rank in range(read_by):
        expected = {name: array[rank::read_by] for name, array in whole.items()}
        read = {name: torch.zeros_like(array) for name, array in expected.items()}
        StoredRows(tmp_path).copy_into(read, range(rank, 23, read_by))
        torch.testing.assert_close(read, expected, rtol=0, atol=0)


def test_initial_rows_depend_on_seed_table_and_row_alone(monkeypatch):
    monkeypatch.setattr("distrec.embeddings.table.SLICE_BYTES", 1000)
    whole = get_initial_rows(table("a", 1000), range(1000), 0)
    assert torch.equal(get_initial_rows(table("a", 1000), range(2, 1000, 3), 0), whole[2::3])
    assert whole[1:].std().item() == pytest.approx(0.1, rel=0.03)
    assert not whole[0].any()
    for other, seed in (("a", 1), ("b", 0)):
        assert (get_initial_rows(table(other, 1000), range(1000), seed) != whole)[1:].all()


def test_rows_that_grow_too_long_are_scaled_back():
    state = (optimizer := SparseOptimizer("sgd", lr=1, max_norm=2)).create_state(torch.zeros(2, 2))
    update_first_rows(optimizer, state, -torch.tensor([[3.0, 4], [0.3, 0.4]]), 1)
    torch.testing.assert_close(state["weights"], torch.tensor([[1.2, 1.6], [0.3, 0.4]]))


@pytest.mark.parametrize("start", [0, 30, 10**9])
def test_kernel_adam_follows_its_formula_and_before_its_start_is_adam(start):
    plain = SparseOptimizer("adam", lr=0.1)
    optimizer = SparseOptimizer("adam", lr=0.1, kernel=RateKernel(start, width=6))
    state, adam = optimizer.create_state(noise(1, 5).double()), plain.create_state(noise(1, 5).double())
    weights, first, second, by_period = noise(1, 5).double(), 0, 0, {}
    for step in [*range(1, 50), *range(52, 70, 2), 120, 121]:  # the row is not used in every step
        gradient = noise(1, 5, seed=step).double() / step
        update_first_rows(optimizer, state, gradient, step)
        update_first_rows(plain, adam, gradient, step)

        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        rate, period = 0.1 / ((second / (1 - 0.999**step)).sqrt() + 1e-8), (step - 1) // 3
        by_period.setdefault(period, []).append(rate)
        kernel = {p: np.exp(-((step - (3 * p + 2)) ** 2) / 72) for p in by_period if period - 8 < p < period}
        if step > start and kernel:
            mean = sum(k * sum(by_period[p]) / len(by_period[p]) for p, k in kernel.items()) / sum(
                kernel.values()
            )
            rate = torch.minimum(rate, mean)
        weights -= rate * first / (1 - 0.9**step)
    torch.testing.assert_close(state["weights"], weights, rtol=0, atol=1e-10)
    assert torch.allclose(weights, adam["weights"], rtol=0, atol=1e-10) == (start == 10**9)
