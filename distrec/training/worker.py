"""What each worker runs: from prepared data to a saved model and its metrics."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from distrec.config import Config
from distrec.config.run import MAX_AUTO_BATCH_SIZE
from distrec.control import Control, go_on
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part
from distrec.distributed import Communicator
from distrec.embeddings.checkpoint import save_rows
from distrec.errors import full_disk_explained
from distrec.evaluation.evaluator import Evaluator
from distrec.evaluation.metrics import Metrics
from distrec.models.model import Model, ModelConfig
from distrec.models.registry import build_model, model_config
from distrec.models.solver import Solver
from distrec.progress import Note, Observer, Stopwatch, Working, ignore
from distrec.run_folder import Job, RunFolder
from distrec.storage import Place
from distrec.training.checkpoints import REFIT, Checkpoint, Checkpoints, best_epochs
from distrec.training.finishing import Finisher, Fitted
from distrec.training.loop import Loop
from distrec.training.planning import refuse_unless_solver_fits
from distrec.training.saved_model import open_model
from distrec.training.trainer import Trainer
from distrec.training.warm_start import WarmStart

type History = list[dict[str, Any]]


def run_job(
    job: Job, communicator: Communicator, observe: Observer = ignore, control: Control = go_on
) -> None:
    """Collective. Rank 0 reports progress, and writes `metrics.json` last of all."""
    gpus = [communicator.device] if communicator.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad(), full_disk_explained():
        # A worker may be lost, and all be started again, just after the run has finished.
        if not any(communicator.all_gather(job.run.is_finished)):
            lanes = PartitionedDataset(job.prepared, communicator.rank, communicator.world_size)
            Worker(job, lanes, communicator, observe if communicator.rank == 0 else ignore, control).run()


class Worker:
    """Everything here is collective."""

    def __init__(
        self,
        job: Job,
        lanes: PartitionedDataset,
        communicator: Communicator,
        observe: Observer = ignore,
        control: Control = go_on,
    ) -> None:
        self._job, self._config, self._run = job, job.config, job.run
        self._communicator, self._observe, self._control = communicator, observe, control
        self._options = model_config(job.config.model)
        self._histories: dict[str, History] = {}
        self._refit_epochs: dict[str, int] | None = None
        """By model, once the refit has begun."""
        self._max_auto_batch_size = MAX_AUTO_BATCH_SIZE
        """A resumed run keeps the limit that it started with, in its later stages too."""
        waited = max(0.0, time.time() - job.issued_at)
        self._stopwatch = Stopwatch({"Preparing": job.seconds_preparing, "Starting": waited, "Training": 0})
        self._use(lanes)

    def run(self) -> None:
        if not self._job.refit_on:
            self._finisher.finish(self._fit())
            return
        if isinstance(model := self._build(self._options), Solver):
            validation = self._solve(model).validation
        else:
            validation = self._validation(*self._train(self._options))
        self._refit(validation)

    def trial(self, to_beat: float) -> Iterator[tuple[Checkpoint, bool]]:
        """After each epoch, the state and whether it is the last. The test rows are not touched.

        Unless its loss gets beneath `to_beat`, a short trial writes nothing.
        """
        if isinstance(model := self._build(self._options), Solver):
            self._solve(model)
            yield Checkpoint(history=self._histories[self._options.name], best_epoch=1), True
            return
        _, loop = self._begin(self._options, to_beat)
        for state in loop.epochs():
            if state.best_name:
                self._record(self._options.name, state.history)
            if state.epoch:
                yield state, state.is_last(self._config.train)

    def run_from(self, trial: RunFolder) -> None:
        """Finish this run with the best epoch of a trial of its config."""
        if isinstance(model := self._build(self._options), Solver):
            self.run()
            return
        checkpoints = Checkpoints(replace(self._job, run=trial), self._options.name, self._communicator)
        best, self._histories[self._options.name] = checkpoints.best(), trial.history()
        if self._job.refit_on:
            self._refit(best.best_validation)
            return
        trainer = Trainer(
            self._config, model, self._lanes, self._communicator, ignore, best.max_auto_batch_size
        )
        trainer.load(checkpoints.folder / best.name, best.step)
        self._checkpoints(self._options).save(best, trainer.save)  # for a warm start
        self._record(self._options.name, trial.history())
        self._finisher.finish(self._save(trainer, best))

    def _use(self, lanes: PartitionedDataset) -> None:
        self._lanes, self.evaluator = lanes, Evaluator(self._config, lanes, self._communicator)
        self._finisher = Finisher(
            self._job,
            lanes,
            self.evaluator,
            self._communicator,
            self._stopwatch,
            self._observe,
            self._control,
        )

    def _fit(self) -> Fitted:
        if isinstance(model := self._build(self._options), Solver):
            return self._solve(model)
        return self._save(*self._train(self._options))

    def _refit(self, validation: Metrics) -> None:
        """Start over on all but the test rows. The run reports the `validation` that chose its epochs."""
        assert self._job.refit_on
        self._refit_epochs = best_epochs(chain(*self._histories.values()), self._config)
        self._observe(Note("Training again, on the validation rows too"))
        self._use(
            PartitionedDataset(self._job.refit_on, self._communicator.rank, self._communicator.world_size)
        )
        self._finisher.finish(replace(self._fit(), validation=validation))

    def _stage(self, options: ModelConfig) -> tuple[str, Config]:
        """The name that a model is trained under, and the config that says for how long."""
        if self._refit_epochs is None:
            return options.name, self._config
        fixed = {"epochs": self._refit_epochs.get(options.name, 0), "patience": 0}
        train = self._config.train.model_copy(update=fixed)
        return options.name + REFIT, self._config.model_copy(update={"train": train})

    def _build(self, options: ModelConfig) -> Model:
        return build_model(options, self._lanes.schema, self._config.seed)

    def _save(self, trainer: Trainer, best: Checkpoint) -> Fitted:
        self._finisher.save_model(trainer.final_model(), trainer.save_final_tables)
        validation = self._validation(trainer, best)
        return Fitted(trainer.search(), validation, best.epoch, trainer.plan, str(trainer.precision))

    def _validation(self, trainer: Trainer, best: Checkpoint) -> Metrics:
        return (
            best.best_validation if best.epoch else self.evaluator.evaluate(trainer.search(), Part.VALIDATION)
        )

    def _solve(self, model: Solver) -> Fitted:
        assert self._communicator.world_size == 1, "a solver runs on one worker"
        refuse_unless_solver_fits(self._config, model, self._lanes)
        self._observe(Working(f"Fitting {self._options.name}"))
        started = time.perf_counter()
        tables = model.fit(self._lanes)
        seconds, samples = time.perf_counter() - started, self._lanes.manifest.rows(Part.TRAIN)

        def save_tables(folder: Place) -> None:
            for name, weights in tables.items():
                save_rows(folder / name, {"weights": weights})

        self._finisher.save_model(model, save_tables)
        model.keep()  # the saved arrays are mapped in their place
        search, (name, _) = open_model(self._run.model), self._stage(self._options)
        with self._stopwatch.timing("Validating"):
            validation = self.evaluator.evaluate(search, Part.VALIDATION)
        line = {"model": name, "epoch": 1, "loss": None, "samples": samples, "seconds": seconds}
        self._record(name, [line | {"validation": validation}])
        return Fitted(search, validation)

    def _train(self, options: ModelConfig) -> tuple[Trainer, Checkpoint]:
        """To the end. The trainer is left with the weights of the best epoch, which is returned."""
        (trainer, loop), checkpoints = self._begin(options), self._checkpoints(options)
        for state in loop.epochs():
            self._record(checkpoints.folder.name, state.history)
        if not state.epoch:
            return trainer, checkpoints.save(Checkpoint(step=trainer.tables.step), trainer.save)
        self._observe(Note(f"Keeping epoch {state.best_epoch} of {state.epoch}"))
        if (best := checkpoints.best()).name != state.name:
            trainer.load(checkpoints.folder / best.name, best.step)
        return trainer, best

    def _begin(self, options: ModelConfig, to_beat: float | None = None) -> tuple[Trainer, Loop]:
        """Set a model up to be trained or resumed. Its parents are trained first."""
        checkpoints, parents = self._checkpoints(options), {}
        latest = checkpoints.latest()
        has_begun, is_warm = bool(latest.name), bool(self._config.train.warm_start)
        self._max_auto_batch_size = min(self._max_auto_batch_size, latest.max_auto_batch_size)
        for parent in () if is_warm else options.parents():
            own = self._checkpoints(parent)
            if has_begun:  # it has taken what it needs from them
                self._histories[own.folder.name] = own.latest().history
                continue
            trainer, best = self._train(parent)
            parents[own.folder / best.name] = trainer.final_model()
            del trainer  # its tables must not be held beside the next model's

        with self._stopwatch.timing("Starting"):
            model = self._build(options)
            if parents:
                model.inherit(list(parents.values()))
            warm_start = (
                WarmStart(self._config, model, self._lanes.features) if is_warm and not has_begun else None
            )
            trainer = Trainer(
                self._config, model, self._lanes, self._communicator, self._observe, self._max_auto_batch_size
            )
            for checkpoint, parent_model in parents.items():
                trainer.inherit_tables(checkpoint, [table.name for table in parent_model.tables])
            if warm_start:
                warm_start.carry_over(trainer, self._observe)
        return trainer, Loop(
            trainer,
            self.evaluator,
            checkpoints,
            self._stage(options)[1],
            self._observe,
            self._control,
            self._stopwatch,
            to_beat,
        )

    def _checkpoints(self, options: ModelConfig) -> Checkpoints:
        return Checkpoints(self._job, self._stage(options)[0], self._communicator)

    def _record(self, model_name: str, history: History) -> None:
        self._histories[model_name] = history
        lines = [line for own in self._histories.values() for line in own]
        self._stopwatch.seconds["Training"] = sum(line["seconds"] for line in lines)
        if self._communicator.rank == 0:
            self._run.record(lines)
