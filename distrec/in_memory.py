"""A config whose tables are frames. They are saved beside the prepared data, under names that come from their
content, and read as any file is. So the same frame resumes a run, and another is refused.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from distrec.config import Config, ConfigLike, Section, validate
from distrec.config.loading import given_values, with_value
from distrec.inference.frames import TableLike, is_spark, is_table, to_arrow
from distrec.pipeline import cache_of
from distrec.run_folder import RunFolder
from distrec.storage import Place, copy_file, locate, sha256_of, storage_errors_explained

_TABLES = [["data", name] for name in ("interactions", "users", "items")]
_FILES = [*([*table, "path"] for table in _TABLES), ["data", "split", "test"], ["eval", "candidates"]]


@storage_errors_explained()
def load_with_frames(given: ConfigLike, overrides: Iterable[str]) -> Config:
    """A frame may stand for a path, or for a whole table section that needs no other key."""
    values = given_values(given)
    for key, frame in list(_frames(values, _TABLES)):
        if not isinstance(frame, Mapping):
            values = with_value(values, key, {"path": frame})
    values = given_values(values, overrides)
    frames = list(_frames(values, _FILES))
    for key, _ in frames:
        values = with_value(values, key, "a frame")
    config = validate(Config, values)
    if not frames:
        return config
    with (run := RunFolder(locate(config.output))).locked():
        for key, frame in frames:
            values = with_value(values, key, str(_save(frame, cache_of(config, run) / "frames", key[1])))
    return validate(Config, values)


def _frames(values: Mapping[str, Any], keys: list[list[str]]) -> Iterator[tuple[list[str], TableLike]]:
    for key in keys:
        value: Any = values
        for name in key:
            value = value.get(name) if isinstance(value, Mapping) else None
        if is_table(value) and not isinstance(value, Section):
            yield key, value


def _save(frame: TableLike, folder: Place, name: str) -> Place:
    if is_spark(frame):
        from distrec.preprocess.spark_engine import save_frame

        return save_frame(frame, folder, name)
    with tempfile.TemporaryDirectory(prefix="distrec-") as scratch:
        pq.write_table(to_arrow(frame).replace_schema_metadata(), draft := Path(scratch, "frame.parquet"))
        if not (file := folder / f"{name}-{sha256_of(draft)[:16]}.parquet").exists():
            copy_file(draft, file)
    return file
