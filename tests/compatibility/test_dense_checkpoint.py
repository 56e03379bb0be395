"""Dense state is restored by parameter name, whatever the order of the flat arrays."""

import math

import pytest
import torch

from distrec import InputError
from distrec.embeddings.checkpoint import save_rows
from distrec.training import parameter_names
from distrec.training.dense_checkpoint import load_dense_optimizer_state, load_dense_state, save_dense_state
from distrec.training.parameter_names import ParameterRename, get_version_1_name, migrate_parameter_name

# Eight elements in total, which is also the size of kernel Adam's shared arrays.
SHAPES = {"keys": (2, 2), "memories": (2, 2)}
REVERSED_SHAPES = dict(reversed(SHAPES.items()))


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "lrml-refit" / "epoch-1"


def make_state(named_shapes):
    """Return kernel Adam state in which each value identifies its array, block, parameter and element."""
    row = torch.cat(
        [10 * len(name) + torch.arange(math.prod(shape)).double() for name, shape in named_shapes.items()]
    )[None]
    return {
        "weights": row,
        "momentum": row + 0.1,
        "squares": row + 0.2,
        "average": row + 0.3,
        "rates": torch.cat([row + 100 * block for block in range(8)], dim=1),
        "rate_counts": torch.arange(8.0)[None],
        "rate_periods": torch.arange(8)[None],
        "averaged_at": torch.tensor([5]),
    }


def make_zero_state(named_shapes):
    return {name: torch.zeros_like(array) for name, array in make_state(named_shapes).items()}


def save_state(directory, version):
    if version == 1:
        save_rows(directory / "dense", make_state(SHAPES))
    else:
        save_dense_state(directory, make_state(SHAPES), SHAPES)


@pytest.mark.parametrize("version", [1, 2])
def test_load_reorders_every_per_element_array(directory, version):
    save_state(directory, version)
    state = make_zero_state(REVERSED_SHAPES)
    load_dense_state(directory, state, REVERSED_SHAPES)
    torch.testing.assert_close(state, make_state(REVERSED_SHAPES), rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_warm_start_loads_only_optimizer_arrays(directory, version):
    save_state(directory, version)
    state = make_zero_state(REVERSED_SHAPES)
    expected = make_state(REVERSED_SHAPES)
    expected |= {name: state[name].clone() for name in ("weights", "average", "averaged_at")}
    load_dense_optimizer_state(directory, state, REVERSED_SHAPES)
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("version", "named_shapes", "message"),
    [
        (1, {"keys": (2, 2), "values": (2, 2)}, 'version 1 of lrml has no parameter "values"'),
        (1, {"keys": (2, 2)}, "8 elements are stored, and the model has 4"),
        (2, {"keys": (2, 2), "values": (2, 2)}, '"values" is not stored; "memories" is not in the model'),
        (2, {"keys": (4, 1), "memories": (2, 2)}, r'"keys" has shape \[2, 2\], .* expects \[4, 1\]'),
    ],
)
def test_parameter_mismatch_is_reported(directory, version, named_shapes, message):
    save_state(directory, version)
    with pytest.raises(InputError, match=message):
        load_dense_state(directory, make_zero_state(named_shapes), named_shapes)


def test_incomplete_checkpoint_is_reported(directory):
    with pytest.raises(InputError, match=r"lacks dense\.safetensors"):
        load_dense_state(directory, make_zero_state(SHAPES), SHAPES)
    save_dense_state(directory, {"weights": torch.zeros(8)}, SHAPES)
    with pytest.raises(InputError, match="lacks the dense optimizer arrays average, "):
        load_dense_state(directory, make_zero_state(SHAPES), SHAPES)
    (directory / "dense.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match="is corrupt"):
        load_dense_state(directory, make_zero_state(SHAPES), SHAPES)


def test_save_rejects_array_with_undeclared_layout(directory):
    with pytest.raises(ValueError, match='"velocity" to _BLOCK_COUNTS'):
        save_dense_state(directory, {"velocity": torch.zeros(8)}, SHAPES)


@pytest.mark.parametrize(
    ("old_name", "new_name"),
    [
        ("blocks.12.mix.weight", "layers.12.projection.weight"),
        ("models.3.blocks.0.mix.bias", "models.3.layers.0.projection.bias"),
        ("blocks.0.mixer.bias", "layers.0.mixer.bias"),
        ("norm.weight", "norm.weight"),
    ],
)
def test_renames_apply_in_order_and_invert(old_name, new_name, monkeypatch):
    renames = [
        ParameterRename("blocks.#.mix", "blocks.#.projection", ("sasrec",)),
        ParameterRename("blocks", "layers", ("sasrec",)),
    ]
    monkeypatch.setattr(parameter_names, "PARAMETER_RENAMES", renames)
    assert migrate_parameter_name(old_name, "sasrec", naming_version=0) == new_name
    assert get_version_1_name(new_name, "sasrec") == old_name
    assert migrate_parameter_name(old_name, "sasrec", naming_version=2) == old_name
    assert migrate_parameter_name(old_name, "long_short", naming_version=0) == old_name
