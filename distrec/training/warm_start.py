"""Starting from a finished run: its weights and its optimizer's state, moved to the new codes."""

import numpy as np
import torch
from torch import Tensor

from distrec.config import Config
from distrec.data.bags import Indices
from distrec.data.features import FeatureStore, table_rows
from distrec.data.schema import UNKNOWN, Field
from distrec.embeddings.checkpoint import StoredRows
from distrec.embeddings.optimizer import AVERAGE_ARRAYS
from distrec.errors import InputError
from distrec.kernels.interface import OptimizerState
from distrec.models.model import Model
from distrec.progress import Note, Observer
from distrec.run_folder import RunFolder
from distrec.storage import locate
from distrec.training.checkpoints import REFIT, best_in
from distrec.training.dense_checkpoint import load_dense_optimizer_state
from distrec.training.saved_model import TABLES, ModelCard, restore_model
from distrec.training.trainer import Trainer

_ROWS_AT_A_TIME = 1 << 16


class WarmStart:
    """Making one gives `model` the earlier dense weights. The model's weights are the averaged ones, so it
    goes on from those: before the first step, it scores as that run does.
    """

    def __init__(self, config: Config, model: Model, features: FeatureStore) -> None:
        assert config.train.warm_start
        self._run, self._model, self._features = RunFolder(locate(config.train.warm_start)), model, features
        card = ModelCard.load(self._run.model)
        earlier, self._old_features = restore_model(self._run.model)
        if card.model["name"] != config.model["name"] or _shapes(earlier) != _shapes(model):
            changed = [
                f"model.{key}={value}" for key, value in card.model.items() if config.model.get(key) != value
            ]
            cause = (
                f"Set {' and '.join(changed[:3])}"
                if changed
                else "It depends on categories, which have grown"
            )
            raise InputError(f"train.warm_start: the model of {self._run.path} has another shape. {cause}.")
        model.load_state_dict(earlier.state_dict())
        folders = (self._run.checkpoints / f"{card.model['name']}{ending}" for ending in (REFIT, ""))
        self._checkpoint = next(filter(None, map(best_in, folders)), None)

    def carry_over(self, trainer: Trainer, observe: Observer) -> None:
        """Each worker reads its own rows. A new row starts as the unknown one, which stood for it so far."""
        for table in self._model.tables:
            state, stored = (
                trainer.tables.shards[table.name],
                StoredRows(self._run.model / TABLES / table.name),
            )
            own = trainer.tables.placements[table.name].rows_on(trainer.communicator.rank)
            keeps_start = (
                table.name in trainer.started_from_data
                or not stored.take("weights", np.array([UNKNOWN])).any()
            )
            old_rows, optimizer = self._old_rows(table.field, own), self._optimizer_state(table.name, state)
            for start in range(0, len(own), _ROWS_AT_A_TIME):
                places = np.arange(start, min(start + _ROWS_AT_A_TIME, len(own)))
                known = places[(old_rows[places] != UNKNOWN) | (own.start + places * own.step == UNKNOWN)]
                copied = known if keeps_start else places
                _put(state["weights"], copied, stored.take("weights", old_rows[copied]))
                for array, source in optimizer.items():
                    _put(state[array], known, source.take(array, old_rows[known]))
        if self._checkpoint:
            load_dense_optimizer_state(self._checkpoint[0], trainer.dense.state, trainer.dense.named_shapes)
        trainer.continue_from(self._checkpoint[1].step if self._checkpoint else 0)
        without = "" if self._checkpoint else ". It has no checkpoint, so the optimizer starts afresh"
        observe(Note(f"Starting from {self._run.path}{without}"))

    def _old_rows(self, field: Field, rows: range) -> Indices:
        """For each of these rows of a table, its earlier one, or UNKNOWN."""
        numbers = np.arange(rows.start, rows.stop, rows.step)
        if field.hashed or field.scale or not field.column:
            return numbers
        name = {"history": "item", "raters": "user"}.get(field.kind, field.name)
        values = self._features.vocabulary(name).decode(numbers[numbers != UNKNOWN])
        numbers[numbers != UNKNOWN] = self._old_features.vocabulary(name).encode(values)
        return table_rows(self._old_features.schema.fields[name], numbers)

    def _optimizer_state(self, table: str, state: OptimizerState) -> dict[str, StoredRows]:
        """The arrays that it has in common with the earlier optimizer, and where they are."""
        if not self._checkpoint:
            return {}
        stored = StoredRows(self._checkpoint[0] / table)
        names = [
            name for name in stored.array_names if name in state and name not in ("weights", *AVERAGE_ARRAYS)
        ]
        return {
            name: stored
            for name in names
            if stored.take(name, np.array([0])).shape[1:] == state[name].shape[1:]
        }


def _shapes(model: Model) -> dict[str, object]:
    dense = {name: weights.shape for name, weights in model.state_dict().items()}
    return dense | {table.name: table.dim for table in model.tables}


def _put(array: Tensor, places: Indices, values: Tensor) -> None:
    array[torch.from_numpy(places)] = values.to(array)
