"""Dense weights and their optimizer state in a checkpoint, matched to parameters by name and shape.

In memory and on disk, each array concatenates all parameters. Version 2 stores the arrays in
`dense.safetensors`, with the parameters' names and shapes in its header. Version 1 stored a one-row
table, `dense/`, whose parameter order is reconstructed from `parameter_names`.

Every function takes a checkpoint's directory, `checkpoints/MODEL[-refit]/CHECKPOINT`. `MODEL` selects the
parameter renames and the version 1 names.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from distrec.embeddings.checkpoint import StoredRows
from distrec.errors import InputError
from distrec.storage import Place, atomic, fetched
from distrec.training.checkpoints import REFIT
from distrec.training.parameter_names import (
    get_naming_version,
    get_version_1_name,
    get_version_1_sort_key,
    is_version_1_name,
    migrate_parameter_name,
)

type NamedShapes = Mapping[str, Sequence[int]]
"""Each parameter's shape by name, in the order in which the state's arrays concatenate them."""

_FILE = "dense.safetensors"
_VERSION_1_DIRECTORY = "dense"

# Arrays with values for each element, and how many consecutive copies of the parameter layout they hold.
_BLOCK_COUNTS = {"weights": 1, "momentum": 1, "squares": 1, "average": 1, "rates": 8}
# Arrays that all elements share. Their size cannot identify them, since it may equal the element count.
_SHARED_ARRAYS = ("averaged_at", "rate_counts", "rate_periods")
_WEIGHT_ARRAYS = ("weights", "average", "averaged_at")


@dataclass(frozen=True)
class _StoredState:
    arrays: dict[str, Tensor]
    named_shapes: NamedShapes
    """Under the current names, in the stored order."""


def save_dense_state(directory: Place, state: Mapping[str, Tensor], named_shapes: NamedShapes) -> None:
    """Write the arrays of `state`, which may have any shape and device. Call it on one worker."""
    for array_name, array in state.items():
        _validate_array(array_name, array, named_shapes)
    metadata = {
        "parameters": json.dumps([[name, list(shape)] for name, shape in named_shapes.items()]),
        "naming_version": str(get_naming_version()),
    }
    arrays = {name: array.detach().flatten().cpu() for name, array in state.items()}
    with atomic(directory / _FILE) as temporary_path:
        # Unlike `save_file`, this raises OSError on a full disk, which callers handle.
        temporary_path.write_bytes(safetensors.torch.save(arrays, metadata))


def load_dense_state(directory: Place, state: Mapping[str, Tensor], named_shapes: NamedShapes) -> None:
    """Fill every array of `state` in place. Raise `InputError` if the checkpoint's parameters differ."""
    stored = _read_state(directory, named_shapes)
    if missing_arrays := sorted(state.keys() - stored.arrays.keys()):
        raise InputError(f"{directory} lacks the dense optimizer arrays {', '.join(missing_arrays)}.")
    _copy_arrays(directory, stored, state, named_shapes)


def load_dense_optimizer_state(
    directory: Place, state: Mapping[str, Tensor], named_shapes: NamedShapes
) -> None:
    """For a warm start, fill the arrays that both optimizers have, except the weights and their average."""
    stored = _read_state(directory, named_shapes)
    common_arrays = {
        name: array for name, array in state.items() if name in stored.arrays and name not in _WEIGHT_ARRAYS
    }
    _copy_arrays(directory, stored, common_arrays, named_shapes)


def _read_state(directory: Place, named_shapes: NamedShapes) -> _StoredState:
    model_name = PurePosixPath(str(directory)).parent.name.removesuffix(REFIT)
    if (directory / _FILE).exists():
        stored = _read_version_2_state(directory, model_name)
    elif (directory / _VERSION_1_DIRECTORY).exists():
        stored = _read_version_1_state(directory, model_name, named_shapes)
    else:
        raise InputError(f"{directory} is incomplete: it lacks {_FILE}. If it is a copy, copy it again.")
    validate_parameter_shapes(directory, stored.named_shapes, named_shapes)
    return stored


