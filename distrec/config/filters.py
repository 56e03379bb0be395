"""The `data.filter` section: which interactions to learn from. Conditions are data, and never SQL."""

import datetime
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, PositiveInt, Tag, model_validator

from distrec.config.section import Section, Text


def _as_text(value: object) -> object:
    """YAML has typed it, and the file may not have."""
    if isinstance(value, bool):
        return str(value).lower()
    return value.isoformat() if isinstance(value, datetime.date) else value


_Number = Annotated[float | datetime.datetime, Field(union_mode="left_to_right"), BeforeValidator(_as_text)]


class Bounds(Section):
    """Numbers, or ISO times. An empty cell is outside them."""

    min: _Number | None = Field(None, description="The least value that is inside.")
    below: _Number | None = Field(None, description="The least value that is beyond.")

    @model_validator(mode="after")
    def _be_of_one_kind(self) -> Self:
        if len({type(bound) for bound in (self.min, self.below) if bound is not None}) != 1:
            raise ValueError("give min, below or both: as numbers, or as times")
        return self

    @property
    def are_times(self) -> bool:
        return isinstance(self.min or self.below, datetime.datetime)


def _as_list(values: Any) -> list[object]:
    return [
        "" if value is None else _as_text(value)
        for value in (values if isinstance(values, list) else [values])
    ]


Condition = Annotated[
    Annotated[Bounds, Tag("bounds")]
    | Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1), Tag("values")],
    Discriminator(lambda given: "bounds" if isinstance(given, dict | Bounds) else "values"),
]
"""Bounds, or the values that meet it."""


class Filter(Section):
    """Rows that `keep` and `drop` reject are as if they were not in the file. Those under a minimum are
    not learnt from or evaluated on, but their items still count as ones that the user has.
    """

    keep: dict[Text, Condition] = Field({}, description="By column, conditions that a row must all meet.")
    drop: dict[Text, Condition] = Field({}, description="By column, conditions that a row must meet none of.")
    min_label: float | None = Field(None, description="Rows with a lower label are set aside.")
    min_user_rows: PositiveInt = Field(1, description="Users with fewer rows are set aside.")
    min_item_rows: PositiveInt = Field(1, description="So are items, and both again until all have enough.")
