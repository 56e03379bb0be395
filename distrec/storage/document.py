"""JSON metadata files with a format version, migrations and field aliases."""

import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from distrec.errors import InputError
from distrec.storage.files import remove, write_text
from distrec.storage.places import Place

type DocumentMigration = Callable[[dict[str, Any]], dict[str, Any]]
"""Converts a document's JSON content, keyed by stored names, from one version to the next."""


class StoredModel(BaseModel):
    """A model that is stored as JSON, alone or inside a `Document`.

    To rename a field and keep its stored key, declare `new_name: T = Field(alias="stored_key")`.
    Python code then uses only the new name, and files contain only the alias.
    """

    model_config = ConfigDict(validate_by_name=True, validate_by_alias=True)


class FileDigest(StoredModel):
    name: str
    size: int
    sha256: str


class Document(StoredModel):
    """The metadata file of a stored directory.

    S3 cannot rename a directory, so this file is written last and deleted first: a directory that
    contains it is complete.
    """

    FILE: ClassVar[str]
    VERSION: ClassVar[int]
    MIGRATIONS: ClassVar[Mapping[int, DocumentMigration]] = {}
    """For each version below `VERSION`, the migration to the next version."""

    def save(self, directory: Place) -> None:
        content = {"version": self.VERSION, **self.model_dump(mode="json", by_alias=True)}
        write_text(directory / self.FILE, json.dumps(content, indent=2) + "\n")

    @classmethod
    def is_in(cls, directory: Place) -> bool:
        return (directory / cls.FILE).exists()

    @classmethod
    def load(cls, directory: Place) -> Self:
        """Read the document, migrating an older version in memory. The file is not modified."""
        file = directory / cls.FILE
        content: dict[str, Any] = json.loads(file.read_bytes())
        stored_version = validate_format_version(content.pop("version", None), cls.VERSION, str(file))
        for version in range(stored_version, cls.VERSION):
            content = cls.MIGRATIONS[version](content)
        return cls.model_validate(content, by_alias=True, by_name=False)

    @classmethod
    def discard(cls, directory: Place) -> None:
        remove(directory / cls.FILE)
        remove(directory)


def validate_format_version(version: object, current_version: int, source: str) -> int:
    """Return `version` if this release can read it. `source` names the file in the error message."""
    if type(version) is not int or version < 1:
        raise InputError(f"{source} has an invalid format version: {version!r} is not a positive integer.")
    if version > current_version:
        raise InputError(
            f"{source} has format version {version}, and this distrec reads versions up to "
            f"{current_version}. Upgrade distrec."
        )
    return version
