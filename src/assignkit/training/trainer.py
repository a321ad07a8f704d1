"""The training loop: steps, evaluations and checkpoints, until the budget is used up."""

import shlex
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from time import monotonic
from typing import Any

import msgspec
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from rich.console import Console
from torch import distributed

from assignkit.console import show_progress
from assignkit.data import Dataset
from assignkit.data.loader import Batch, TrainingBatches
from assignkit.engine.metrics import coco_metrics
from assignkit.errors import InputError
from assignkit.evaluation.error_analysis import compute_best_f1
from assignkit.evaluation.results import Results
from assignkit.inference.limits import DEFAULT_MIN_SCORE, compute_max_detections
from assignkit.runs.device import select_worker_count
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunDirectory
from assignkit.training import train_metrics
from assignkit.training.plots import plot_history
from assignkit.training.signals import create_stop_exception, defer_stop_signals
from assignkit.training.tensorboard import EventWriter
from assignkit.training.trackers import Trackers
from assignkit.training.train_state import Budget, TrainState
from assignkit.training.train_step import TrainStep
from assignkit.training.validation import Validator

MAX_CONSECUTIVE_SKIPPED_STEPS = 25  # more than the float16 loss scale needs to fall from its initial value
_MAX_CHECKPOINT_INTERVAL = 600  # seconds, within a long epoch
_MIN_CHECKPOINT_INTERVAL = 60  # seconds, at the end of an epoch that is not evaluated
# Seconds, at the end of an evaluated epoch with graph replay, where an epoch may take less time than a checkpoint.
_MIN_GRAPH_CHECKPOINT_INTERVAL = 10
_MAX_PENDING_STEPS = 2  # replayed steps by which the device may lag behind the CPU
_MIN_STATISTICS_INTERVAL = 8  # steps
_MAX_STATISTICS_PER_EPOCH = 100


