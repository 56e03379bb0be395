"""The Triton kernels and the Numba kernels, against plain torch and against each other."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu_kernels import DEVICE, triton_kernels
from hypothesis import given, settings
from hypothesis import strategies as st

from distrec.embeddings.optimizer import SparseOptimizer
from distrec.kernels.cpu import backend as numba_kernels
from distrec.kernels.interface import PADDING, BagGradients, JaggedTensor, Ranges
from distrec.kernels.tensors import map_tensors

BACKENDS = {"numba": (numba_kernels, "cpu"), "triton": (triton_kernels, DEVICE)}
KEYS = st.integers(0, 2**63 - 1)
ROW_COUNT = 40
FIELD_COUNT = 3
EXAMPLE_COUNT = 23


def move(tree, device):
    return map_tensors(lambda tensor: tensor.to(device, copy=True), tree)


def make_bags(is_jagged, has_weights, step_count=1):
    """Return skewed bags with padding. Row 0 has enough entries to span several blocks."""
    torch.manual_seed(0)
    bag_count = EXAMPLE_COUNT * FIELD_COUNT
    lengths = torch.randint(0, 11, (step_count, bag_count))
    offsets = torch.nn.functional.pad(lengths.cumsum(1), (1, 0)).int() if is_jagged else None
    entry_count = int(offsets.max()) + 5 if is_jagged else bag_count
    ids = (ROW_COUNT * torch.rand(step_count, entry_count) ** 4).int()
    ids[torch.rand(ids.shape) < 0.1] = PADDING
    if is_jagged:
        ids[torch.arange(entry_count) >= offsets[:, -1:]] = PADDING
    return JaggedTensor(ids, offsets, torch.randn(ids.shape) if has_weights else None)


def get_step(tree, step=0):
    return map_tensors(lambda tensor: tensor[step], tree)


def to_matrix(bags):
    bag_count = EXAMPLE_COUNT * FIELD_COUNT
    offsets = range(bag_count + 1) if bags.offsets is None else bags.offsets.tolist()
    matrix = torch.zeros(bag_count, ROW_COUNT, dtype=torch.float64)
    for bag in range(bag_count):
        for entry in range(offsets[bag], offsets[bag + 1]):
            if bags.ids[entry] != PADDING:
                matrix[bag, bags.ids[entry]] += 1 if bags.weights is None else bags.weights[entry]
    return matrix


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("is_jagged", "has_weights", "dim", "dtype"),
    [
        (False, False, 64, torch.bfloat16),
        (False, True, 1, torch.float32),
        (True, True, 37, torch.float64),
        (True, False, 128, torch.float32),
        (False, True, 300, torch.float32),
    ],
)
def test_forward_is_a_sparse_product_and_segment_sum_is_its_transpose(
    backend, is_jagged, has_weights, dim, dtype
):
    kernels, device = BACKENDS[backend]
    full_dtype = torch.promote_types(dtype, torch.float32)
    tolerance = {torch.bfloat16: 2e-2, torch.float32: 1e-4, torch.float64: 1e-12}[dtype]
    bags = make_bags(is_jagged, has_weights)
    matrix = to_matrix(get_step(bags))
    table = torch.randn(ROW_COUNT, dim, dtype=full_dtype)
    pooled = torch.full((EXAMPLE_COUNT, FIELD_COUNT * dim), torch.nan, dtype=dtype, device=device)
    kernels.embedding_bag_forward(table.to(device), get_step(move(bags, device)), pooled)
    pooled_bags = pooled.cpu().double().view(-1, dim)
    torch.testing.assert_close(pooled_bags, matrix @ table.double(), rtol=tolerance, atol=tolerance)

    values = torch.randn(EXAMPLE_COUNT, FIELD_COUNT * dim + 8).to(device, dtype)[:, 8:]
    l2 = torch.rand(len(matrix), dtype=full_dtype)
    sums = torch.zeros(ROW_COUNT, dim, dtype=full_dtype, device=device)
    segments = get_step(kernels.sort_by_id(move(bags, device), ROW_COUNT))
    kernels.segment_sum(BagGradients(values, pooled, l2.to(device)), segments, sums)
    sum_tolerance = min(tolerance, 1e-4)
    expected = matrix.T @ (values.cpu().double().reshape(-1, dim) + l2[:, None] * pooled_bags)
    torch.testing.assert_close(sums.cpu().double(), expected, rtol=sum_tolerance, atol=sum_tolerance)


@pytest.mark.parametrize("max_norm", [None, 2.0])
@pytest.mark.parametrize("algorithm", ["sgd", "adagrad", "adam"])
def test_backends_update_rows_alike(algorithm, max_norm):
    optimizer = SparseOptimizer(algorithm, lr=0.1, weight_decay=0.2, average_decay=0.99, max_norm=max_norm)
    bags = make_bags(is_jagged=False, has_weights=True, step_count=4)
    weights = torch.randn(ROW_COUNT, 5, dtype=torch.float64)
    gradients = torch.randn(4, EXAMPLE_COUNT, FIELD_COUNT * 5, dtype=torch.float64)
    states = []
    for kernels, device in BACKENDS.values():
        state = optimizer.create_state(weights.to(device, copy=True))
        segments = kernels.sort_by_id(move(bags, device), ROW_COUNT)
        for index, step in enumerate([1, 2, 3, 2000]):
            hyperparameters = torch.tensor(
                optimizer.get_hyperparameters(step), dtype=torch.float64, device=device
            )
            step_gradients = BagGradients(gradients[index].to(device))
            optimizer.update_rows(state, step_gradients, get_step(segments, index), hyperparameters, kernels)
        states.append(move(state, "cpu"))
    torch.testing.assert_close(*states, rtol=0, atol=1e-11)
    assert (states[0]["weights"] != weights).any(dim=1).nonzero()[:, 0].tolist() == bags.ids.unique()[
        1:
    ].tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("id_scale", "dtype"), [(1, torch.int32), (50_000_000, torch.int32), (2**40, torch.int64)]
)
def test_deduplicate_sorts_stably_and_inverts(backend, id_scale, dtype):
    kernels, device = BACKENDS[backend]
    bags = make_bags(is_jagged=True, has_weights=True, step_count=3)
    bags = bags._replace(ids=torch.where(bags.ids == PADDING, PADDING, bags.ids.to(dtype) * id_scale))
    result = move(kernels.deduplicate(move(bags, device), ROW_COUNT * id_scale), "cpu")
    for step in range(3):
        ids, offsets, weights = get_step(bags, step)
        unique_ids, inverse_indices, segments = get_step(result, step)
        entries = sorted((ids != PADDING).nonzero()[:, 0].tolist(), key=ids.tolist().__getitem__)
        assert unique_ids[unique_ids != PADDING].tolist() == ids[entries].unique().tolist()
        assert torch.equal(torch.where(inverse_indices == PADDING, PADDING, unique_ids[inverse_indices]), ids)
        assert segments.ids.tolist() == inverse_indices[entries].tolist() + [PADDING] * (
            len(ids) - len(entries)
        )
        expected_bags = torch.searchsorted(offsets[1:], torch.tensor(entries).int(), right=True)
        assert segments.bag_indices[: len(entries)].tolist() == expected_bags.tolist()
        assert torch.equal(segments.weights[: len(entries)], weights[entries])


@pytest.mark.parametrize("backend", BACKENDS)
def test_ranges_are_matched_and_copied_without_their_excluded_ids(backend):
    kernels, device = BACKENDS[backend]
    raw_ids = torch.arange(100, dtype=torch.int32) % 7
    starts, lengths = torch.tensor([90, 0, 5]), torch.tensor([3, 0, 70], dtype=torch.int32)
    excluded_ids = torch.tensor([0, 1, 2], dtype=torch.int32)
    ranges = Ranges(
        raw_ids, torch.arange(100.0), starts, lengths, torch.tensor([2.0, 3, 4]), raw_ids, excluded_ids
    )
    counts, weight_sums = kernels.match_ranges(move(ranges, device), excluded_ids.to(device))
    assert (counts.tolist(), weight_sums.tolist()) == ([1, 0, 10], [91, 0, sum(range(9, 75, 7))])

    ids, weights = torch.full((74,), 99, dtype=torch.int32, device=device), torch.zeros(74, device=device)
    kernels.copy_ranges(
        move(ranges._replace(ids=raw_ids + 10), device), torch.tensor([0, 3, 3], device=device), ids, weights
    )
    assert ids.tolist() == [
        16,
        PADDING,
        11,
        *(PADDING if n % 7 == 2 else 10 + n % 7 for n in range(5, 75)),
        99,
    ]
    assert weights.tolist() == [180, 182, 184, *range(20, 300, 4), 0]


@settings(max_examples=15)
@given(KEYS, st.lists(st.sets(st.integers(1, 6)), min_size=1, max_size=9))
def test_backends_draw_the_same_negatives(key, user_items):
    lengths = torch.tensor([len(items) for items in user_items], dtype=torch.int32)
    values = torch.tensor([item for items in user_items for item in sorted(items)] + [0], dtype=torch.int32)
    row_numbers = torch.arange(50) + 2**33
    users = torch.arange(50) % len(user_items)
    positives = Ranges(values, None, (lengths.cumsum(0) - lengths)[users], lengths[users])
    expected = numba_kernels.draw_negatives(key, row_numbers, positives, 6, 3)
    assert (
        triton_kernels.draw_negatives(key, *move([row_numbers, positives], DEVICE), 6, 3).tolist()
        == expected.tolist()
    )


@settings(max_examples=15)
@given(KEYS, st.floats(0, 0.99))
def test_backends_drop_the_same_ids(key, probability):
    counters, ids = torch.arange(1500) * 2**25, torch.arange(1, 1501, dtype=torch.int32)
    expected = numba_kernels.apply_id_dropout(key, counters, ids, probability)
    assert (
        triton_kernels.apply_id_dropout(key, *move([counters, ids], DEVICE), probability).tolist()
        == expected.tolist()
    )
    assert (expected == 0).double().mean().item() == pytest.approx(probability, abs=0.06)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", [8, 5000])
def test_softmax_gradient_matches_autograd(backend, width):
    kernels, device = BACKENDS[backend]
    torch.manual_seed(0)
    logits = (5 * torch.randn(3, width, dtype=torch.float64)).requires_grad_()
    target_logits, weights = torch.randn(2, 3, dtype=torch.float64)
    target_columns, columns = torch.tensor([0, 2, 4]), torch.arange(width)
    competes = (columns > 0) & (columns < width - 2) & (columns != target_columns[:, None])
    probabilities = torch.cat([target_logits[:, None], logits.where(competes, -torch.inf)], 1).softmax(1)[
        :, 0
    ]
    [gradient] = torch.autograd.grad(-(weights * probabilities.log()).sum(), logits)
    inputs = move([logits.detach(), target_logits, target_columns], device)
    result = kernels.softmax_gradient(*inputs, width - 2, weights.to(device))
    torch.testing.assert_close(move([*result], "cpu"), [probabilities.detach(), gradient], rtol=0, atol=1e-12)


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_without_a_gpu(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    output = subprocess.check_output([sys.executable, script, str(architecture)], env=environment, text=True)
    assert set(output.split()) == {
        *(
            "_embedding_bag_forward",
            "_sum_blocks",
            "_merge_partial_sums",
            "_update_dense",
            "_softmax_gradient",
        ),
        *("_copy_ranges", "_match_ranges", "_draw_negatives", "_apply_id_dropout"),
    }
