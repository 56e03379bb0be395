"""Writing and reading whole files. A file on S3 passes through the local temporary folder."""

import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from distrec.errors import DistrecError
from distrec.storage.places import Place, S3Path, files_in, on_filesystem

_CHUNK_BYTES = 1 << 26
_LARGEST_UPLOAD = 10_000 * (10 << 20)  # S3's most parts, at the size that Arrow gives them


@contextmanager
def atomic(target: Place) -> Iterator[Path]:
    """Yield a local path to create a file at. If the block succeeds it becomes `target`, durably."""
    if isinstance(target, S3Path):
        with tempfile.TemporaryDirectory(prefix="distrec-") as scratch:
            yield (draft := Path(scratch, target.name))
            if draft.stat().st_size > _LARGEST_UPLOAD:
                raise DistrecError(
                    f"{target} would be over {_LARGEST_UPLOAD >> 30} GiB, the most for a file on S3. "
                    "Spread the tables over more workers, or write to a disk."
                )
            _copy(draft, target)
        return
    _make_folder(target.parent)
    draft = target.with_name(f".{secrets.token_hex(4)}-{target.name}")
    try:
        yield draft
        _flush(draft)
        draft.replace(target)
        _flush(target.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def fetched(file: Place, scratch_parent: Path | None = None) -> Iterator[Path]:
    """Yield a local path with the content and the name of `file`."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="distrec-", dir=scratch_parent) as scratch:
        _copy(file, copy := Path(scratch, file.name))
        yield copy


def sha256_of(file: Place) -> str:
    with fetched(file) as path, path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def copy_file(source: Place, target: Place) -> None:
    with atomic(target) as draft:
        _copy(source, draft)


def copy_folder(source: Place, target: Place) -> None:
    for name in files_in(source):
        copy_file(source / name, target / name)


def remove(place: Place) -> None:
    """Delete a file or folder, if it is there."""
    with suppress(FileNotFoundError):
        if isinstance(place, S3Path):
            (place.filesystem.delete_dir if place.is_dir() else place.filesystem.delete_file)(place.key)
        elif place.is_dir():
            shutil.rmtree(place)
        else:
            place.unlink()


def write_text(file: Place, text: str) -> None:
    with atomic(file) as draft:
        draft.write_text(text, encoding="utf-8")


def write_arrow(file: Place, table: pa.Table) -> None:
    """Write one uncompressed batch, so that each column can be mapped as one array."""
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table]
    write_arrow_batches(file, iter([pa.record_batch(columns, schema=table.schema)]))


def write_arrow_batches(file: Place, batches: Iterator[pa.RecordBatch]) -> None:
    """Write at least one uncompressed batch, and hold only one at a time."""
    batch: pa.RecordBatch | None = next(batches)
    assert batch is not None
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)
    with atomic(file) as draft, pa.ipc.new_file(str(draft), batch.schema, options=options) as writer:
        while batch is not None:
            writer.write_batch(batch)
            batch = next(batches, None)


def map_arrow(file: Place) -> pa.RecordBatch:
    """Map a file from `write_arrow`."""
    [batch] = map_arrow_batches(file)
    return batch


def map_arrow_batches(file: Place) -> list[pa.RecordBatch]:
    """Map a file's batches. Pages are read only as they are touched.

    The copy of a file on S3 has no name once it is mapped, so it goes with the batches, or with the process.
    """
    with fetched(file) as path, pa.memory_map(str(path)) as source:
        reader = pa.ipc.open_file(source)
        return [reader.get_batch(index) for index in range(reader.num_record_batches)]


def _copy(source: Place, target: Place) -> None:
    """Arrow's own `copy_files` reports success when the end of an upload fails."""
    (source_files, source_key), (target_files, target_key) = on_filesystem(source), on_filesystem(target)

    def copy() -> None:
        with (
            source_files.open_input_stream(source_key, compression=None) as reader,
            target_files.open_output_stream(target_key, compression=None) as writer,
        ):
            while chunk := reader.read_buffer(_CHUNK_BYTES):
                writer.write(chunk)
                writer.flush()  # or parts would queue in memory, as fast as the disk gives them

    # Closing an upload publishes it, so Ctrl-C must not break into one.
    with ThreadPoolExecutor(1) as aside:
        aside.submit(copy).result()


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _flush(folder.parent)


def _flush(path: Path) -> None:
    """Without this, a power cut may keep a file's name and lose its content."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
