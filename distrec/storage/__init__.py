"""Files on a local disk or on S3, which appear whole or not at all."""

from distrec.storage.document import (
    Document,
    DocumentMigration,
    FileDigest,
    StoredModel,
    validate_format_version,
)
from distrec.storage.files import (
    atomic,
    copy_file,
    copy_folder,
    fetched,
    map_arrow,
    remove,
    sha256_of,
    write_arrow,
    write_text,
)
from distrec.storage.locks import BusyError, locked
from distrec.storage.places import (
    Place,
    S3Path,
    children,
    files_in,
    is_about_s3,
    locate,
    matching,
    on_filesystem,
    stamp,
    storage_errors_explained,
)

__all__ = [
    "BusyError",
    "Document",
    "DocumentMigration",
    "FileDigest",
    "Place",
    "S3Path",
    "StoredModel",
    "atomic",
    "children",
    "copy_file",
    "copy_folder",
    "fetched",
    "files_in",
    "is_about_s3",
    "locate",
    "locked",
    "map_arrow",
    "matching",
    "on_filesystem",
    "remove",
    "sha256_of",
    "stamp",
    "storage_errors_explained",
    "validate_format_version",
    "write_arrow",
    "write_text",
]
