"""The lists of items that a lane keeps for each of its users."""

from enum import IntEnum

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distrec.config import Task
from distrec.data.bags import Indices, as_lists, pack_pairs, unpack_pairs
from distrec.data.schema import Part
from distrec.randomness import uniforms


class Standing(IntEnum):
    """Why a user has an item that is in none of their rows."""

    TRAINED_ON_EARLIER = 0
    """By the run behind a warm start."""
    VALIDATED_ON_EARLIER = 1
    TESTED_ON_EARLIER = 2
    SET_ASIDE = 3


def pairs_of(rows: pa.Table) -> Indices:
    return pack_pairs(rows["user"].to_numpy(), rows["item"].to_numpy())


def were_trained_on(rows: pa.Table, also_had: pa.Table) -> NDArray[np.bool_]:
    """By the run behind a warm start. Held out now, they would flatter the model."""
    trained = also_had["standing"].to_numpy() == Standing.TRAINED_ON_EARLIER
    return np.isin(pairs_of(rows), pairs_of(also_had)[trained])


def with_replay(train: pa.Table, rows: pa.Table, also_had: pa.Table, share: float) -> pa.Table:
    """`train`, and a sample of the same users' earlier training rows that are not in `rows`.

    On new rows alone, these users' vectors would forget their old ones. The other users' hardly move.
    """
    old = _earlier_rows(also_had, Standing.TRAINED_ON_EARLIER, rows)
    old = old.filter(np.isin(old["user"].to_numpy(), train["user"].to_numpy()))
    sample = old.take(np.argsort(uniforms(0, pairs_of(old)))[: round(share * len(train))])
    return pa.concat_tables([sample, train]).sort_by("user")


def with_earlier_validation(rows: pa.Table, parts: Indices, also_had: pa.Table) -> tuple[pa.Table, Indices]:
    """New rows alone would pick an epoch that gains a little on them, and loses more on all the others."""
    old = _earlier_rows(also_had, Standing.VALIDATED_ON_EARLIER, rows)
    rows, parts = pa.concat_tables([old, rows]), np.append(np.full(len(old), Part.VALIDATION), parts)
    order = np.lexsort((parts, rows["user"].to_numpy()))
    return rows.take(order), parts[order]


def _earlier_rows(also_had: pa.Table, standing: Standing, rows: pa.Table) -> pa.Table:
    """In the form of `rows`, which have no context; but not those whose pair is there."""
    is_wanted = (also_had["standing"].to_numpy() == standing) & ~np.isin(pairs_of(also_had), pairs_of(rows))
    old = also_had.filter(is_wanted).sort_by("position")
    columns = [np.zeros(len(old), np.int64) if name == "time" else old[name] for name in rows.column_names]
    return pa.table(columns, rows.column_names).cast(rows.schema)


def item_lists(
    rows: pa.Table,
    parts: Indices,
    also_had: pa.Table | None,
    task: Task,
    lanes: int,
    users: int,
    trained_items: int,
) -> dict[str, pa.Array]:
    """`history` has the `earlier` items, then those of each part in time order, and then those set aside.

    `through_PART` is where a part ends. In click data it has only the clicked items; ratings have their
    `labels` beside it, for a later warm start. `validation` and `test` list all held-out items.
    """

    def sizes(pairs: Indices) -> Indices:
        return np.bincount((pairs >> 32) // lanes, minlength=users)

    pairs = pairs_of(rows)
    is_had = rows["label"].to_numpy() == 1 if task == "click" else np.ones(len(rows), bool)
    had, earlier, held_out, set_aside = pairs[is_had], pairs[:0], pairs[:0], pairs[:0]
    labels = rows["label"].to_numpy() if task == "rating" else np.zeros(len(had))
    if also_had:
        also_had = also_had.sort_by("position")
        others, standings = pairs_of(also_had), also_had["standing"].to_numpy()
        is_other, old_labels = ~np.isin(others, had), also_had["label"].to_numpy()
        is_old = is_other & (standings != Standing.SET_ASIDE)
        # A model of ratings has only ever had the training rows as its input, so the others stay held out.
        is_held_out = is_old & (standings != Standing.TRAINED_ON_EARLIER) & (task == "rating")
        earlier, held_out = others[is_earlier := is_old & ~is_held_out], others[is_held_out]
        set_aside = np.unique(others[is_other & (standings == Standing.SET_ASIDE)])
        had = np.concatenate([earlier, had, held_out, set_aside])
        labels = np.concatenate(
            [old_labels[is_earlier], labels, old_labels[is_held_out], np.zeros(len(set_aside))]
        )
        order = np.argsort(had >> 32, kind="stable")
        had, labels = had[order], labels[order]

    ends = np.cumsum([sizes(earlier), *(sizes(pairs[is_had & (parts == part)]) for part in Part)], axis=0)
    ends[-1] += sizes(held_out)
    columns = {"history": as_lists(unpack_pairs(had)[1], ends[-1] + sizes(set_aside)), "earlier": ends[0]}
    columns |= {f"through_{part.key}": ends[1 + part] for part in Part}
    for part in (Part.VALIDATION, Part.TEST):
        columns[part.key] = as_lists(unpack_pairs(pairs[parts == part])[1], sizes(pairs[parts == part]))
    if task == "rating":
        columns["labels"] = pa.LargeListArray.from_arrays(
            columns["history"].offsets, labels.astype(np.float32)
        )
    if task == "ranking":
        # Negatives are drawn from the trained items, and an earlier run may have held out others.
        positives = np.concatenate(
            [earlier[unpack_pairs(earlier)[1] <= trained_items], pairs[parts == Part.TRAIN]]
        )
        columns["positives"] = as_lists(unpack_pairs(np.sort(positives))[1], sizes(positives))
    return columns
