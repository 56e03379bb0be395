"""Typed values to what is stored: codes for categories, and NaN for a missing number."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.data.bags import as_lists
from distrec.data.hashing import hash_codes
from distrec.data.schema import Field
from distrec.data.vocabulary import Vocabulary


def encode(
    rows: pa.Table, fields: Iterable[Field], vocabulary: Callable[[str], Vocabulary]
) -> dict[str, pa.Array]:
    """The stored form of each field's column. Preparation and prediction both go through here."""
    columns = {}
    for field in fields:
        values = rows[field.name].combine_chunks()
        if field.kind == "numeric":
            columns[field.name] = values.cast(pa.float64()).fill_null(np.nan)
            continue
        single = values.flatten() if field.kind == "multi" else values
        codes = hash_codes(single, field.rows) if field.hashed else vocabulary(field.name).encode(single)
        if field.kind == "multi":
            columns[field.name] = as_lists(codes, pc.list_value_length(values).fill_null(0).to_numpy())
        else:
            columns[field.name] = pa.array(codes)
    return columns
