"""The `model` folder of a run: all that it takes to score, on any machine.

model.json           the model's options
dense.safetensors    the dense layers, or a solver's own arrays
popularity.arrow     by item code, the users that have it in training
tables/TABLE/        the tables, by row
features/            vocabularies, attributes and histories
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import pyarrow as pa
import safetensors.torch
import torch
from pydantic import Field, field_validator

from distrec.config import Config
from distrec.config.migrations import migrate_model_options
from distrec.data.features import FeatureStore
from distrec.data.layout import FEATURES
from distrec.distributed import SingleProcess
from distrec.embeddings.checkpoint import StoredTables
from distrec.evaluation.popularity import Popularity
from distrec.evaluation.top_k import CatalogueSearch
from distrec.models.model import Model
from distrec.models.registry import build_model, model_config
from distrec.models.solver import Solver
from distrec.storage import (
    Document,
    DocumentMigration,
    Place,
    atomic,
    copy_folder,
    fetched,
    map_arrow,
    write_arrow,
)
from distrec.training.dense_checkpoint import validate_parameter_shapes
from distrec.training.parameter_names import get_naming_version, migrate_parameter_name
from distrec.training.precision import Precision

TABLES = "tables"
_DENSE = "dense.safetensors"
_POPULARITY = "popularity.arrow"


class ModelCard(Document):
    FILE: ClassVar[str] = "model.json"
    VERSION: ClassVar[int] = 2
    MIGRATIONS: ClassVar[Mapping[int, DocumentMigration]] = {
        1: lambda content: content | {"naming_version": 0},
    }

    model: dict[str, Any]
    precision: str
    naming_version: int = Field(default_factory=get_naming_version)
    """The number of parameter renames that the names in `dense.safetensors` include."""

    _migrate_options = field_validator("model")(migrate_model_options)


def save_all_but_tables(
    folder: Place, config: Config, model: Model, features: FeatureStore, popularity: Popularity | None
) -> None:
    """The tables are written by the workers that hold them."""
    ModelCard(model=config.model, precision=config.train.precision).save(folder)
    weights = model.state_dict() | {name: p.detach().cpu().clone() for name, p in model.named_parameters()}
    with atomic(folder / _DENSE) as draft:
        safetensors.torch.save_file(weights, draft)
    if popularity:
        write_arrow(folder / _POPULARITY, pa.table({"users": popularity.counts}))
    copy_folder(features.folder, folder / FEATURES)


def restore_model(folder: Place) -> tuple[Model, FeatureStore]:
    """Without its tables."""
    card, features = ModelCard.load(folder), FeatureStore(folder / FEATURES)
    model = build_model(model_config(card.model), features.schema)
    with fetched(folder / _DENSE) as file:
        weights = {
            migrate_parameter_name(name, card.model["name"], card.naming_version): tensor
            for name, tensor in safetensors.torch.load_file(file).items()
        }
    if not isinstance(model, Solver):  # a solver has no arrays until it is restored
        stored_shapes = {name: tensor.shape for name, tensor in weights.items()}
        expected_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        validate_parameter_shapes(folder, stored_shapes, expected_shapes)
    model.restore(weights)
    return model, features


def open_model(folder: Place, device: torch.device | str = "cpu") -> CatalogueSearch:
    """Open the model to score on `device`, whichever device trained it."""
    model, features = restore_model(folder)
    communicator = SingleProcess(device)
    if communicator.device.type != "cpu":
        model.to(communicator.device)
    tables = StoredTables(folder / TABLES, model.tables, communicator.device)
    precision = Precision.of(ModelCard.load(folder).precision, communicator)
    return precision.search(model, tables, features, communicator)


def open_popularity(folder: Place) -> Popularity:
    return Popularity(map_arrow(folder / _POPULARITY)["users"].to_numpy())
