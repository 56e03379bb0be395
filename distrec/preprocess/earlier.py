"""What a warm start's data takes over from the earlier run: its ids, attributes, histories and scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from distrec.config import Config
from distrec.data import layout
from distrec.data.bags import Bags, as_lists
from distrec.data.features import FeatureStore
from distrec.data.schema import UNKNOWN, Field, Scale, Schema
from distrec.data.vocabulary import Tier, Vocabulary
from distrec.errors import InputError
from distrec.preprocess.histories import Standing
from distrec.preprocess.staging import stage
from distrec.run_folder import RunFolder
from distrec.storage import Place, files_in, locate, stamp


@dataclass(frozen=True)
class Earlier:
    folder: Place
    """That run's `features`."""
    replay: float

    @classmethod
    def of(cls, config: Config, features: Sequence[Field]) -> Self:
        """`features` are the new data's."""
        assert config.train.warm_start
        run = RunFolder(locate(config.train.warm_start))
        if run.path == locate(config.output):
            raise InputError("train.warm_start: it is the output too. Give the new run a folder of its own.")
        if not run.is_finished:
            raise InputError(f"train.warm_start: {run.path} is not a finished run.")
        earlier = cls(run.model / layout.FEATURES, config.train.replay)
        if (schema := earlier.schema).task != config.task:
            raise InputError(f"train.warm_start: {run.path} has task={schema.task}. Keep that.")
        before = _described([field for field in schema.fields.values() if field.kind != "id"])
        if before != (now := _described(features)):
            raise InputError(
                f"train.warm_start: {run.path} has the features {before}, and the config has {now}. "
                "Keep them as they were, or train from the start."
            )
        return earlier

    @property
    def features(self) -> FeatureStore:
        return FeatureStore(self.folder)

    @property
    def schema(self) -> Schema:
        return Schema.load(self.folder)

    def describe(self) -> dict[str, object]:
        """Return the base run's part of the recipe's fingerprint."""
        files = [stamp(self.folder / name) for name in files_in(self.folder)]
        return {"directory": str(self.folder), "replay": self.replay, "files": files}

    def has_text_ids(self, side: str) -> bool:
        return self.schema.has(side) and self.features.vocabulary(side).values.type != pa.int64()

    def ids(self, side: str) -> tuple[pa.Array, NDArray[np.int8]]:
        """With their tiers from now on."""
        ids = self.features.vocabulary(side)
        return ids.values, np.where(ids.tiers <= Tier.ATTRIBUTES, ids.tiers, np.int8(Tier.ELSEWHERE))

    def label(self, new: Scale) -> Scale:
        """The weights are used to its mean and its deviation."""
        old = self.schema.label
        return old.model_copy(update={"low": min(old.low, new.low), "high": max(old.high, new.high)})

    def fill_in(
        self,
        side: str,
        ids: Vocabulary,
        is_unlisted: NDArray[np.bool_],
        columns: Mapping[str, pa.Array],
        vocabularies: Mapping[str, Vocabulary],
    ) -> dict[str, pa.Array]:
        """The stored `columns`, by code; with the earlier attributes for the ids that the new table lacks."""
        features, filled = self.features, {}
        old_codes = np.append(UNKNOWN, features.vocabulary(side).encode(ids.values)).astype(np.int64)
        for name, old in features.attributes(side, old_codes, [*columns]).items():
            if name in vocabularies:
                new_codes = np.append(
                    np.int32(UNKNOWN), vocabularies[name].encode(features.vocabulary(name).values)
                )
                if pa.types.is_large_list(old.type):
                    old = as_lists(new_codes[(bags := Bags.of_lists(old)).ids], bags.sizes)
                else:
                    old = pa.array(new_codes[old.to_numpy()])
            filled[name] = pc.if_else(is_unlisted, old, columns[name])
        return filled

    def stage_histories(self, folder: Place, lane: int) -> None:
        """As rows of user, item, position, standing and label, with the ids as text."""
        features = self.features
        users = features.lane_users(lane)
        history = Bags.of_lists(users["history"])
        slots = history.owners
        places = np.arange(len(slots)) - history.offsets[slots]
        standings = np.select(
            [
                places < users[end].to_numpy()[slots]
                for end in ("through_train", "through_validation", "through_test")
            ],
            [Standing.TRAINED_ON_EARLIER, Standing.VALIDATED_ON_EARLIER, Standing.TESTED_ON_EARLIER],
            Standing.SET_ASIDE,
        )
        codes = {"user": slots * features.schema.lanes + lane, "item": history.ids}
        ids = {side: features.vocabulary(side).decode(own).cast(pa.string()) for side, own in codes.items()}
        labels = (
            users["labels"].flatten() if "labels" in users.schema.names else np.zeros(len(slots), np.float32)
        )
        rest = {"position": places, "standing": standings.astype(np.int8), "label": labels}
        stage(pa.table(ids | rest), folder, lane)


def _described(features: Sequence[Field]) -> str:
    def described(field: Field) -> str:
        size = f", {field.rows:,} rows" if field.hashed else ""
        return f'"{field.of_time or field.column}" ({field.side}, {field.kind}{size})'

    return ", ".join(map(described, sorted(features, key=lambda field: field.name))) or "none"
