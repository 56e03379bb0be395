"""A finished run's metrics on other rows than its own."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from distrec.data.bags import first_of_each, offsets_of, ranges
from distrec.data.features import codes
from distrec.data.schema import Part
from distrec.distributed import SingleProcess
from distrec.errors import InputError
from distrec.evaluation.metrics import Metrics
from distrec.evaluation.pointwise import PointwiseMeasure
from distrec.evaluation.ranking import RankingMeasure
from distrec.evaluation.recommender import Recommender
from distrec.evaluation.scorer import Scorer
from distrec.inference.frames import TableLike
from distrec.inference.predictions import in_blocks, input_columns, known_parts
from distrec.inference.reading import Reading
from distrec.preprocess.selection import distinct_in_order
from distrec.progress import Note, Observer, Working
from distrec.randomness import make_key


def assess(
    scorer: Scorer, recommender: Recommender | None, reading: Reading, given: TableLike, observe: Observer
) -> Metrics:
    """A ranking needs the `recommender`. `seen_rows` have a pair that the run had, and did not hold out."""
    typed = _read(scorer, reading, given, observe)
    rows = reading.encode(typed)
    parts = known_parts(scorer, rows)
    is_seen = (parts == Part.TEST) & scorer.features.has(codes(rows, "user"), codes(rows, "item"))
    if seen := int(is_seen.sum()):
        fate = "They cannot be recommended, and are left out" if recommender else "They may flatter it"
        observe(Note(f"{seen:,} of {len(rows):,} rows have a pair that the run already has. {fate}"))
    if recommender:
        if is_seen.all():
            raise InputError("The run already has every pair of these rows. Give newer ones.")
        owners = typed["user"].combine_chunks().dictionary_encode().indices.to_numpy()
        metrics = _ranking(
            recommender, reading, rows.filter(~is_seen), owners[~is_seen], parts[~is_seen], observe
        )
    else:
        rows = rows.append_column("label", typed["label"].combine_chunks())
        measure = PointwiseMeasure(
            scorer.features.schema, scorer.score_rows, len(rows), True, SingleProcess()
        )
        observe(Working("Scoring"))
        for members, known in in_blocks(parts, scorer.most_queries):
            measure.add(rows.take(members), known)
        metrics = measure.result()
    return {"rows": metrics["rows"], "seen_rows": seen, **metrics}


def _read(scorer: Scorer, reading: Reading, given: TableLike, observe: Observer) -> pa.Table:
    """By the run's filter and its rule for repeats."""
    recipe = reading.recipe
    names = ["time"] if recipe.task == "ranking" and recipe.filter.min_label is None else ["time", "label"]
    columns = [replace(column, optional=name == "time") for name in names if (column := reading.column(name))]
    read = reading.interactions(
        given, input_columns(scorer, reading) + columns, observe, filter=recipe.filter
    )
    if not len(typed := distinct_in_order(read.typed, recipe)):
        raise InputError(
            "There are no rows to score" + (", once data.filter has been applied." if read.filtered else ".")
        )
    if left_out := read.filtered + len(read.typed) - len(typed):
        observe(Note(f"{left_out:,} rows are left out by the filter, or as repeats of a pair"))
    return typed


def _ranking(
    recommender: Recommender,
    reading: Reading,
    rows: pa.RecordBatch,
    owners: np.ndarray,
    parts: np.ndarray,
    observe: Observer,
) -> Metrics:
    """`owners` tell users apart, as the codes of unknown ones do not."""
    options, key = reading.config.eval, make_key(reading.config.data.split.seed, "candidates", Part.TEST.key)
    if options.candidates_file:
        observe(
            Note("The run's candidates were for its own test rows. These compete with the whole catalogue")
        )
    measure = RankingMeasure(
        recommender, recommender.scorer.features, options.k, options.sample, key, True, SingleProcess()
    )
    order = np.argsort(owners, kind="stable")
    starts = first_of_each(owners[order])
    sizes = np.diff(starts, append=len(order))
    observe(Working("Ranking"))
    for users, known in in_blocks(np.minimum.reduceat(parts[order], starts), measure.users_at_a_time):
        measure.add(
            rows.take(order[ranges(starts[users], sizes[users])]), offsets_of(sizes[users])[:-1], known
        )
    return measure.result()
