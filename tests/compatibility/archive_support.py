"""Access to the archives of what earlier releases stored."""

import json
import tarfile
from functools import cache
from pathlib import Path

ARCHIVE_DIRECTORY = Path(__file__).parent / "archives"
RESUME_ARCHIVE = ARCHIVE_DIRECTORY / "1-resume-base.tar.xz"
RESUME_MODELS_ARCHIVE = ARCHIVE_DIRECTORY / "1-resume-models.tar.xz"


def extract_archive(archive_path, output_directory, *paths):
    """Extract the given paths of the archive."""
    prefixes = tuple(f"./{path}/" for path in paths)
    with tarfile.open(archive_path) as archive:
        members = (member for member in archive if f"{member.name}/".startswith(prefixes))
        archive.extractall(output_directory, members, filter="data")


@cache
def read_expected_results(file_name):
    with tarfile.open(RESUME_ARCHIVE) as archive:
        return json.load(archive.extractfile(f"./{file_name}"))


def list_prepared_directories(cache_directory):
    return sorted(cache_directory.glob("*/"))
