"""A few users' recommendations, for the report. The workers make them, as they have the tables."""

import math
from itertools import islice

import numpy as np
import pyarrow as pa

from distrec.data.bags import Indices
from distrec.data.dataset import PartitionedDataset
from distrec.data.features import FeatureStore
from distrec.data.layout import TITLE
from distrec.data.schema import UNKNOWN, Part
from distrec.evaluation.recommender import Recommender
from distrec.evaluation.scorer import as_predictions
from distrec.report.findings import Sample

MOST_ITEMS = 100_000
"""Of a larger catalogue, only the most popular are scored."""

_USERS, _LENGTH = 4, 5


def sample_lists(recommender: Recommender, lanes: PartitionedDataset) -> list[Sample]:
    """Collective. Of this worker's first users."""
    features, schema = lanes.features, lanes.schema
    own = (user for user in range(1, schema.fields["user"].rows) if user % schema.lanes in lanes.owned)
    users = np.fromiter(islice(own, _USERS), np.int64)
    if schema.catalogue > MOST_ITEMS:
        recommender = recommender.within(np.sort(recommender.popularity.order[:MOST_ITEMS]))
    asked = recommender.ask(pa.record_batch({"user": users}), Part.TEST)
    lists, scores = recommender.best(asked, features.histories(users, None), _LENGTH)
    histories, samples = features.histories(users, Part.TEST), []
    for index, name in enumerate(_titles(features, "user", users)):
        had, is_filled = histories.slice(index, index + 1).ids, lists[index] != UNKNOWN
        predictions = as_predictions(schema, scores[index][is_filled]).tolist()
        recommended = zip(_titles(features, "item", lists[index][is_filled]), predictions, strict=True)
        samples.append(
            Sample(
                user=name,
                had=len(had),
                latest=_titles(features, "item", had[::-1][:_LENGTH]),
                recommended=[
                    (title, score if math.isfinite(score) else None) for title, score in recommended
                ],
            )
        )
    return samples


def _titles(features: FeatureStore, side: str, codes: Indices) -> list[str]:
    ids = [str(value) for value in features.vocabulary(side).decode(codes).to_pylist()]
    if TITLE not in (features.items if side == "item" else features.lane_users(0)).schema.names:
        return ids
    titles = features.attributes(side, np.ascontiguousarray(codes), [TITLE])[TITLE].to_pylist()
    return [title or own for title, own in zip(titles, ids, strict=True)]
