"""The device's part of preparing a chunk: padding, negatives, ID dropout, and each field's bags."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from distrec.data import layout
from distrec.data.bags import Indices, offsets_of, ranges
from distrec.data.batch import BatchShape, FeatureChunk, Targets
from distrec.data.capacities import Capacities
from distrec.data.chunk_reader import RawChunk
from distrec.data.jagged import (
    FieldInput,
    LeaveOneOutBags,
    compute_scales,
    encode_column,
    make_leave_one_out_bags,
    select_bags,
    to_table_rows,
    upload_field_input,
    upload_ranges,
    upload_values,
)
from distrec.data.sampler import Sampler
from distrec.data.schema import Field, History, Raters
from distrec.kernels.interface import Kernels, Ranges
from distrec.kernels.tensors import compute_cumulative_sums, map_tensors, select, to_device


class _Items(NamedTuple):
    """A section of the item side."""

    codes: Tensor
    dropped_codes: Tensor
    mask: Tensor


class BatchBuilder:
    """Holds the attributes of all items on `device`. `dtype` is that of the labels and the weights."""

    def __init__(self, sampler: Sampler, dtype: torch.dtype, device: torch.device, kernels: Kernels) -> None:
        self.sampler = sampler
        self.dtype = dtype
        self.device = device
        self.kernels = kernels
        features = sampler.dataset.features
        self.item_attributes = {}
        for field in sampler.fields:
            if field.side == "item" and not isinstance(field, Raters):
                bags = features.item_inputs([field], np.arange(len(features.items)))[field.name]
                self.item_attributes[field.name] = upload_field_input(field, bags, device)

    def build(self, chunk: RawChunk, capacities: Capacities) -> FeatureChunk:
        return _ChunkAssembly(self, chunk, capacities).assemble()


class _ChunkAssembly:
    """Padding refers to the extra row of the raw chunk, so it is valid input until the masks remove it."""

    def __init__(self, builder: BatchBuilder, chunk: RawChunk, capacities: Capacities) -> None:
        self._builder = builder
        self._sampler = builder.sampler
        self._kernels = builder.kernels
        self._device = builder.device
        self._chunk = chunk
        self._capacities = capacities
        self._columns = map_tensors(lambda column: column.to(self._device, non_blocking=True), chunk.columns)

        sample = chunk.sample
        self._example_counts = self._target_counts = sample.example_counts
        max_examples = (
            self._sampler.max_local_batch_size if capacities.is_static else sample.example_counts.max()
        )
        example_capacity = capacities.align(int(max_examples))
        self._examples, self._query_mask = self._pad_steps(self._example_counts, example_capacity)
        self._target_rows, self._target_mask = self._examples, self._query_mask
        self._example_rows = self._examples
        if sample.example_lengths is not None:
            target_offsets = offsets_of(sample.example_lengths)
            self._target_counts = np.diff(target_offsets[offsets_of(self._example_counts)])
            is_single = self._sampler.sequence is not None and self._sampler.sequence.targets == 1
            target_capacity = example_capacity if is_single else self._reserve_tokens(self._target_counts)
            self._target_rows, self._target_mask = self._pad_steps(self._target_counts, target_capacity)
            last_targets = np.append(target_offsets[1:] - 1, target_offsets[-1])
            self._example_rows = select(self._upload(last_targets), self._examples)
        self._row_numbers = functional.pad(self._upload(sample.row_numbers), (0, 1))
        self._user_indices = (
            None if chunk.user_indices is None else self._upload(chunk.user_indices, np.int32)
        )

    def assemble(self) -> FeatureChunk:
        sampler = self._sampler
        shared_items = self._get_shared_items()
        target_items = self._get_target_items()
        tokens, sequence_offsets, token_counts = self._get_tokens()
        sections = [section for section in (shared_items, target_items, tokens) if section is not None]
        items = _Items(*(torch.cat(tensors, dim=1) for tensors in zip(*sections, strict=True)))
        users = self._read_codes("user", self._example_rows)
        example_numbers = select(self._row_numbers, self._example_rows)

        inputs: dict[str, FieldInput | LeaveOneOutBags] = {}
        for field in sampler.fields:
            if field.name in self._builder.item_attributes:
                codes = items.dropped_codes if field.has_id_dropout else items.codes
                inputs[field.name] = select_bags(self._builder.item_attributes[field.name], codes)
            elif field.name in self._chunk.pooled_bags:
                inputs[field.name] = self._get_pooled_input(field, users)
            elif field.name in self._chunk.user_attributes:
                attributes = upload_field_input(field, self._chunk.user_attributes[field.name], self._device)
                inputs[field.name] = select_bags(attributes, self._get_user_indices(self._example_rows))
            elif field is not sampler.sequence:
                inputs[field.name] = self._get_column_input(field, example_numbers)

        shared_count = 0 if shared_items is None else shared_items.codes.shape[1]
        token_start = shared_count + target_items.codes.shape[1]
        counts = np.stack([self._example_counts, self._target_counts, token_counts], axis=1)
        if self._capacities.is_static:
            counts[:] = (
                self._examples.shape[1],
                self._target_rows.shape[1],
                items.codes.shape[1] - token_start,
            )
        width = 1 + sampler.negative_count
        loss_scales = np.array([1 / sampler.get_loss_term_count(step) for step in self._chunk.steps])
        return FeatureChunk(
            shapes=[
                BatchShape(
                    example_count, target_count, shared_count + target_count * width, token_start, token_count
                )
                for example_count, target_count, token_count in counts.tolist()
            ],
            inputs=inputs,
            query_mask=self._query_mask,
            item_mask=items.mask,
            users=users,
            items=items.codes,
            target_items=slice(shared_count, token_start),
            sequence_offsets=sequence_offsets,
            targets=self._get_targets(target_items, shared_items),
            loss_scales=self._upload(loss_scales),
        )

    def _get_column_input(self, field: Field, example_numbers: Tensor) -> FieldInput:
        """Encode the user ID or a context field."""
        if field.kind == "multi":
            offsets = self._columns.list_offsets[field.name]
            # All list columns share one array of values.
            first, end = self._chunk.columns.list_offsets[field.name][[0, -1]].tolist()
            ids = to_table_rows(field, self._columns.list_values[first : end + 1])
            lengths = offsets.diff().int()
            lists = Ranges(ids, None, offsets[:-1] - first, lengths, compute_scales(lengths, 1.0))
            return select_bags(lists, self._example_rows)
        if field.scale:
            return encode_column(field, select(self._columns.scalars[field.name], self._example_rows))
        codes = self._read_codes(field.name, self._example_rows)
        return encode_column(field, self._drop_ids(codes, example_numbers, "unknown", field.name))

    def _get_pooled_input(self, field: Field, users: Tensor) -> FieldInput | LeaveOneOutBags:
        """Return histories or raters. Each omits its own row's pair, which would reveal the label."""
        bags = upload_ranges(self._chunk.pooled_bags[field.name], field.is_rated, self._device)
        items = self._read_codes("item", self._example_rows)
        if isinstance(field, Raters):
            assert self._chunk.item_indices is not None
            owner_indices = select(self._upload(self._chunk.item_indices, np.int32), self._example_rows)
            own_ids = users
        else:
            owner_indices = self._get_user_indices(self._example_rows)
            own_ids = items
        if field in self._sampler.leave_one_out_fields:
            reserve = partial(self._capacities.reserve, ("owners", field.side))
            return make_leave_one_out_bags(
                field, bags, owner_indices, own_ids, self._query_mask, reserve, self._kernels
            )

        assert isinstance(field, History)
        assert self._chunk.history_ends is not None
        bags = select_bags(bags, owner_indices)
        later_counts = select(self._upload(self._chunk.history_ends), owner_indices)
        later_counts -= select(self._columns.scalars[layout.HISTORY_END], self._example_rows)
        ends = ((bags.lengths - later_counts) * self._query_mask).int()
        lengths = ends.clamp(max=field.length) if field.length else ends
        bags = bags._replace(starts=bags.starts + ends - lengths, lengths=lengths)
        match_counts, _ = self._kernels.match_ranges(map_tensors(torch.flatten, bags), own_ids.view(-1))
        scales = compute_scales(lengths - match_counts.view_as(lengths), 0.5)
        return bags._replace(
            ids=to_table_rows(field, bags.ids), scales=scales, raw_ids=bags.ids, excluded_ids=own_ids
        )

    def _get_target_items(self) -> _Items:
        sampler = self._sampler
        row_numbers = select(self._row_numbers, self._target_rows)
        codes = self._read_codes("item", self._target_rows)[..., None]
        if self._chunk.positives is not None:
            values, host_offsets = self._chunk.positives
            offsets = self._upload(host_offsets)
            positives = Ranges(
                upload_values(values, np.int32, self._device), None, offsets[:-1], offsets.diff().int()
            )
            negatives = self._kernels.draw_negatives(
                sampler.make_key("negatives", self._chunk.epoch),
                row_numbers.view(-1),
                select_bags(positives, self._get_user_indices(self._target_rows).view(-1)),
                sampler.dataset.schema.trained_items,
                sampler.negative_count,
            )
            codes = torch.cat([codes, negatives.unflatten(0, row_numbers.shape)], dim=-1)
        width = codes.shape[-1]
        counters = row_numbers[..., None] * width + torch.arange(width, device=self._device)
        dropped_codes = self._drop_ids(codes, counters, "unknown", "item")
        return _Items(
            codes.flatten(1), dropped_codes.flatten(1), self._target_mask.repeat_interleave(width, dim=1)
        )

    def _get_shared_items(self) -> _Items | None:
        if self._chunk.shared_items is None:
            return None
        count = self._sampler.shared_item_count
        capacity = self._capacities.align(count)
        codes, dropped_codes = functional.pad(
            self._upload(self._chunk.shared_items, np.int32), (0, capacity - count)
        )
        return _Items(
            codes, dropped_codes, (torch.arange(capacity, device=self._device) < count).expand_as(codes)
        )

    def _get_tokens(self) -> tuple[_Items | None, Tensor | None, Indices]:
        """Return the items of all sequences, the offsets of each sequence, and each step's token count.

        A padding example gets one padding token, because a model need not handle an empty sequence.
        """
        sequence, sequences = self._sampler.sequence, self._chunk.sequences
        if sequence is None or sequences is None:
            return None, None, np.zeros_like(self._example_counts)
        token_counts = np.diff(sequences.offsets[offsets_of(self._example_counts)])
        tokens, mask = self._pad_steps(token_counts, self._reserve_tokens(token_counts))
        lengths = select(self._upload(np.append(sequences.sizes, 1)), self._examples)
        offsets = compute_cumulative_sums(functional.pad(lengths, (1, 0))).long()

        sample = self._chunk.sample
        assert sample.example_lengths is not None
        example_numbers = sample.row_numbers[offsets_of(sample.example_lengths)[1:] - 1]
        counters = np.append(ranges(example_numbers * (sequence.length or 0), sequences.sizes), 0)
        codes = select(self._upload(np.append(sequences.ids, 0), np.int32), tokens)
        dropped_codes = self._drop_ids(
            codes, select(self._upload(counters), tokens), "unknown in sequence", "item"
        )
        return _Items(codes, dropped_codes, mask), offsets, token_counts

    def _get_targets(self, target_items: _Items, shared_items: _Items | None) -> Targets:
        schema, dtype = self._sampler.dataset.schema, self._builder.dtype
        if schema.task == "ranking":
            labels = self._target_mask.new_zeros(
                (*self._target_mask.shape, 1 + self._sampler.negative_count), dtype=dtype
            )
            labels[..., 0] = 1
        else:
            labels = select(self._columns.scalars["label"], self._target_rows)[..., None]
            labels = labels if schema.task == "click" else (labels - schema.label.mean) / schema.label.std
        weights = self._target_mask.to(dtype) if self._capacities.is_static else None
        if shared_items is None:
            return Targets(labels.to(dtype), weights)
        shared_codes = shared_items.codes[:, : self._sampler.shared_item_count].contiguous()
        indices = torch.searchsorted(shared_codes, target_items.codes) % shared_codes.shape[1]
        return Targets(labels, weights, indices * (shared_codes.gather(1, indices) == target_items.codes))

    def _reserve_tokens(self, counts: Indices) -> int:
        """Where every token is a target, both get the same capacity, as the model pairs them by index."""
        padding_counts = self._examples.shape[1] - self._example_counts
        return self._capacities.reserve("tokens", int((counts + padding_counts).max()))

    def _pad_steps(self, counts: Indices, capacity: int) -> tuple[Tensor, Tensor]:
        """Return [S, capacity] indices into an array with `counts[s]` entries for step s, and their mask."""
        offsets = self._upload(offsets_of(counts))
        indices = offsets[:-1, None] + torch.arange(capacity, device=self._device)
        mask = indices < offsets[1:, None]
        return torch.where(mask, indices, offsets[-1]), mask

    def _read_codes(self, name: str, rows: Tensor) -> Tensor:
        """An ID column that the data lacks is unknown in every row."""
        if name not in self._columns.scalars:
            return torch.zeros_like(rows, dtype=torch.int32)
        return select(self._columns.scalars[name], rows).int()

    def _get_user_indices(self, rows: Tensor) -> Tensor:
        assert self._user_indices is not None
        return select(self._user_indices, rows)

    def _drop_ids(self, codes: Tensor, counters: Tensor, purpose: str, field_name: str) -> Tensor:
        if not self._sampler.id_dropout:
            return codes
        key = self._sampler.make_key(purpose, self._chunk.epoch, field_name)
        dropped = self._kernels.apply_id_dropout(
            key, counters.view(-1), codes.reshape(-1), self._sampler.id_dropout
        )
        return dropped.view(codes.shape)

    def _upload(self, array: np.ndarray, dtype: type[np.generic] | None = None) -> Tensor:
        return to_device(array, self._device, dtype)
