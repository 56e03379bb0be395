"""What a model may know about the data: its fields, the catalogue and the scale of the labels."""

import math
from enum import IntEnum
from types import ModuleType
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel

from distrec.config import Task
from distrec.config.data import TimeField
from distrec.storage import Document

UNKNOWN = 0
"""The code, and the table row, of a missing value and of one that training never saw."""

HISTORY_LENGTH = 200
MOST_LEVELS = 32
MOST_RATERS = 200
"""That are stored for an item."""

type Side = Literal["user", "item", "context"]


class Part(IntEnum):
    """The parts of a split, in the order in which a user's history reveals them."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2

    @property
    def key(self) -> str:
        return self.name.lower()


def signed_log[Values](values: Values, array_module: ModuleType = np) -> Values:
    return array_module.copysign(array_module.log1p(array_module.abs(values)), values)


class Scale(BaseModel):
    """The distribution of a numeric column over the training rows."""

    mean: float = 0.0
    std: float = 1.0
    low: float = 0.0
    high: float = 0.0
    logarithmic: bool = False
    """Whether these describe `signed_log` of the values."""
    has_gaps: bool = False


class Field(BaseModel):
    """One input of a model. Whatever its kind, it is a weighted bag of rows in a table."""

    name: str
    """A safe identifier: it names files and the engines' columns."""
    side: Side
    kind: Literal["id", "categorical", "multi", "numeric", "history", "raters"]
    column: str | None
    """The name in the user's file. An id that the data lacks has none, and is unknown in every row."""
    rows: int = 2
    """The height of its table. Codes from here on had no training rows, and use the unknown row."""
    hashed: bool = False
    """Whether a value's code is its hash. Otherwise the field has a vocabulary."""
    separator: str | None = None
    scale: Scale | None = None
    of_time: TimeField | None = None
    """What it makes of its column, if that holds times."""
    is_rated: bool = False
    """Of a history, or of raters: whether each is weighed by its standardised rating."""

    def rated(self) -> Self:
        return self.model_copy(update={"name": f"rated_{self.name}", "is_rated": True})

    @property
    def has_id_dropout(self) -> bool:
        """Whether training replaces some of its IDs by the unknown row, for new IDs and missing context."""
        return self.kind == "id" or (self.side == "context" and self.kind == "categorical")

    @property
    def label(self) -> str:
        """For people."""
        if self.kind in ("id", "history", "raters"):
            return self.name
        return f"{self.of_time or self.column} ({self.side})"


class History(Field):
    """A user's items, oldest first. A table of it gives their sum over the root of their count."""

    length: int | None
    """It holds at most this many, the latest."""
    targets: int
    """If not 0, it is a sequence: the query has the item-side fields of each of its items, and it is never
    empty. In training, what follows each of its last so many items is a target.
    """

    @property
    def is_sequence(self) -> bool:
        return self.targets > 0


class Raters(Field):
    """A fixed sample of the users who rated an item in training. A table of it gives their sum over the root
    of their count.
    """

    length: int


class Schema(Document):
    FILE: ClassVar[str] = "schema.json"
    VERSION: ClassVar[int] = 1

    task: Task
    fields: dict[str, Field]
    """By name. "user" and "item" are the ids."""
    lanes: int
    """A user's lane is `code % lanes`, and their slot in it `code // lanes`."""
    catalogue: int
    """The items with codes 1 to `catalogue` may be recommended."""
    trained_items: int
    """The first so many of them have training rows."""
    label: Scale
    """Models predict ratings in standard deviations from the mean, and clicks in logits from its logit."""
    levels: list[tuple[float, int]] = []  # noqa: RUF012
    """Where ratings take only a few values: each, in order, with its count of training rows."""

    @property
    def context(self) -> list[Field]:
        return [field for field in self.fields.values() if field.side == "context"]

    @property
    def base_logit(self) -> float:
        """What is added to a model's score to make a logit."""
        return math.log(self.label.mean / (1 - self.label.mean)) if self.task == "click" else 0.0

    def has(self, *ids: str) -> bool:
        """Click data may lack "user", "item" or both."""
        return all(self.fields[name].column for name in ids)

    def history_field(self, length: int | None = HISTORY_LENGTH, targets: int = 0) -> History:
        """The field of the items that a user has, for the models that ask for it."""
        own = {"name": "history", "side": "user", "kind": "history", "length": length, "targets": targets}
        return History(**dict(self.fields["item"]) | own)

    def raters_field(self, length: int) -> Raters:
        """For ratings alone: elsewhere, being among an item's users is the label."""
        own = {"name": "raters", "side": "item", "kind": "raters", "length": length}
        return Raters(**dict(self.fields["user"]) | own)
