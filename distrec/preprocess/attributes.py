"""The user and item tables: checked, and put in the order of the ids' codes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.data import layout
from distrec.data.bags import Indices
from distrec.data.schema import Field, Scale
from distrec.data.vocabulary import Tier, Vocabulary
from distrec.errors import InputError
from distrec.preprocess.encoding import encode
from distrec.preprocess.recipe import Recipe
from distrec.preprocess.scales import Piece, feature_scale
from distrec.preprocess.sources import Table
from distrec.storage import Place

_ENOUGH_TO_JUDGE = 10


def refuse_respelt_ids(ids: Vocabulary, tier: Tier, table: Table) -> None:
    """Ids that are new in `table` should not be the training ids, with zeros or ".0" added or lost."""
    trained, new = (
        ids.values[: ids.count(Tier.RARE)],
        ids.values[ids.count(Tier(tier - 1)) : ids.count(tier)],
    )
    if ids.values.type == pa.int64() or len(new) < _ENOUGH_TO_JUDGE:
        return
    bare_new, bare_trained = (
        pc.replace_substring_regex(values, r"^0+|\.0$", "") for values in (new, trained)
    )
    twins = pc.index_in(bare_new, bare_trained)
    if twins.null_count < len(new) / 2:
        own, other = new.filter(twins.is_valid())[0], trained.take(twins.drop_null())[0]
        raise InputError(
            f'{table.path} spells its ids differently from the interactions: "{own}" for "{other}". '
            "Write them alike in both."
        )


def encode_attributes(
    rows: pa.Table, table: Table, ids: Vocabulary, counts: Indices, recipe: Recipe, features: Place
) -> tuple[dict[str, pa.Array], list[Field]]:
    """Columns with a row for each code of `ids`, and the fitted fields. Saves their vocabularies.

    `counts` are the training rows of the ids that have some, by code. The fields are fitted on those ids:
    other values would get rows that never train.
    """
    id_column = table.columns[0]
    codes, fields = ids.encode(rows[id_column.name]), recipe.fields(id_column.name)
    if not (codes <= len(counts)).any():
        raise InputError(
            f'{table.path}: no id in column "{id_column.source}" is in the training rows. '
            f"Check {table.key}.id, and that both files spell their ids alike."
        )
    row_of_code = np.full(len(ids) + 1, -1)
    row_of_code[codes] = np.arange(len(rows))
    by_code = rows.take(pa.array(row_of_code, mask=row_of_code < 0))

    fitted, vocabularies = [], {}
    for field in fields:
        values = by_code[field.name][1 : len(counts) + 1].combine_chunks()
        if field.kind == "numeric":
            scale = feature_scale([Piece.of(values.to_numpy(zero_copy_only=False))])
            field = with_scale(field, scale, recipe)
        elif not field.hashed:
            common = _common_values(values, counts, recipe.min_count)
            vocabularies[field.name] = vocabulary_of(field, common, recipe)
            field = save_vocabulary(field, vocabularies[field.name], features)
        fitted.append(field)
    columns = encode(by_code, fields, vocabularies.__getitem__)
    if recipe.earlier:
        columns = recipe.earlier.fill_in(id_column.name, ids, row_of_code < 0, columns, vocabularies)
    return columns | (
        {layout.TITLE: by_code[layout.TITLE]} if layout.TITLE in rows.column_names else {}
    ), fitted


def _common_values(values: pa.Array, counts: Indices, min_count: int) -> pa.ChunkedArray:
    """Those whose ids together have enough training rows."""
    if pa.types.is_list(values.type):
        values, counts = values.flatten(), np.repeat(counts, pc.list_value_length(values).fill_null(0))
    totals = pa.table({"value": values, "count": counts}).group_by("value").aggregate([("count", "sum")])
    return totals.filter(pc.field("count_sum") >= min_count)["value"]


def vocabulary_of(field: Field, common: pa.ChunkedArray, recipe: Recipe) -> Vocabulary:
    """Of a field of categories. In a warm start, it only grows."""
    chunks = common.cast(pa.large_string()).chunks
    chunks += [recipe.earlier.features.vocabulary(field.name).values] if recipe.earlier else []
    return Vocabulary.of_training(pa.chunked_array(chunks, pa.large_string()))


def with_scale(field: Field, scale: Scale, recipe: Recipe) -> Field:
    """In a warm start, the weights are used to the earlier one."""
    earlier = recipe.earlier and recipe.earlier.schema.fields[field.name].scale
    return field.model_copy(update={"scale": earlier or scale})


def save_vocabulary(field: Field, vocabulary: Vocabulary, features: Place) -> Field:
    """Store it, and return the field with a table row for each value that training sees often enough."""
    vocabulary.save(layout.vocabulary_path(features, field.name))
    return field.model_copy(update={"rows": 1 + vocabulary.count(Tier.TRAINING)})
