"""From a fitted model to a finished run: the saved model, the test metrics and the report."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from distrec.control import Control, Wish
from distrec.data import layout
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part
from distrec.distributed import Communicator
from distrec.errors import StoppedError
from distrec.evaluation.evaluator import Evaluator
from distrec.evaluation.metrics import Metrics
from distrec.evaluation.recommender import Recommender
from distrec.evaluation.top_k import CatalogueSearch
from distrec.models.model import Model
from distrec.progress import Observer, Stopwatch, Working
from distrec.report.findings import Findings, PlacedField
from distrec.report.pages import write_run_report
from distrec.run_folder import Job
from distrec.storage import Place, copy_file, remove
from distrec.training.meetings import Meetings
from distrec.training.samples import MOST_ITEMS, sample_lists
from distrec.training.saved_model import TABLES, save_all_but_tables


@dataclass(frozen=True)
class Fitted:
    search: CatalogueSearch
    validation: Metrics
    best_epoch: int = 0
    plan: list[PlacedField] = field(default_factory=list)
    precision: str = ""


@dataclass(frozen=True)
class Finisher:
    """Everything here is collective."""

    job: Job
    lanes: PartitionedDataset
    evaluator: Evaluator
    communicator: Communicator
    stopwatch: Stopwatch
    observe: Observer
    control: Control

    def save_model(self, model: Model, save_tables: Callable[[Place], None]) -> None:
        """The folder counts only once `metrics.json` is beside it."""
        self.observe(Working("Saving the model"))
        folder, is_leader = self.job.run.model, self.communicator.rank == 0
        with self.stopwatch.timing("Saving the model"):
            popularity = self.evaluator.popularity if self._can_recommend else None
            if is_leader:
                self.job.owner.check()
                remove(folder)
            self.communicator.barrier()
            save_tables(folder / TABLES)
            if is_leader:
                save_all_but_tables(folder, self.job.config, model, self.lanes.features, popularity)
            self.communicator.barrier()

    def finish(self, fitted: Fitted) -> None:
        meetings, evaluator, run = Meetings(self.communicator, self.control), self.evaluator, self.job.run

        def pause() -> None:
            if meetings.is_due() and meetings.hold() == Wish.STOP:
                raise StoppedError("Stopped after the last epoch. Run the same command to finish.")

        self.observe(Working("Scoring the test rows"))
        with self.stopwatch.timing("Testing"):
            baseline = evaluator.evaluate(
                None, Part.TEST if self.lanes.manifest.rows(Part.TEST) else Part.VALIDATION, pause
            )
            metrics = {
                "validation": fitted.validation,
                "test": evaluator.evaluate(fitted.search, Part.TEST, pause),
            }
            samples = (
                sample_lists(Recommender(fitted.search, evaluator.popularity), self.lanes)
                if self._can_recommend
                else []
            )
        if self.communicator.rank:
            return
        self.job.owner.check()
        Findings(
            headline=self.job.config.headline,
            metrics=metrics,
            baseline=baseline,
            best_epoch=fitted.best_epoch,
            workers=self.communicator.world_size,
            hardware=self._hardware() + (f", in {fitted.precision}" if fitted.precision else ""),
            plan=fitted.plan,
            seconds=self.stopwatch.seconds,
            samples=samples,
            sampled_among=MOST_ITEMS if self.lanes.schema.catalogue > MOST_ITEMS else None,
        ).save(run.path)
        if (bad_rows := self.job.prepared / layout.BAD_ROWS).exists():
            copy_file(bad_rows, run.path / layout.BAD_ROWS)
        write_run_report(run, self.job.config)
        run.finish(metrics)

    @property
    def _can_recommend(self) -> bool:
        return self.lanes.schema.has("user", "item")

    def _hardware(self) -> str:
        if (device := self.communicator.device).type == "cuda":
            return torch.cuda.get_device_name(device)
        return f"{torch.get_num_threads()} CPU thread{'s' if torch.get_num_threads() > 1 else ''}"
