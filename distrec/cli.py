"""The `distrec` command. Each verb imports what it needs only when it runs, so that help is instant."""

import argparse
import gc
import json
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from distrec.errors import DistrecError, InputError

_WRONG_INPUT, _FAILED, _INTERRUPTED, _TERMINATED = 2, 1, 130, 143
_LIST_FILES = {
    "users": "the user column, and any attributes (default: those of the history, or else all users)",
    "history": "interactions that the run has not seen, of new users or of known ones",
    "allow": "recommend only these items",
    "deny": "never recommend these items",
    "new_items": "more items, in the form of the run's item table",
}


class _Terminated(KeyboardInterrupt):
    """A polite kill cleans up as Ctrl-C does."""


def _terminate(number: int, frame: object) -> None:
    raise _Terminated


def run() -> int:
    """As a program. Python's collector would search every object once more on the way out."""
    status = main()
    gc.freeze()
    return status


def _import_api() -> None:
    """Importing torch makes a million lasting objects, which the collector would search again and again."""
    gc.disable()
    try:
        import_module("distrec.api")
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    signal.signal(signal.SIGTERM, _terminate)
    try:
        if options.command not in (_init, _submit, _status, _logs, _stop) and "torch" not in sys.modules:
            _import_api()
        return options.command(options) or 0
    except DistrecError as error:
        print(f"distrec: {error}", file=sys.stderr)
        return _WRONG_INPUT if isinstance(error, InputError) else _FAILED
    except KeyboardInterrupt as interrupt:
        print("distrec: interrupted. Run the same command to go on.", file=sys.stderr)
        return _TERMINATED if isinstance(interrupt, _Terminated) else _INTERRUPTED


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Overrides may follow the flags."""
    options, rest = (parser := _parser()).parse_known_args(arguments)
    if rest:
        if "overrides" not in options or any(text.startswith("-") for text in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        options.overrides = [*options.overrides, *rest]
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="distrec", description="Distributed training for recommenders.")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(function: object, name: str, summary: str) -> argparse.ArgumentParser:
        command = verbs.add_parser(name, help=summary, description=summary)
        command.set_defaults(command=function)
        return command

    init = add(_init, "init", "print a starter config for a file of interactions")
    init.add_argument("file", metavar="FILE", help="CSV, Parquet or JSON Lines; or a folder or glob of them")
    init.add_argument("--items", metavar="FILE", help="a table of the items' attributes")
    init.add_argument("--users", metavar="FILE", help="a table of the users' attributes")
    init.add_argument("--task", choices=["rating", "ranking", "click"], help="(default: a guess)")

    prepare = add(_prepare, "prepare", "turn raw files into shards, and print their folder")
    train = add(_train, "train", "prepare if needed, train and evaluate; run again to resume")
    tune = add(_tune, "tune", "search for the best settings, and save that model; run again to go on")
    compare = add(_compare, "compare", "train several models and seeds, and test their differences")
    submit = add(_submit, "submit", "run a config on a Ray cluster or on Kubernetes, and follow it")
    submit.add_argument(
        "--verb", choices=["train", "tune", "compare"], default="train", help="(default: train)"
    )
    submit.add_argument("--detach", action="store_true", help="return once it is submitted")
    submit.add_argument("--dry-run", action="store_true", help="only print what would be submitted")
    status = add(_status, "status", "print how a submitted config's job stands")
    logs = add(_logs, "logs", "print a submitted config's log")
    logs.add_argument("--follow", action="store_true", help="until the job ends")
    stop = add(_stop, "stop", "stop a submitted config's job; submit it again to go on")
    with_config = prepare, train, tune, compare, submit, status, logs, stop
    for command in with_config:
        command.add_argument("config", metavar="CONFIG", help="a YAML file")

    recommend = add(
        _recommend, "recommend", "write each user's best new items: user, item, rank, score, source"
    )
    similar = add(_similar, "similar", "write the items most like each item: item, similar, rank, score")
    predict = add(_predict, "predict", "write the given rows, in order, with a prediction for each")
    evaluate = add(_evaluate, "evaluate", "print the run's metrics on other interactions")
    export = add(_export, "export", "write the users' and the items' vectors, for a vector index")
    for command in (recommend, similar, predict, evaluate, export):
        command.add_argument("run", metavar="RUN", help="the folder of a finished run")
    predict.add_argument("rows", metavar="ROWS", help="a file with the user, item and context columns")
    evaluate.add_argument("rows", metavar="FILE", help="interactions, in the form of the run's own")
    evaluate.add_argument("--out", metavar="FILE", help="a JSON file to write them to")
    export.add_argument("--out", metavar="FOLDER", help="(default: RUN/vectors)")
    for command in (recommend, similar, predict):
        command.add_argument("--out", required=True, metavar="FILE", help="a .parquet or .csv file to write")
    for command in (recommend, similar):
        command.add_argument("--k", type=int, default=10, help="items in each list (default: 10)")
    similar.add_argument("--items", metavar="FILE", help="a file with the item column (default: all items)")
    for flag, meaning in _LIST_FILES.items():
        recommend.add_argument(f"--{flag.replace('_', '-')}", metavar="FILE", help=meaning)
    recommend.add_argument("--keep-seen", action="store_true", help="recommend what a user already has, too")

    for command in (init, recommend, similar, predict, evaluate):
        command.add_argument("--encoding", default="utf-8", help="of the text files (default: utf-8)")
    for command in (*with_config, recommend, similar, predict, evaluate, export):
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="changes to the config"
        )
    return parser


def _flags(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names}


def _init(options: argparse.Namespace) -> None:
    from distrec.starter import init

    text = init(options.file, **_flags(options, "items", "users", "task", "encoding"))
    sys.stdout.buffer.write(text.encode())  # YAML is UTF-8, whatever the terminal's encoding is


def _prepare(options: argparse.Namespace) -> None:
    from distrec.api import prepare

    print(prepare(options.config, *options.overrides))


def _train(options: argparse.Namespace) -> None:
    from distrec.api import train
    from distrec.console import print_metrics

    run = train(options.config, *options.overrides)
    print_metrics(run.metrics)
    print(f"The run is in {run.path}; see its report.html")


def _tune(options: argparse.Namespace) -> None:
    from distrec.api import tune
    from distrec.console import print_metrics
    from distrec.tuning.results import as_overrides

    sweep = tune(options.config, *options.overrides)
    print(f"The best of {len(sweep.trials):,} trials: {as_overrides(sweep.values)}")
    print_metrics(sweep.best.metrics)
    print(f"Its run is in {sweep.best.path}; beside that are a report, best.yaml and trials.parquet")


def _compare(options: argparse.Namespace) -> None:
    from distrec.api import compare
    from distrec.console import print_grid

    comparison = compare(options.config, *options.overrides)
    print_grid(comparison.grid)
    picked_on = "validation" if comparison.runs["validation"].null_count < len(comparison.runs) else "test"
    print(f"Test means, with 95% intervals over the seeds. p is against the best on {picked_on}.")
    print(f"Every metric and run is in {comparison.path}, with a report")


def _submit(options: argparse.Namespace) -> int:
    from distrec.submitting import dry_run, submit

    if options.dry_run:
        print(dry_run(options.config, *options.overrides, verb=options.verb), end="")
        return 0
    print(job := submit(options.config, *options.overrides, **_flags(options, "verb", "detach")))
    return job.exit_status


def _status(options: argparse.Namespace) -> int:
    from distrec.submitting import status

    print(job := status(options.config, *options.overrides))
    return job.exit_status


def _logs(options: argparse.Namespace) -> int:
    from distrec.submitting import follow, logs

    if not options.follow:
        print(logs(options.config, *options.overrides), end="")
        return 0
    print(job := follow(options.config, *options.overrides))
    return job.exit_status


def _stop(options: argparse.Namespace) -> None:
    from distrec.submitting import stop

    print(stop(options.config, *options.overrides))


def _recommend(options: argparse.Namespace) -> None:
    from distrec.api import recommend

    flags = _flags(options, "out", "k", "keep_seen", "encoding", *_LIST_FILES)
    print(f"Wrote {recommend(options.run, *options.overrides, **flags):,} recommendations to {options.out}")


def _similar(options: argparse.Namespace) -> None:
    from distrec.api import similar

    count = similar(options.run, *options.overrides, **_flags(options, "out", "k", "items", "encoding"))
    print(f"Wrote {count:,} pairs of items to {options.out}")


def _predict(options: argparse.Namespace) -> None:
    from distrec.api import predict

    count = predict(options.run, options.rows, *options.overrides, **_flags(options, "out", "encoding"))
    print(f"Wrote {count:,} predictions to {options.out}")


def _evaluate(options: argparse.Namespace) -> None:
    from distrec.api import Run
    from distrec.console import print_metrics, progress_display
    from distrec.inference.frames import unwritable_explained
    from distrec.storage import locate, write_text

    with progress_display() as observe:
        run = Run(options.run, options.overrides, options.encoding, observe)
        metrics = run.evaluate(options.rows)
    own = {"the run's test rows": run.metrics["test"]} if run.metrics["test"]["rows"] else {}
    print_metrics({"these rows": metrics, **own})
    if options.out:
        with unwritable_explained(options.out):
            write_text(locate(options.out), json.dumps(metrics, indent=2) + "\n")


def _export(options: argparse.Namespace) -> None:
    from distrec.api import Run
    from distrec.console import progress_display

    with progress_display() as observe:
        export = Run(options.run, options.overrides, observe=observe).export(options.out)
    print(f"Wrote {export.users} and {export.items}")
    if export.metric == "dot":
        print("Search them by inner product: a user's vector times an item's ranks as the model does.")
    else:
        print("This model's score is no inner product. By cosine, they find like users or like items.")
