"""The names under which dense parameters are stored, and the migration for renamed attributes.

A parameter's name is its attribute path, as `Module.named_parameters` gives it. In a name pattern,
`#` stands for an index.
"""

import re
from dataclasses import dataclass

# The attributes under which an ensemble has stored its members. Keep the old name when adding a new one.
_ENSEMBLE_ATTRIBUTES = ("models",)


@dataclass(frozen=True)
class ParameterRename:
    """Renames a parameter, or a module with all its parameters, in a model and in ensembles of it.

    `old_path` and `new_path` start at the model, as in "blocks.#.mix", and contain equally many `#`.
    """

    old_path: str
    new_path: str
    model_names: tuple[str, ...] = ()
    """The models that the rename applies to. If empty, it applies to all."""

    def applies_to(self, model_name: str) -> bool:
        return not self.model_names or model_name in self.model_names


PARAMETER_RENAMES: list[ParameterRename] = []
"""Every rename since version 1, oldest first. Only append to it: stored files record its length."""


def get_naming_version() -> int:
    """Return the number of renames that the current parameter names include."""
    return len(PARAMETER_RENAMES)


def migrate_parameter_name(stored_name: str, model_name: str, naming_version: int) -> str:
    """Return the current name of a parameter that was stored after `naming_version` renames."""
    name = stored_name
    for rename in PARAMETER_RENAMES[naming_version:]:
        if rename.applies_to(model_name):
            name = _replace_path(name, rename.old_path, rename.new_path)
    return name


def get_version_1_name(current_name: str, model_name: str) -> str:
    name = current_name
    for rename in reversed(PARAMETER_RENAMES):
        if rename.applies_to(model_name):
            name = _replace_path(name, rename.new_path, rename.old_path)
    return name


def is_version_1_name(name: str, model_name: str) -> bool:
    pattern = re.sub(r"\b\d+\b", "#", name).removeprefix("models.#.")
    return pattern == "ordinals.#.changes" or pattern in VERSION_1_PARAMETERS.get(model_name, ())


def get_version_1_sort_key(name: str, element_count: int) -> tuple[bool, str]:
    """Return the sort key of version 1's flat vector: multiples of 32 elements first, then by name."""
    return element_count % 32 > 0, name


def _replace_path(name: str, source_path: str, target_path: str) -> str:
    member_prefix = rf"(?:(?:{'|'.join(_ENSEMBLE_ATTRIBUTES)})\.\d+\.)?"
    source_pattern = r"(\d+)".join(re.escape(part) for part in source_path.split("#"))
    match = re.fullmatch(rf"({member_prefix}){source_pattern}((?:\..+)?)", name)
    if not match:
        return name
    prefix, *indices, suffix = match.groups()
    return prefix + target_path.replace("#", "{}").format(*indices) + suffix


# Frozen data: the name patterns that each model can have in version 1, under any options. Never edit it.
VERSION_1_PARAMETERS: dict[str, tuple[str, ...]] = {
    "fusion": (
        "bias",
        "branches.cross.biases",
        "branches.cross.projection.item.weight",
        "branches.cross.projection.query.weight",
        "branches.cross.weights.item.weight",
        "branches.cross.weights.query.weight",
        "branches.deep.tower.first.item.weight",
        "branches.deep.tower.first.query.bias",
        "branches.deep.tower.first.query.weight",
        "branches.deep.tower.rest.#.bias",
        "branches.deep.tower.rest.#.weight",
        "branches.wide.neuron.item.weight",
        "branches.wide.neuron.query.bias",
        "branches.wide.neuron.query.weight",
        "join.bias",
        "join.weight",
        "out.weight",
    ),
    "fm": ("bias",),
    "dnn": (
        "bias",
        "branches.deep.out.weight",
        "branches.deep.tower.first.item.weight",
        "branches.deep.tower.first.query.bias",
        "branches.deep.tower.first.query.weight",
        "branches.deep.tower.rest.#.bias",
        "branches.deep.tower.rest.#.weight",
    ),
    "wide_deep": (
        "bias",
        "branches.deep.out.weight",
        "branches.deep.tower.first.item.weight",
        "branches.deep.tower.first.query.bias",
        "branches.deep.tower.first.query.weight",
        "branches.deep.tower.rest.#.bias",
        "branches.deep.tower.rest.#.weight",
    ),
    "deepfm": (
        "bias",
        "branches.deep.out.weight",
        "branches.deep.tower.first.item.weight",
        "branches.deep.tower.first.query.bias",
        "branches.deep.tower.first.query.weight",
        "branches.deep.tower.rest.#.bias",
        "branches.deep.tower.rest.#.weight",
    ),
    "dcn": (
        "bias",
        "branches.cross.biases",
        "branches.cross.projection.item.weight",
        "branches.cross.projection.query.weight",
        "branches.cross.weights.item.weight",
        "branches.cross.weights.query.weight",
        "branches.deep.out.weight",
        "branches.deep.tower.first.item.weight",
        "branches.deep.tower.first.query.bias",
        "branches.deep.tower.first.query.weight",
        "branches.deep.tower.rest.#.bias",
        "branches.deep.tower.rest.#.weight",
    ),
    "mf": ("bias",),
    "gmf": ("bias", "weight"),
    "mlp": (
        "out.bias",
        "out.weight",
        "tower.first.item.weight",
        "tower.first.query.bias",
        "tower.first.query.weight",
        "tower.rest.#.bias",
        "tower.rest.#.weight",
    ),
    "neumf": (
        "gmf.bias",
        "gmf.weight",
        "mlp.out.bias",
        "mlp.out.weight",
        "mlp.tower.first.item.weight",
        "mlp.tower.first.query.bias",
        "mlp.tower.first.query.weight",
        "mlp.tower.rest.#.bias",
        "mlp.tower.rest.#.weight",
    ),
    "dlrm": (
        "interaction.crosses.#.#.bias",
        "interaction.crosses.#.#.weight",
        "interaction.layer.bias",
        "interaction.layer.weight",
        "item_side.bottom.#.bias",
        "item_side.bottom.#.weight",
        "out.bias",
        "out.weight",
        "query_side.bottom.#.bias",
        "query_side.bottom.#.weight",
        "top.#.bias",
        "top.#.weight",
    ),
    "genre_mf": ("network.#.bias", "network.#.weight"),
    "svdpp": ("bias",),
    "lrml": ("keys", "memories"),
    "sasrec": (
        "blocks.#.attention_norm.bias",
        "blocks.#.attention_norm.weight",
        "blocks.#.first.bias",
        "blocks.#.first.weight",
        "blocks.#.forward_norm.bias",
        "blocks.#.forward_norm.weight",
        "blocks.#.mix.bias",
        "blocks.#.mix.weight",
        "blocks.#.out.bias",
        "blocks.#.out.weight",
        "blocks.#.second.bias",
        "blocks.#.second.weight",
        "norm.bias",
        "norm.weight",
        "positions",
    ),
    "long_short": (
        "blocks.#.first.bias",
        "blocks.#.first.weight",
        "blocks.#.second.bias",
        "blocks.#.second.weight",
        "mix.weight",
        "time_scale",
    ),
}
