"""Distributed training for recommenders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distrec.errors import DistrecError, InputError

if TYPE_CHECKING:
    from distrec.api import (
        ComparisonResult,
        Run,
        SweepResult,
        compare,
        load,
        predict,
        prepare,
        recommend,
        similar,
        train,
        tune,
    )
    from distrec.starter import init
    from distrec.submitting import dry_run, follow, logs, status, stop, submit

__all__ = [
    "ComparisonResult",
    "DistrecError",
    "InputError",
    "Run",
    "SweepResult",
    "compare",
    "dry_run",
    "follow",
    "init",
    "load",
    "logs",
    "predict",
    "prepare",
    "recommend",
    "similar",
    "status",
    "stop",
    "submit",
    "train",
    "tune",
]

_MODULES = {"init": "starter"} | dict.fromkeys(
    ("dry_run", "follow", "logs", "status", "stop", "submit"), "submitting"
)


def __getattr__(name: str) -> Any:
    # Most verbs bring in torch, which `distrec --help`, `init` and Spark's executors must not wait for.
    if name in __all__:
        return getattr(import_module(f"distrec.{_MODULES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'distrec' has no attribute {name!r}")
