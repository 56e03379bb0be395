"""Which column plays which role: by its name where that tells, and else by its place and its values."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from distrec.config import Task
from distrec.errors import InputError
from distrec.preprocess.profiling import ColumnProfile, Profile

# The likelier words come first.
_WORDS = {
    "user": "user u customer member visitor reviewer account client person buyer shopper player "
    "listener reader viewer student profile session usersession",
    "item": "item i product movie film article book isbn asin parentasin sku stock song track video "
    "game anime recipe business place course content post news ad artist",
    "rating": "rating ratings stars star overall score grade vote label",
    "click": "click clicked clicks label target y liked converted response reward rating",
    "time": "timestamp ts datetime time eventtime createdat date eventdate at position",
    "title": "title name",
}
_ID_ENDING = r"(id|uuid|idx|no|number|key|code)$"
_OTHER_TIMES = r"birth|release|signup|regist|publish|expir"
_NEARLY_ALL = 0.95
_FIRST_EPOCH_SECOND = 1e8  # in 1973
_MOST_GRADES = 101


@dataclass
class Roles:
    columns: dict[str, ColumnProfile] = field(default_factory=dict)
    """By config key, such as "user"."""
    features: dict[str, list[ColumnProfile]] = field(default_factory=dict)
    """By kind, such as "numeric"."""
    by_place: set[str] = field(default_factory=set)
    """The ids that no name pointed to."""


def guess_interactions(path: str, found: Profile, task: Task | None) -> tuple[Task, Roles]:
    left, columns = list(found.columns), dict[str, ColumnProfile]()

    def give(role: str, column: ColumnProfile | None) -> None:
        if column and role not in columns:
            left.remove(columns.setdefault(role, column))

    for side in ("user", "item"):
        give(side, _named(side, [column for column in left if _may_be_id(column)]))
    goes_by_place, unnamed = not columns, {"user", "item"} - columns.keys()
    give("label", _label(left, task, goes_by_place))
    is_click = task == "click" or (not task and "label" in columns and _is_binary(columns["label"]))
    dated = [
        column for column in left if column.dates > _NEARLY_ALL and not re.search(_OTHER_TIMES, _bare(column))
    ]
    epochs = [column for column in left if _is_number(column) and (column.low or 0) > _FIRST_EPOCH_SECOND]
    give("time", _named("time", _complete([*dated, *epochs])) or next(iter(_complete(dated)), None))
    give("time", _named("time", _complete([column for column in left if _is_number(column)])))
    # A log of clicks with many features needs no ids.
    if not (is_click and len(left) > 4):
        for side in ("user", "item"):
            give(side, next((column for column in left if _may_be_id(column)), None))
        if goes_by_place:
            give("time", next((column for column in _complete(epochs) if column in left), None))
    if not (is_click or {"user", "item"} <= columns.keys()):
        names = ", ".join(column.name for column in found.columns)
        raise InputError(
            f"{path}: two of its columns should be the ids of users and of items. It has {names}."
        )
    if task in ("rating", "click") and "label" not in columns:
        raise InputError(
            f"{path}: no column looks like {task}s. Use --task ranking, and then edit the config."
        )
    columns = {role: columns[role] for role in ("user", "item", "label", "time") if role in columns}
    task = task or ("click" if is_click else "rating" if "label" in columns else "ranking")
    return task, Roles(columns, _features(left, found), unnamed)


def guess_attributes(found: Profile, side: str, in_interactions: ColumnProfile | None) -> Roles:
    left = list(found.columns)
    same = (
        column
        for column in left
        if found.has_header and in_interactions and _bare(column) == _bare(in_interactions)
    )
    key = (
        next(same, None) or next((c for c in left if _bare(c) == "id"), None) or _named(side, left) or left[0]
    )
    left.remove(key)
    prose = (c for c in left if not found.has_header and c.numbers < 0.5 and c.distinct > 0.9 * found.rows)
    title = _named("title", left) or next(prose, None)
    left = [column for column in left if column != title]
    # People's names stay out of the report, unless they are asked for.
    return Roles({"id": key} | ({"title": title} if title and side == "item" else {}), _features(left, found))


def _label(columns: Sequence[ColumnProfile], task: Task | None, goes_by_place: bool) -> ColumnProfile | None:
    kinds: dict[str, Callable[[ColumnProfile], bool]] = {"rating": _is_graded, "click": _is_binary}
    fitting = {kind: [*filter(fits, columns)] for kind, fits in kinds.items() if task in (None, kind)}
    if named := next((column for kind, some in fitting.items() if (column := _named(kind, some))), None):
        return named
    # Logs of clicks begin with the label, and ratings follow the two ids.
    usual = [*(c for c in columns[:1] if _is_binary(c)), *columns[2:3]] if goes_by_place else []
    candidates = [column for some in fitting.values() for column in some]
    return next((column for column in usual + (candidates if task else []) if column in candidates), None)


def _features(columns: Sequence[ColumnProfile], found: Profile) -> dict[str, list[ColumnProfile]]:
    features: dict[str, list[ColumnProfile]] = {"categorical": [], "multi": [], "numeric": []}
    for column in columns:
        is_code = (
            re.search(f"{_ID_ENDING}|zip|postal", _bare(column)) or (column.low or 0) > _FIRST_EPOCH_SECOND
        )
        if column.distinct < 2 or column.dates > 0.5:
            continue
        if column.lists > 0.05:
            features["multi"].append(column)
        elif column.numbers == 1 and not is_code and (column.fractions or column.distinct > 30):
            features["numeric"].append(column)
        elif column.length < 80 and (column.distinct < found.rows * 0.8 or column.distinct <= 10):
            features["categorical"].append(column)
    return {kind: some for kind, some in features.items() if some}


def _named(role: str, columns: Sequence[ColumnProfile]) -> ColumnProfile | None:
    """One with few gaps, if there is a choice; then a whole word before a part; and ids before names."""
    words, ranked = _WORDS[role].split(), []
    for number, column in enumerate(columns):
        stem = re.sub(_ID_ENDING, "", _bare(column)) if role in ("user", "item") else _bare(column)
        is_id = stem != _bare(column)
        for place, word in enumerate(words):
            is_part = len(word) > 3 and stem.endswith(word) and (is_id or role not in ("user", "item"))
            if stem == word or is_part:
                ranked.append((column.missing > 1 - _NEARLY_ALL, stem != word, place, not is_id, number))
    return columns[min(ranked)[-1]] if ranked else None


def _bare(column: ColumnProfile) -> str:
    """RecBole's files have a type after the name, as in `user_id:token`."""
    return re.sub(r"[\W_]", "", column.name.partition(":")[0].casefold())


def _complete(columns: Sequence[ColumnProfile]) -> list[ColumnProfile]:
    return [column for column in columns if column.missing < 1 - _NEARLY_ALL]


def _is_number(column: ColumnProfile) -> bool:
    return column.numbers > _NEARLY_ALL


def _may_be_id(column: ColumnProfile) -> bool:
    return not (_is_number(column) and column.fractions) and column.dates < 0.5 and column.missing < 1


def _is_binary(column: ColumnProfile) -> bool:
    return (
        _is_number(column)
        and column.distinct == 2
        and not column.fractions
        and column.low == 0
        and (column.high or 0) <= 1
    )


def _is_graded(column: ColumnProfile) -> bool:
    has_few = column.distinct <= _MOST_GRADES or column.fractions > 0
    # A few cells that are no numbers are bad rows, which training will point out.
    return column.numbers > 0.5 and column.distinct > 1 and has_few and not _is_binary(column)
