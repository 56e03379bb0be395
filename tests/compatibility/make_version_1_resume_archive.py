"""Generate archives/1-resume-*.tar.xz: interrupted runs of release 0.1.0, with their expected results.

This script works only against commit ab0c002 (release 0.1.0), whose internals it patches. It documents
how the archives were generated. Never regenerate them to make a test pass.

    PYTHONPATH=CHECKOUT_OF_ab0c002 python tests/compatibility/make_version_1_resume_archive.py

One directory tree is split over two archives, to keep each under 400 kB. It contains:

    files/                  generated input data
    prepared/               the shared cache of prepared data
    unfinished/CASE/        a run whose latest checkpoint is in the middle of epoch 2
    finished/CASE/          a finished run, as the base of a warm start
    resume.json             for each unfinished case, the results of the uninterrupted run
    warm_start.json         for each finished case, a warm start's config and results
    fingerprints.json       configs, with the text that was hashed into their fingerprints
    entry_names.json        comparison configs, with the directory names of their entries
"""

import contextlib
import hashlib
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import distrec
from distrec import demo
from distrec.config import load_config
from distrec.models.registry import MODELS, model_class, with_model_defaults
from distrec.models.solver import Solver
from distrec.preprocess import recipe
from distrec.training.checkpoints import Checkpoints
from distrec.tuning.entries import plan_entries

ROOT_PLACEHOLDER = "{ROOT}"
INPUT_MTIME = 1_700_000_000
# With these sizes, some parameters have a multiple of 32 elements, which version 1 stores first.
MODEL_OPTIONS = {"dim": 4, "gmf_dim": 4, "mlp_dim": 4, "width": 4, "memories": 8, "rank": 2}
MODEL_OPTIONS |= {"layers": [8, 4], "bottom": [8], "length": 4, "dropout": 0}
TRAIN_OPTIONS = {"epochs": 3, "patience": 0, "batch_size": 32, "precision": "fp64", "lr": 0.01}
KERNEL_ADAM = {"optimizer": "kernel_adam", "kernel_start": 2, "kernel_width": 4}


def make_config(name, task=None, train=None, **options):
    section = model_class(name).Config
    task = task or section.TASKS[0]
    data = demo.data_section(Path("files")) | {"engine": "duckdb", "cache": "prepared"}
    data["interactions"]["label"] = "liked" if task == "click" else "rating"
    data["split"] = {"method": "last", "validation": 1, "test": 1}
    sizes = {key: value for key, value in MODEL_OPTIONS.items() if key in section.model_fields}
    batch_size = {"batch_size": 4} if name == "sasrec" else {}  # its examples are sequences
    config = {
        "output": "scratch",
        "task": task,
        "data": data,
        "model": {"name": name, **sizes, **options},
        "train": TRAIN_OPTIONS | batch_size | (train or {}),
    }
    return json.loads(json.dumps(config, default=str))


def list_resume_cases():
    """Return the config of each case, and the name of the checkpoint directory to interrupt in."""
    gradient_models = [name for name in MODELS if not issubclass(model_class(name), Solver)]
    pretrained_neumf = make_config("neumf", "ranking", pretrain=True)
    return {name: (make_config(name), name) for name in gradient_models} | {
        "ordinal_ensemble": (make_config("deepfm", members=2, output="ordinal"), "deepfm"),
        "large_ensemble": (make_config("gmf", members=11, dim=1), "gmf"),  # "10" sorts before "2"
        "pretrained_neumf": (pretrained_neumf, "neumf"),
        "pretraining_neumf": (pretrained_neumf, "mlp"),
        "click_history": (make_config("fusion", "click", history=True), "fusion"),
        "click_dlrm_dcn": (make_config("dlrm", "click", interaction="dcn"), "dlrm"),
        "softmax": (make_config("mf", "ranking", {"loss": "softmax"}), "mf"),
        "sampled_softmax": (make_config("mf", "ranking", {"loss": "softmax", "softmax_items": 8}), "mf"),
        "kernel_adam": (
            make_config("neumf", train=KERNEL_ADAM | {"table_optimizer": "kernel_adam"}),
            "neumf",
        ),
        "refit": (make_config("mlp", train={"refit": True, "lr": 0.003}), "mlp"),
    }


def get_results(run):
    return {
        "predictions": run.predict("files/rows.csv")["prediction"].to_pylist(),
        "losses": [
            json.loads(line)["loss"] for line in (run.path / "history.jsonl").read_text().splitlines()
        ],
    }


def train_to_completion(config):
    results = get_results(distrec.train(config, quiet=True))
    shutil.rmtree(config["output"])
    return results


def train_until_interrupted(config, output_directory, stage_name):
    original_save = Checkpoints.save

    def save_then_interrupt(checkpoints, state, write):
        saved = original_save(checkpoints, state, write)
        if checkpoints.folder.name == stage_name and saved.epoch == 1 and saved.steps_done == 2:
            raise KeyboardInterrupt
        return saved

    with mock.patch.object(Checkpoints, "save", save_then_interrupt), contextlib.suppress(KeyboardInterrupt):
        distrec.train(config, f"output={output_directory}", "train.checkpoint_seconds=1e-9", quiet=True)
    assert not Path(output_directory, "metrics.json").exists(), output_directory


def store_unfinished_runs():
    expected = {}
    for case, (config, stage_name) in list_resume_cases().items():
        expected[case] = train_to_completion(config) | {"stage": stage_name}
        train_until_interrupted(config, f"unfinished/{case}", stage_name)
    return expected


