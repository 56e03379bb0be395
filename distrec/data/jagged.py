"""A field's bags on the device, and how the bags of several fields become one JaggedTensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distrec.data.bags import Bags
from distrec.data.features import standardize_numeric
from distrec.data.schema import UNKNOWN, Field
from distrec.kernels.interface import PADDING, JaggedTensor, Kernels, Ranges
from distrec.kernels.tensors import allocate, compute_cumulative_sums, map_tensors, select, to_device


class SingleIds(NamedTuple):
    """Bags of exactly one ID each."""

    ids: Tensor
    weights: Tensor | None = None


type FieldInput = SingleIds | Ranges

type ScoringInputs = Mapping[str, Bags | SingleIds]
"""By field name: bags on the host, or a column that was encoded on the device."""


class LeaveOneOutBags(NamedTuple):
    """Long bags that many examples share, such as a user's history, less each example's own ID.

    Each of `unique_bags` is pooled once per step. An example's `combination` then scales its owner's bag,
    and subtracts a bag that consists of its own ID.
    """

    unique_bags: Ranges
    combination: Ranges


def upload_ranges(bags: Bags, has_weights: bool, device: torch.device) -> Ranges:
    """Copy host `bags` to `device`."""
    offsets = to_device(bags.offsets, device)
    weights = upload_values(bags.weights, np.float32, device) if has_weights else None
    return Ranges(upload_values(bags.ids, np.int32, device), weights, offsets[:-1], offsets.diff().int())


def upload_values(values: np.ndarray, dtype: type[np.generic], device: torch.device) -> Tensor:
    """Copy the values of ranges to `device`. The result is never empty, as a kernel needs a valid pointer."""
    return to_device(values if len(values) else np.zeros(1), device, dtype)


def upload_field_input(field: Field, bags: Bags | SingleIds, device: torch.device) -> FieldInput:
    """Copy the `bags` of `field` to `device`, unless they are there already."""
    if isinstance(bags, SingleIds):
        return bags
    if field.kind in ("multi", "history", "raters"):
        return upload_ranges(bags, has_weights=True, device=device)
    weights = to_device(bags.weights, device) if field.scale else None
    return SingleIds(to_device(bags.ids, device, np.int32), weights)


def upload_as_step(field: Field, bags: Bags | SingleIds, device: torch.device) -> FieldInput:
    """Return `bags` as a chunk of one step. The kernels need at least one bag, so none become one."""
    field_input = upload_field_input(
        field, bags if count_bags(bags) else Bags.of(np.array([UNKNOWN])), device
    )
    if isinstance(field_input, Ranges):
        return field_input._replace(starts=field_input.starts[None], lengths=field_input.lengths[None])
    return map_tensors(lambda tensor: tensor[None], field_input)


def download_bags(bags: Bags | SingleIds) -> Bags:
    if isinstance(bags, Bags):
        return bags
    return Bags.of(
        bags.ids.cpu().numpy(), weights=None if bags.weights is None else bags.weights.cpu().numpy()
    )


def count_bags(bags: Bags | SingleIds) -> int:
    return len(bags if isinstance(bags, Bags) else bags.ids)


def to_table_rows(field: Field, codes: Tensor) -> Tensor:
    """Map the codes that have no row in the field's tables to the unknown row."""
    return torch.where(codes < field.rows, codes, UNKNOWN)


def encode_column(field: Field, column: Tensor) -> SingleIds:
    """Encode a stored column of category codes or of numbers."""
    if field.scale is None:
        return SingleIds(to_table_rows(field, column.int()))
    is_present, weights = standardize_numeric(field.scale, column, torch)
    return SingleIds(is_present.int(), weights.float())


def get_numeric_features(numbers: FieldInput) -> Tensor:
    """Return [..., 2]: each standardized number, and whether it is missing."""
    assert numbers.weights is not None
    is_missing = numbers.ids == UNKNOWN
    return torch.stack([numbers.weights.masked_fill(is_missing, 0), is_missing.float()], dim=-1)


def compute_scales(lengths: Tensor, power: float) -> Tensor:
    """Return `lengths ** -power` in fp32. The power 1 makes a sum a mean."""
    return (lengths.clamp(min=1).double() ** -power).float()


def select_bags[Input: FieldInput](bags: Input, indices: Tensor) -> Input:
    """Return the bags at `indices`, in the shape of `indices`."""
    names = ("ids", "weights") if isinstance(bags, SingleIds) else ("starts", "lengths", "scales")
    arrays = {name: getattr(bags, name) for name in names}
    selected = {name: select(array, indices) for name, array in arrays.items() if array is not None}
    return cast(Input, bags._replace(**selected))


