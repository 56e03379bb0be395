"""The intermediate Parquet files, as the driver and the lane writers use them."""

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from distrec.storage import Place, atomic, children, on_filesystem


def staged_files(folder: Place) -> list[Place]:
    return [file for file in children(folder) if file.name.endswith(".parquet") and file.name[0] != "."]


def open_staged(folder: Place, schema: pa.Schema | None = None) -> ds.Dataset:
    """With a `schema`, the folder may be empty."""
    paths = [on_filesystem(file)[1] for file in staged_files(folder)]
    return ds.dataset(paths, schema, "parquet", on_filesystem(folder)[0])


def stage(table: pa.Table, folder: Place, number: int = 0) -> None:
    with atomic(folder / f"{number}.parquet") as draft:
        pq.write_table(table, draft)