def store_warm_start_bases():
    expected = {}
    for case, train in {"adam": {}, "kernel_adam": KERNEL_ADAM}.items():
        distrec.train(make_config("neumf", train=train), f"output=finished/{case}", quiet=True)
        config = make_config("neumf", train=train | {"warm_start": f"finished/{case}", "epochs": 1})
        config["data"]["interactions"]["path"] = "files/new/ratings.csv"
        config["data"]["cache"] = None
        expected[case] = train_to_completion(config) | {"config": config}
    return expected


def record_fingerprints():
    variants = [
        [],
        ["task=ranking", "eval.candidates=files/rows.csv", "data.min_count=2", "data.bad_rows=skip"],
        ["task=click", "data.interactions.label=liked", "data.users=null", "data.items.hash_rows=16"],
        ["data.split={method: given, test: files/new/ratings.csv}", "data.items.title=item"],
        ["data.split={}", "data.time_fields=[weekday, user_day]", "data.interactions.time_unit=s"],
        [
            "data.interactions.separator=,",
            'data.interactions.missing=["it\'s"]',
            "data.users.encoding=cp1252",
        ],
        ["data.filter={keep: {rating: {min: 2}, item: [a, b]}, min_label: 2, min_user_rows: 3}"],
        ["data.filter={drop: {time: {min: '2020-01-01', below: '2021-01-01T00:00:00Z'}}}"],
        ["data={dataset: ml-1m, root: files/ml-1m}"],
        ["train.warm_start=finished/adam", "train.replay=2"],
    ]
    records = []
    for overrides in variants:
        config = make_config("mf")
        resolved = with_model_defaults(load_config(config, overrides))
        with mock.patch.object(recipe, "hashlib", wraps=hashlib) as hashlib_spy:
            assert recipe.Recipe.of(resolved).fingerprint
        hashed_text = hashlib_spy.sha256.call_args.args[0].decode()
        records.append({"config": config, "overrides": overrides, "hashed_text": hashed_text})
    return records


def record_entry_names():
    def prepare(config):
        return distrec.prepare(config, quiet=True), None

    def list_models(task):
        return [name for name in MODELS if task in model_class(name).Config.TASKS]

    space = {"model.dim": [2, 4], "train.lr": {"log": [0.001, 0.1]}, "train.l2": {"range": [0, 1]}}
    filtered = {"cache": "scratch/prepared", "users": None, "filter": {"keep": {"rating": {"min": 2}}}}
    variants = [
        ("rating", {"compare": {"models": list_models("rating")}}),
        ("ranking", {"compare": {"models": list_models("ranking")}}),
        ("rating", {"compare": {"models": ["mf", "als"], "tune": True}, "tune": {"space": space}, "seed": 3}),
        (
            "rating",
            {"compare": {"grid": {"model.dim": [2, 3]}}, "data": make_config("mf")["data"] | filtered},
        ),
    ]
    records = []
    for task, sections in variants:
        config = make_config("mf", task) | sections
        entries = plan_entries(load_config(config), Path("entries"), prepare)
        records.append({"config": config, "names": [entry.folder.name for entry in entries]})
    shutil.rmtree("scratch")
    return records


def write_input_files():
    demo.generate(Path("files"), users=20, items=16, per_user=8)
    demo.generate(Path("files/new"), users=22, items=18, per_user=6, seed=1)
    Path("files/rows.csv").write_text("user,item\n1,film-0\n2,film-7\n20,film-15\n999,film-1\n3,new\n")
    Path("files/ml-1m").mkdir()
    for name in ("ratings", "users", "movies"):  # only their names, sizes and times are read
        Path(f"files/ml-1m/{name}.dat").write_text("1\n")


def reset_modification_times():
    """Use whole seconds, which a tar file stores exactly."""
    for path in Path().rglob("*"):
        os.utime(path, (INPUT_MTIME, INPUT_MTIME))


def remove_local_paths():
    for path in Path().rglob("*"):
        if path.name in ("distrec.log", "report.html"):
            path.write_text("")
        elif path.suffix in (".json", ".yaml"):
            path.write_text(path.read_text().replace(str(Path.cwd()), ROOT_PLACEHOLDER))
        assert path.is_dir() or str(Path.cwd()).encode() not in path.read_bytes(), path


def remove_owner(member):
    member.uname = member.gname = ""
    return member


def main():
    archive_directory = Path(__file__).resolve().parent / "archives"
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_input_files()
        reset_modification_times()
        Path("resume.json").write_text(json.dumps(store_unfinished_runs()))
        Path("warm_start.json").write_text(json.dumps(store_warm_start_bases()))
        Path("entry_names.json").write_text(json.dumps(record_entry_names()))
        reset_modification_times()
        Path("fingerprints.json").write_text(json.dumps(record_fingerprints()))
        remove_local_paths()
        reset_modification_times()
        with tarfile.open(archive_directory / "1-resume-models.tar.xz", "x:xz") as archive:
            for name in MODELS:
                if Path("unfinished", name).exists():
                    archive.add(f"./unfinished/{name}", filter=remove_owner)
                    shutil.rmtree(f"unfinished/{name}")
        with tarfile.open(archive_directory / "1-resume-base.tar.xz", "x:xz") as archive:
            archive.add(".", filter=remove_owner)


if __name__ == "__main__":
    main()