def make_leave_one_out_bags(
    field: Field,
    owner_bags: Ranges,
    owner_indices: Tensor,
    own_ids: Tensor,
    mask: Tensor,
    reserve: Callable[[int], int],
    kernels: Kernels,
) -> LeaveOneOutBags:
    """Give example i the bag `owner_indices[i]` less `own_ids[i]`, over the root of the remaining length.

    The tensors are [S, N], and only the examples in `mask` count. `reserve` returns the capacity for a
    count of unique owners.
    """
    device = own_ids.device
    example_bags = select_bags(owner_bags, owner_indices.view(-1))
    match_counts, match_weights = kernels.match_ranges(example_bags, own_ids.view(-1))
    scales = compute_scales(example_bags.lengths - match_counts, 0.5).view_as(own_ids)
    is_matched = (mask & (match_counts.view_as(mask) > 0)).int()

    owners = kernels.deduplicate(JaggedTensor(owner_indices.where(mask, PADDING)), len(owner_bags.starts))
    owner_capacity = reserve(owners.unique_ids.shape[1])
    unique_owners = functional.pad(
        owners.unique_ids, (0, owner_capacity - owners.unique_ids.shape[1]), value=PADDING
    )
    shared_bags = select_bags(owner_bags, unique_owners.clamp(min=0))
    examples = torch.arange(own_ids.numel(), device=device).view_as(own_ids)
    weights = owner_bags.weights
    unique_bags = Ranges(
        ids=to_table_rows(field, torch.cat([owner_bags.ids, own_ids.view(-1)])),
        weights=None if weights is None else functional.pad(weights, (0, own_ids.numel()), value=1),
        starts=torch.cat([shared_bags.starts, len(owner_bags.ids) + examples], dim=1),
        lengths=torch.cat([shared_bags.lengths * (unique_owners != PADDING), is_matched], dim=1),
    )
    own_bag_indices = (owner_capacity + examples[:1]).int().expand_as(own_ids)
    combination = Ranges(
        ids=torch.stack([owners.inverse_indices, own_bag_indices], dim=-1).view(-1),
        weights=torch.stack([scales, -match_weights.float().view_as(scales) * scales], dim=-1).view(-1),
        starts=2 * examples,
        lengths=1 + is_matched,
    )
    return LeaveOneOutBags(unique_bags, combination)


def interleave_fields(
    inputs: Sequence[FieldInput], mask: Tensor | None, reserve: Callable[[int], int], kernels: Kernels
) -> JaggedTensor:
    """Merge the [S, N] bags of F fields, so that bag `n * F + f` of a step is bag n of field f.

    Bags outside `mask` are empty. `reserve` returns the capacity for a count of entries.
    """
    has_weights = any(
        bags.weights is not None or getattr(bags, "scales", None) is not None for bags in inputs
    )
    if all(isinstance(bags, SingleIds) for bags in inputs):
        ids = torch.stack([bags.ids for bags in inputs], dim=-1)
        if mask is not None:
            ids.masked_fill_(~mask[..., None], PADDING)
        if not has_weights:
            return JaggedTensor(ids.flatten(1))
        weights = [
            torch.ones_like(bags.ids).float() if bags.weights is None else bags.weights for bags in inputs
        ]
        return JaggedTensor(ids.flatten(1), weights=torch.stack(weights, dim=-1).flatten(1))

    fields = [_convert_to_ranges(bags, mask) for bags in inputs]
    lengths = torch.stack([ranges.lengths for ranges in fields], dim=-1).flatten(1)
    offsets = compute_cumulative_sums(functional.pad(lengths, (1, 0)))
    capacity = reserve(int(offsets[:, -1].max()))
    shape = len(offsets), capacity
    ids = allocate(shape, fields[0].ids.dtype, offsets.device).fill_(PADDING)
    entry_weights = allocate(shape, torch.float32, offsets.device) if has_weights else None
    step_starts = torch.arange(len(offsets), device=offsets.device)[:, None] * capacity
    for index, ranges in enumerate(fields):
        output_starts = step_starts + offsets[:, index : -1 : len(fields)]
        flat_weights = None if entry_weights is None else entry_weights.view(-1)
        kernels.copy_ranges(
            map_tensors(torch.flatten, ranges), output_starts.view(-1), ids.view(-1), flat_weights
        )
    return JaggedTensor(ids, offsets, entry_weights)


def _convert_to_ranges(bags: FieldInput, mask: Tensor | None) -> Ranges:
    if isinstance(bags, SingleIds):
        starts = torch.arange(bags.ids.numel(), device=bags.ids.device).view_as(bags.ids)
        bags = Ranges(bags.ids, bags.weights, starts, torch.ones_like(starts, dtype=torch.int32))
    return bags if mask is None else bags._replace(lengths=bags.lengths * mask)
