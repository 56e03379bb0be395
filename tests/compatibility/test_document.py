"""Metadata files are migrated from older versions, and keep their keys when fields are renamed."""

import json
from typing import ClassVar

import pytest
from pydantic import Field

from distrec import InputError
from distrec.storage import Document, StoredModel


class Partition(StoredModel):
    row_count: int = Field(alias="rows")


class ExampleDocument(Document):
    FILE: ClassVar[str] = "example.json"
    VERSION: ClassVar[int] = 3
    MIGRATIONS: ClassVar = {
        1: lambda content: content | {"lanes": []},
        2: lambda content: content | {"lanes": [*content["lanes"], {"rows": 2}]},
    }

    partitions: list[Partition] = Field(alias="lanes")


def load_content(content, directory):
    (directory / ExampleDocument.FILE).write_text(json.dumps(content))
    return ExampleDocument.load(directory)


@pytest.mark.parametrize(
    "content", [{"version": 1}, {"version": 2, "lanes": []}, {"version": 3, "lanes": [{"rows": 2}]}]
)
def test_migrations_run_in_order_from_stored_version(content, tmp_path):
    assert load_content(content, tmp_path).partitions == [Partition(row_count=2)]


def test_save_writes_aliases(tmp_path):
    ExampleDocument(partitions=[Partition(row_count=2)]).save(tmp_path)
    assert json.loads((tmp_path / "example.json").read_text()) == {"version": 3, "lanes": [{"rows": 2}]}


@pytest.mark.parametrize(
    ("content", "message"),
    [({"version": 4}, r"version 4, .* up to 3\. Upgrade distrec"), ({}, "invalid format version")],
)
def test_unreadable_version_is_rejected(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_content(content, tmp_path)