def _read_version_2_state(directory: Place, model_name: str) -> _StoredState:
    try:
        with fetched(directory / _FILE) as path, safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{directory / _FILE} is corrupt: {error}. If it is a copy, copy it again."
        ) from None
    naming_version = int(metadata["naming_version"])
    stored_shapes = {
        migrate_parameter_name(name, model_name, naming_version): shape
        for name, shape in json.loads(metadata["parameters"])
    }
    return _StoredState(arrays, stored_shapes)


def _read_version_1_state(directory: Place, model_name: str, named_shapes: NamedShapes) -> _StoredState:
    sort_keys = {}
    for name, shape in named_shapes.items():
        version_1_name = get_version_1_name(name, model_name)
        if not is_version_1_name(version_1_name, model_name):
            raise _make_mismatch_error(directory, f'version 1 of {model_name} has no parameter "{name}"')
        sort_keys[name] = get_version_1_sort_key(version_1_name, math.prod(shape))
    table = StoredRows(directory / _VERSION_1_DIRECTORY)
    arrays = {name: table.take(name, np.zeros(1, np.int64)) for name in table.array_names}
    stored_count = arrays["weights"].numel()
    expected_count = _count_elements(named_shapes)
    if stored_count != expected_count:
        raise _make_mismatch_error(
            directory, f"{stored_count:,} elements are stored, and the model has {expected_count:,}"
        )
    stored_order = sorted(named_shapes, key=sort_keys.__getitem__)
    return _StoredState(arrays, {name: named_shapes[name] for name in stored_order})


def validate_parameter_shapes(directory: Place, stored: NamedShapes, expected: NamedShapes) -> None:
    """Raise `InputError` unless both have the same names and shapes, in any order."""
    problems = [f'"{name}" is not stored' for name in expected if name not in stored]
    problems += [f'"{name}" is not in the model' for name in stored if name not in expected]
    problems += [
        f'"{name}" has shape {list(stored[name])}, and the model expects {list(shape)}'
        for name, shape in expected.items()
        if name in stored and list(stored[name]) != list(shape)
    ]
    if problems:
        raise _make_mismatch_error(directory, "; ".join(problems[:4]))


def _copy_arrays(
    directory: Place, stored: _StoredState, state: Mapping[str, Tensor], named_shapes: NamedShapes
) -> None:
    for array_name, array in state.items():
        _validate_array(array_name, array, named_shapes)
        stored_count = stored.arrays[array_name].numel()
        if stored_count != array.numel():
            raise _make_mismatch_error(
                directory, f'the array "{array_name}" has {stored_count:,} elements, not {array.numel():,}'
            )
    stored_sizes = [math.prod(shape) for shape in stored.named_shapes.values()]
    for array_name, array in state.items():
        values = stored.arrays[array_name]
        if array_name in _BLOCK_COUNTS:
            blocks = values.reshape(_BLOCK_COUNTS[array_name], -1)
            segments = dict(zip(stored.named_shapes, blocks.split(stored_sizes, dim=1), strict=True))
            values = torch.cat([segments[name] for name in named_shapes], dim=1)
        array.copy_(values.reshape(array.shape))


def _validate_array(array_name: str, array: Tensor, named_shapes: NamedShapes) -> None:
    if array_name in _SHARED_ARRAYS:
        return
    if array_name not in _BLOCK_COUNTS:
        raise ValueError(f'Add the dense state array "{array_name}" to _BLOCK_COUNTS or _SHARED_ARRAYS.')
    expected_count = _BLOCK_COUNTS[array_name] * _count_elements(named_shapes)
    if array.numel() != expected_count:
        raise ValueError(
            f'The dense state array "{array_name}" has {array.numel():,} elements, '
            f"and named_shapes implies {expected_count:,}."
        )


def _count_elements(named_shapes: NamedShapes) -> int:
    return sum(math.prod(shape) for shape in named_shapes.values())


def _make_mismatch_error(directory: Place, problem: str) -> InputError:
    return InputError(
        f"The dense parameters in {directory} do not match the model: {problem}. Use the distrec release "
        "that wrote them; or, if a parameter was renamed, add the rename to PARAMETER_RENAMES."
    )