class Trainer:
    """Trains `run` on `dataset`, writes into `directory`, and resumes from its checkpoint if there is one."""

    def __init__(
        self,
        run: Run,
        dataset: Dataset,
        directory: RunDirectory,
        accelerator: Accelerator,
        console: Console,
        start_time: float,
        on_step: Callable[[int], None] | None = None,
        on_detections: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        self._on_step, self._on_detections = on_step, on_detections
        config = run.config
        self._dataset, self._directory = dataset, directory
        self._accelerator, self._console = accelerator, console
        self.train_step = TrainStep(config, run.model, run.loss, accelerator, console.print)
        self._ema_run = replace(run, model=self.train_step.ema.model)
        # A collective on the GPU would make the CPU wait for each replayed step.
        self._cpu_group = distributed.new_group(backend="gloo") if accelerator.num_processes > 1 else None
        self._worker_count = select_worker_count(config.workers, accelerator.device)
        self._batches = TrainingBatches(
            dataset.split("train"),
            config.augment,
            size=config.size,
            max_size=config.max_size,
            batch_size=config.batch_size,
            seed=config.seed,
            cache_bytes=config.cache_mb << 20,
            device=accelerator.device,
            pixel_format=run.metadata.pixel_format,
            rank=accelerator.process_index,
            processes=accelerator.num_processes,
        )
        split = dataset.split("val")
        shard = split.take(np.arange(accelerator.process_index, len(split), accelerator.num_processes))
        self._validator = Validator(shard, compute_max_detections(split), cache_bytes=config.cache_mb << 20)
        self._steps_per_epoch = self._batches.steps_per_epoch
        self._pending: deque[tuple[int, train_metrics.StepResult]] = deque()
        # A copy of the best epoch's weights, kept until the next checkpoint if that epoch did not save a checkpoint.
        self._best_weights: dict[str, torch.Tensor] | None = None
        self.state = (
            directory.read_checkpoint(self._load_checkpoint)
            if directory.checkpoint.exists()
            else TrainState()
        )
        self.budget = Budget(config, self.state, self._steps_per_epoch, len(dataset.split("val")), start_time)
        self._last_save_time = monotonic()
        self._statistics_interval = max(
            _MIN_STATISTICS_INTERVAL, self._steps_per_epoch // _MAX_STATISTICS_PER_EPOCH
        )
        self._local_metric_sums: train_metrics.MetricSums = {}  # of this process, since the last checkpoint
        self._event_writer = EventWriter(directory.tensorboard)
        self._trackers = Trackers(config, directory.path, self.state.tracker_run_ids, console.print)
        self._tracked_row_count = len(self.state.history)

    def fit(self) -> None:
        """Train until the budget is used up.

        Raises:
            KeyboardInterrupt: On Ctrl-C, after the step is finished and a checkpoint is saved.
            SystemExit: Likewise on SIGTERM.
        """
        with closing(self._trackers):
            if self._accelerator.is_main_process:
                self._trackers.start()
            self._run_epochs()
        if self.budget.should_stop_early():
            self._console.print(
                f"Stopped early: no higher AP in {self._ema_run.config.early_stopping} validations."
            )
        if self._accelerator.is_main_process:
            plot_history(self.state.history, self._ema_run.config.method, self._directory.plot)

    def _run_epochs(self) -> None:
        state = self.state
        if state.history:  # The previous session may have ended between its checkpoint and the other files.
            self._write_artifacts()
        if self._has_unlogged_steps() and state.step % self._steps_per_epoch == 0:
            (should_evaluate,) = self._all_reduce_max(
                self.budget.is_evaluation_due() or self.budget.compute_progress(state.step) == 1
            )
            self._end_epoch(should_evaluate=bool(should_evaluate))
        batches = self._batches.iterate_batches(state.step, self.budget.compute_progress, self._worker_count)
        (progress,) = self._all_reduce_max(self.budget.compute_progress(state.step))
        state.setup_seconds = state.setup_seconds or self.budget.elapsed_seconds
        with (
            defer_stop_signals() as signals,
            closing(batches),
            show_progress(self._console, "Training", progress) as set_progress,
        ):
            while progress < 1 and not self.budget.should_stop_early():
                request_time = monotonic()
                batch = next(batches)
                state.data_wait_seconds += monotonic() - request_time
                self._run_step(batch, progress)
                if self._on_step is not None:
                    self._on_step(state.step)
                progress, should_evaluate, unsaved_seconds, stop_signal = self._all_reduce_max(
                    self.budget.compute_progress(state.step),
                    self.budget.is_evaluation_due(),
                    monotonic() - self._last_save_time,
                    max(signals, default=0),
                )
                set_progress(progress)
                if progress == 1 or state.step % self._steps_per_epoch == 0:
                    evaluated_interval = (
                        0 if self.train_step.graph_runner is None else _MIN_GRAPH_CHECKPOINT_INTERVAL
                    )
                    is_due = unsaved_seconds >= (
                        evaluated_interval if should_evaluate else _MIN_CHECKPOINT_INTERVAL
                    )
                    is_last = progress == 1
                    self._end_epoch(
                        should_evaluate=bool(should_evaluate) or is_last,
                        should_save=bool(stop_signal) or is_due or is_last,
                    )
                elif stop_signal or unsaved_seconds > _MAX_CHECKPOINT_INTERVAL:
                    self._save_checkpoint()
                if stop_signal and progress < 1:
                    quoted_path = shlex.quote(str(self._directory.path))
                    self._console.print(f"Saved. To continue, add --out {quoted_path} --resume.")
                    raise create_stop_exception(int(stop_signal))
        if self._has_unlogged_steps() or not state.best_row:  # resumed with a budget that was already used up
            self._end_epoch(should_evaluate=True)

    def _has_unlogged_steps(self) -> bool:
        """Return whether there are steps after the last row of the history."""
        return self.state.step > (self.state.history[-1]["step"] if self.state.history else 0)

    def _all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum of each value over all processes, whose clocks and signals differ."""
        if not isinstance(self._cpu_group, distributed.ProcessGroup):
            return list(values)
        maxima = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(maxima, distributed.ReduceOp.MAX, self._cpu_group)
        return maxima.tolist()

    def _run_step(self, batch: Batch, progress: float) -> None:
        state, accelerator = self.state, self._accelerator
        # Seeding each step keeps the generator state out of the checkpoint.
        torch.manual_seed(hash((self._ema_run.config.seed, state.step, accelerator.process_index)))
        with_statistics = state.step % self._steps_per_epoch % self._statistics_interval == 0
        result = self.train_step.run(batch, state.step, progress, with_statistics=with_statistics)
        state.step += 1
        self._pending.append((state.step, result))
        self._read_results(0 if self.train_step.graph_runner is None else _MAX_PENDING_STEPS)

    def _read_results(self, max_pending: int = 0) -> None:
        """Wait for all but the last `max_pending` steps, and add their metrics to the state."""
        state = self.state
        while len(self._pending) > max_pending:
            step, result = self._pending.popleft()
            if (step_metrics := result.read()) is None:
                state.skipped_steps += 1
                state.consecutive_skipped_steps += 1
                self._console.print(f"Skipped step {step}: its loss or gradient is not finite.")
                if state.consecutive_skipped_steps >= MAX_CONSECUTIVE_SKIPPED_STEPS:
                    raise InputError(
                        f"Training stopped: the loss or the gradient was not finite in "
                        f"{state.consecutive_skipped_steps} consecutive steps. Try a lower optim.lr, or precision=fp32."
                    )
            else:
                state.consecutive_skipped_steps = 0
                state.loss_step_count += 1
                for name, value in step_metrics.losses.items():
                    state.loss_sums[name] = state.loss_sums.get(name, 0.0) + value
                train_metrics.accumulate_metrics(self._local_metric_sums, step_metrics.metric_sums)

    def _end_epoch(self, *, should_evaluate: bool, should_save: bool = True) -> None:
        state = self.state
        self._read_results()
        is_first_evaluation = should_evaluate and not state.best_row
        if is_first_evaluation:  # An unreadable validation image must not lose the steps so far.
            self._save_checkpoint()
        means = {f"loss.{name}": total / state.loss_step_count for name, total in state.loss_sums.items()}
        row = {
            "epoch": state.step / self._steps_per_epoch,
            "step": state.step,
            "seconds": self.budget.elapsed_seconds,
        }
        row |= {"loss": sum(means.values()), **means} if means else {}
        self._gather_metric_sums()
        metrics = train_metrics.reduce_metrics(state.metric_sums)
        state.loss_sums, state.loss_step_count, state.metric_sums = {}, 0, {}
        row |= (self._evaluate() if should_evaluate else {}) | metrics
        if should_evaluate and row["ap"] >= state.best_row.get("ap", 0.0):
            state.best_row = row
        state.history.append(row)
        if should_save or is_first_evaluation or self.budget.should_stop_early():
            self._save_checkpoint()
        elif state.best_row is row:
            self._best_weights = {
                name: x.clone() for name, x in self._ema_run.create_module_dict().state_dict().items()
            }
        self._console.print(train_metrics.format_epoch(row))

    def _gather_metric_sums(self) -> None:
        for part in gather_object([self._local_metric_sums]):
            train_metrics.accumulate_metrics(self.state.metric_sums, part)
        self._local_metric_sums = {}

    def _evaluate(self) -> dict[str, float]:
        start_time = monotonic()
        # Each process has its own BatchNorm statistics. Those of rank 0 are evaluated and saved.
        broadcast(list(self._ema_run.model.buffers()))
        split = self._dataset.split("val")
        results = Results.cat(gather_object([self._validator.detect(self._ema_run)]))
        scores = coco_metrics(self._dataset, split, results)
        if self._on_detections is not None:
            self._on_detections(results.rows)
        best_f1 = compute_best_f1(replace(split, objects=split.truth), results.rows)
        self.state.evaluation_seconds.append(monotonic() - start_time)
        return scores.headline | {"min_score": best_f1.threshold if best_f1.recall else DEFAULT_MIN_SCORE}

    def _write_artifacts(self) -> None:
        """Write the weights and the metrics. Call it after the checkpoint is saved, so that they are never newer."""
        state = self.state
        if self._accelerator.is_main_process:
            if state.best_row.get("step") == state.step:
                self._directory.write_weights(self._ema_run.create_module_dict().state_dict())
            elif self._best_weights is not None:
                self._directory.write_weights(self._best_weights)
            metadata, min_score = self._ema_run.metadata, state.best_row.get("min_score")
            if metadata.min_score is not None and min_score is not None:  # An older run keeps the default.
                self._directory.write_metadata(msgspec.structs.replace(metadata, min_score=min_score))
            self._directory.write_metrics(state.history)
            self._event_writer.write(state.history)
            self._trackers.log(state.history[self._tracked_row_count :])
            self._tracked_row_count = len(state.history)
        self._best_weights = None

    def _save_checkpoint(self) -> None:
        self._read_results()
        self._gather_metric_sums()
        self.state.seconds, self._last_save_time = self.budget.elapsed_seconds, monotonic()
        if self._accelerator.is_main_process:
            checkpoint = {"state": msgspec.to_builtins(self.state), **self.train_step.state_dict()}
            # A kill before `_write_artifacts` must not lose the best weights.
            if self._best_weights is not None:
                checkpoint["best_weights"] = self._best_weights
            self._directory.write_checkpoint(checkpoint)
        if self.state.history:
            self._write_artifacts()

    def _load_checkpoint(self, checkpoint: dict[str, Any]) -> TrainState:
        self.train_step.load_state_dict(checkpoint)
        self._best_weights = checkpoint.get("best_weights")
        return msgspec.convert(checkpoint["state"], TrainState)
