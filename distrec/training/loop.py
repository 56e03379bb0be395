"""Epochs: train, validate, checkpoint, and stop when validation no longer improves."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NoReturn

import torch

from distrec.config import Config
from distrec.control import Control, Wish
from distrec.data.schema import Part
from distrec.errors import DivergedError, StoppedError
from distrec.evaluation.evaluator import Evaluator
from distrec.evaluation.metrics import Metrics
from distrec.progress import Note, Observer, Stopwatch, Working
from distrec.training.checkpoints import Checkpoint, Checkpoints
from distrec.training.meetings import Meetings
from distrec.training.trainer import Trainer

_RUNAWAY = 10  # times the loss of a model that has learnt nothing. Such a one is past saving


class Loop:
    """A sweep's trial is given a loss `to_beat`. Of its epochs, only a best one beneath that is saved."""

    def __init__(
        self,
        trainer: Trainer,
        evaluator: Evaluator,
        checkpoints: Checkpoints,
        config: Config,
        observe: Observer,
        control: Control,
        stopwatch: Stopwatch,
        to_beat: float | None = None,
    ) -> None:
        self._trainer, self._evaluator, self._checkpoints = trainer, evaluator, checkpoints
        self._config, self._observe, self._control, self._to_beat = config, observe, control, to_beat
        self._name, self._stopwatch = checkpoints.folder.name, stopwatch
        batch_size_limit = {"max_auto_batch_size": trainer.sampler.max_auto_batch_size}
        self._state = self._saved = checkpoints.latest().model_copy(update=batch_size_limit)
        self._saved_at, self._is_running_away = time.monotonic(), False

    def epochs(self) -> Iterator[Checkpoint]:
        """Go on from the latest checkpoint. Yields its state, and then the state after each epoch."""
        self._checkpoints.drop_all_but(self._state)
        if self._state.name:
            self._observe(Note(f"Resuming {self._name} {self._describe(self._state)}"))
            self._trainer.load(self._checkpoints.folder / self._state.name, self._state.step)
        yield self._state
        with closing(self._trainer):
            while not self._state.is_last(self._config.train):
                self._train()
                self._end_epoch(self._validate())
                yield self._state

    def _train(self) -> None:
        """The rest of the epoch. The loss stays on the device between meetings."""
        sampler, communicator = self._trainer.sampler, self._trainer.communicator
        epoch, first = self._state.epoch + 1, self._state.steps_done
        loss = torch.zeros(1, dtype=torch.float64, device=communicator.device)
        earlier_loss, meetings, since = self._state.loss, self._meetings(), time.perf_counter()
        with closing(self._trainer.iterate_epoch(epoch, first)) as steps:
            for done, batch in enumerate(steps, first + 1):
                loss += self._trainer.step(batch)
                if meetings.is_due() or done == sampler.step_count:
                    total = earlier_loss + communicator.all_reduce(loss.to("cpu", copy=True)).item()
                    self._advance(done, total, time.perf_counter() - since)
                    since = time.perf_counter()
                    if self._meet(meetings):
                        since = time.perf_counter()  # saving is not training

    def _advance(self, steps_done: int, loss: float, seconds: float) -> None:
        """`loss` is the epoch's sum so far, and `seconds` have passed since the last call."""
        state, sampler = self._state, self._trainer.sampler
        if not math.isfinite(loss):
            self._diverge(f"the loss is {loss}")
        terms = (steps_done - state.steps_done) * sampler.loss_term_count / sampler.step_count
        self._is_running_away = (loss - state.loss) / terms > _RUNAWAY * self._trainer.loss.untrained_loss
        progress = {"step": self._trainer.tables.step, "steps_done": steps_done}
        self._state = state.model_copy(update=progress | {"loss": loss, "seconds": state.seconds + seconds})
        self._observe(Working(f"{self._name}, epoch {state.epoch + 1}", steps_done, sampler.step_count))

    def _validate(self) -> Metrics:
        meetings = self._meetings()

        def pause() -> None:
            if meetings.is_due():
                self._meet(meetings)

        self._observe(Working(f"{self._name}, epoch {self._state.epoch + 1}: validating"))
        with self._stopwatch.timing("Validating"):
            return self._evaluator.evaluate(self._trainer.search(), Part.VALIDATION, pause)

    def _end_epoch(self, metrics: Metrics) -> None:
        state, headline = self._state, self._config.headline
        if metrics["rows"] and not math.isfinite(metrics[headline]):
            self._diverge(f"the validation {headline} is {metrics[headline]}")
        can_compare = metrics["rows"] and state.best_epoch
        is_best = not can_compare or self._config.loss(metrics) < self._config.loss(state.best_validation)
        epoch, samples = state.epoch + 1, self._trainer.sampler.sample_count
        loss, rate = state.loss / self._trainer.sampler.loss_term_count, samples / state.seconds
        if loss > _RUNAWAY * self._trainer.loss.untrained_loss:
            self._diverge(f"the loss is {loss:.3g}")
        line = {
            "model": self._name,
            "epoch": epoch,
            "loss": loss,
            "samples": samples,
            "seconds": state.seconds,
        }
        self._state = Checkpoint(
            step=state.step,
            history=[*state.history, line | {"validation": metrics}],
            best_epoch=epoch if is_best else state.best_epoch,
            best_name=state.best_name,
            max_auto_batch_size=state.max_auto_batch_size,
        )
        if self._to_beat is None or (is_best and self._config.loss(metrics) < self._to_beat):
            self._save(self._state)
        verdict = (
            f"  validation {headline} {metrics[headline]:.4f}{' *' if is_best else ''}"
            if metrics["rows"]
            else ""
        )
        self._observe(Note(f"{self._name} {epoch:>3}  loss {loss:.4f}  {rate:>9,.0f} samples/s{verdict}"))

    def _meetings(self) -> Meetings:
        def wish() -> Wish:
            is_time = time.monotonic() - self._saved_at >= self._config.train.checkpoint_seconds
            return max(self._control(), Wish.SAVE if is_time else Wish.GO_ON)

        return Meetings(self._trainer.communicator, wish, self._config.train.checkpoint_seconds)

    def _meet(self, meetings: Meetings) -> bool:
        """Do as the workers wish. Returns whether that was to save."""
        wish = meetings.hold()
        if wish == Wish.STOP:
            self._observe(Note("Saving a checkpoint before stopping"))
        if wish != Wish.GO_ON and self._state.step != self._saved.step and not self._is_running_away:
            self._save(self._state)
            self._observe(Note(f"Saved a checkpoint {self._describe(self._state)}"))
        if wish == Wish.STOP:
            raise StoppedError(f"Stopped {self._describe(self._saved)}. Run the same command to go on.")
        return wish == Wish.SAVE

    def _save(self, state: Checkpoint) -> None:
        if not self._trainer.is_finite():
            self._diverge("some weights are not finite")
        with self._stopwatch.timing("Checkpoints"):
            self._state = self._saved = self._checkpoints.save(state, self._trainer.save)
        self._saved_at = time.monotonic()

    def _diverge(self, sign: str) -> NoReturn:
        message = (
            f"Training diverged in epoch {self._state.epoch + 1}: {sign}. Lower train.lr and train.table_lr."
        )
        if self._saved.name:
            message += f" The run will then go on from the checkpoint {self._describe(self._saved)}."
        raise DivergedError(message)

    def _describe(self, state: Checkpoint) -> str:
        if not state.steps_done:
            return f"after epoch {state.epoch}"
        step_count = self._trainer.sampler.step_count
        return f"in epoch {state.epoch + 1}, after step {state.steps_done:,} of {step_count:,}"
