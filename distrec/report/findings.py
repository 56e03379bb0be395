"""What a run's report shows beyond its metrics and its history. The workers note it as they finish."""

from typing import ClassVar

from pydantic import BaseModel

from distrec.storage import Document


class PlacedField(BaseModel):
    label: str
    rows: int
    size: str
    placement: str


class Sample(BaseModel):
    """Users and items go by their titles, or else by their ids."""

    user: str
    had: int
    latest: list[str]
    recommended: list[tuple[str, float | None]]


class Findings(Document):
    FILE: ClassVar[str] = "findings.json"
    VERSION: ClassVar[int] = 1

    headline: str
    metrics: dict[str, dict[str, float | int]]
    baseline: dict[str, float | int]
    """On the test rows; with none, on the validation rows."""
    best_epoch: int
    workers: int
    hardware: str
    plan: list[PlacedField]
    seconds: dict[str, float]
    """By activity."""
    samples: list[Sample]
    sampled_among: int | None
    """The samples are from so many of the most popular items, if not from all."""
