"""Prepare, train and evaluate, in order."""

import importlib.util
import time
from contextlib import suppress
from pathlib import Path

import torch

from distrec.cluster.crowding import giving_way
from distrec.cluster.launch import run_on_ray
from distrec.cluster.messages import Mission
from distrec.cluster.process import keep_freed_memory
from distrec.config import ClusterConfig, Config
from distrec.control import Control, Signals, go_on
from distrec.data.dataset import PartitionedDataset
from distrec.data.layout import BAD_ROWS, Manifest
from distrec.data.summary import Summary
from distrec.distributed import SingleProcess
from distrec.distributed.gpu import validate_gpu
from distrec.errors import DistrecError, DivergedError, InputError
from distrec.models.registry import build_model, model_config, with_model_defaults
from distrec.models.solver import Solver
from distrec.preprocess.prepare import prepare_data
from distrec.preprocess.recipe import Recipe
from distrec.progress import Note, Observer
from distrec.run_folder import Job, RunFolder
from distrec.storage import Place, locate, remove, storage_errors_explained
from distrec.training.planning import refuse_unless_it_fits
from distrec.training.worker import run_job


@storage_errors_explained()
def prepare(config: Config, observe: Observer) -> Place:
    config = with_model_defaults(config)
    recipe, run = Recipe.of(config), RunFolder(locate(config.output))
    with run.locked(observe) as log:
        prepared = prepare_data(recipe, config.data, cache_of(config, run), log, observe)
        if whole := recipe.for_refit(config):
            prepare_data(whole, config.data, cache_of(config, run), log, observe)
    observe(Note(summary(PartitionedDataset(prepared, world_size=config.cluster.workers))))
    return prepared


@storage_errors_explained()
def train(config: Config, observe: Observer) -> RunFolder:
    """Start the run, resume it, or find it finished."""
    config = with_model_defaults(config)
    refuse_what_this_machine_lacks(config.cluster)
    recipe, run = Recipe.of(config), RunFolder(locate(config.output))
    cache = cache_of(config, run)
    with Signals() as signals, run.locked(observe) as log:
        identity = run.claim(config, recipe.fingerprint, recipe.changes_since)
        if run.is_finished:
            observe(Note(f"{run.path} is already finished"))
            return run
        prepared, started = cache / identity.data, time.perf_counter()
        if identity.data == recipe.fingerprint or not Manifest.is_in(prepared):
            prepared = prepare_data(recipe, config.data, cache, log, observe)
        run.amend(data=prepared.name, inputs=Manifest.load(prepared).inputs)
        whole = recipe.for_refit(config)
        refit_on = prepare_data(whole, config.data, cache, log, observe) if whole else None
        try:
            job = Job(
                config, prepared, run, identity.owner_of(run.path), refit_on, time.perf_counter() - started
            )
            _run(job, log, observe, signals)
        except DivergedError:
            run.amend(diverged=True)
            raise
    return run


def refuse_what_this_machine_lacks(cluster: ClusterConfig) -> None:
    if cluster.kubernetes or cluster.has_jobs_api:
        key = "cluster.kubernetes" if cluster.kubernetes else "cluster.address"
        raise InputError(f"{key} is for distrec submit. To run from here, add {key}=null.")
    if cluster.address:
        return
    if cluster.gpus:
        validate_gpu()
        gpu_count = torch.cuda.device_count()
        if gpu_count < cluster.workers:
            raise InputError(
                f"cluster.gpus: {cluster.workers} workers need a GPU each, and this machine has {gpu_count}."
            )
    if cluster.backend == "horovod" and not importlib.util.find_spec("horovod"):
        raise InputError("cluster.backend: Horovod is not installed. Run make horovod, or use torch.")


def cache_of(config: Config, run: RunFolder) -> Place:
    return locate(config.data.cache) if config.data.cache else run.prepared


def summary(lanes: PartitionedDataset) -> str:
    data = Summary.load(lanes.features.folder)
    skipped = f"\n  The {data.bad_rows:,} bad rows of all the files are in {lanes.folder / BAD_ROWS}"
    return data.describe() + (skipped if data.bad_rows else "")


def _run(job: Job, log: Path, observe: Observer, signals: Signals) -> None:
    cluster = job.config.cluster
    lanes = PartitionedDataset(job.prepared, world_size=cluster.workers)
    observe(Note(summary(lanes)))
    model = build_model(model_config(job.config.model), lanes.schema)
    if isinstance(model, Solver):
        if cluster.gpus:
            observe(Note(f"{job.config.model['name']} is a solver, and solvers are fitted on the CPU"))
        _run_here(job, ClusterConfig(cpus=cluster.cpus), observe, go_on)
        return
    refuse_unless_it_fits(job.config, model)
    signals.defer()
    if cluster.uses_ray:
        _run_on_workers(job, log, observe, signals.wish)
    else:
        _run_here(job, cluster, observe, signals.wish)


def _run_on_workers(job: Job, log: Path, observe: Observer, control: Control) -> None:
    mission = Mission(job.config.cluster, "distrec.cluster.ray_train:train_on_workers", job)
    try:
        run_on_ray(mission, log, observe, control)
    finally:
        with suppress(OSError):
            remove(job.run.ray_storage)
    if not job.run.is_finished:
        raise DistrecError(f"Ray Train ended before the run did: see {log}. Run the same command to go on.")


def _run_here(job: Job, cluster: ClusterConfig, observe: Observer, control: Control) -> None:
    keep_freed_memory()
    callers_threads = torch.get_num_threads()
    torch.set_num_threads(cluster.cpus or callers_threads)
    try:
        device = torch.device("cuda", torch.cuda.current_device()) if cluster.gpus else "cpu"
        with giving_way():
            run_job(job, SingleProcess(device), observe, control)
    finally:
        torch.set_num_threads(callers_threads)
