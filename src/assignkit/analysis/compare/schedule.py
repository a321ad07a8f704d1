"""Running a plan: time the entries, divide the time budget, print an estimate, and train."""

from collections.abc import Callable, Iterable
from functools import partial
from math import ceil
from statistics import fmean
from time import monotonic

from rich.console import Console

from assignkit.analysis.compare.jobs import (
    TIMED_STEPS,
    count_steps,
    limit_steps,
    run_trial,
    shorten_for_timing,
    time_entry,
)
from assignkit.analysis.compare.study import Study, Timing, Trial, compute_config_key
from assignkit.analysis.compare.worker_pool import Failure, WorkerPool
from assignkit.console import show_progress
from assignkit.data import Dataset
from assignkit.errors import InputError

_TRAINING_FRACTION = 0.9  # of a time budget; the rest covers checkpoints, scoring and timing errors


class Schedule:
    """The runs of a study's plan. `started` is the `time.monotonic()` from which the time budget counts.

    Attributes:
        trials: Each entry's runs, by seed.
        failures: The reason why a run gave no result.
    """

    def __init__(
        self, study: Study, dataset: Dataset, pool: WorkerPool, console: Console, started: float
    ) -> None:
        self._study, self._dataset, self._pool, self._console = study, dataset, pool, console
        self._timings: dict[str, Timing] = {}
        self._timing_failures: dict[str, str] = {}
        plan = study.plan
        if plan.minutes is not None and plan.steps is None:
            self._time_entries(study.configs)
            plan.steps = self._compute_affordable_steps(
                60 * plan.minutes - (monotonic() - started), plan.seeds
            )
        self.trials = {
            name: study.create_trials(
                name, config if plan.steps is None else limit_steps(config, dataset, plan.steps)
            )
            for name, config in study.configs.items()
        }
        self._time_entries(
            name for name, trials in self.trials.items() if not all(t.is_finished for t in trials)
        )
        study.save()
        self.failures = {
            trial: reason
            for name, reason in self._timing_failures.items()
            for trial in self.trials[name]
            if not trial.is_finished
        }

    def _time_entries(self, names: Iterable[str]) -> None:
        names = [name for name in names if name not in self._timings and name not in self._timing_failures]
        configs = {name: shorten_for_timing(self._study.configs[name]) for name in names}
        keys, stored = (
            {name: compute_config_key("", configs[name]) for name in names},
            self._study.plan.timings,
        )
        jobs = {
            keys[name]: partial(time_entry, self._dataset, configs[name])
            for name in names
            if keys[name] not in stored
        }
        if jobs:
            self._console.print("Measuring the step time of each entry.")
        results = dict(self._pool.run_jobs(jobs))
        stored |= {key: result for key, result in results.items() if isinstance(result, Timing)}
        self._timings |= {name: stored[key] for name, key in keys.items() if key in stored}
        failures = {
            name: r.reason for name, key in keys.items() if isinstance(r := results.get(key), Failure)
        }
        if len(failures) == len(self._study.configs):
            raise InputError(next(iter(failures.values())))
        for name, reason in failures.items():
            self._console.print(f"{name} is skipped: {reason}")
        self._timing_failures |= failures

    def _compute_affordable_steps(self, seconds: float, seed_count: int) -> int:
        """Return the steps per run with which all runs end within `seconds`."""
        timings = self._timings.values()
        rounds_per_entry = ceil(len(timings) * seed_count / self._pool.size) / len(timings)
        fixed_seconds = sum(timing.estimate_seconds(0) for timing in timings)
        available_seconds = _TRAINING_FRACTION * seconds / rounds_per_entry - fixed_seconds
        step_count = int(available_seconds / sum(timing.step for timing in timings))
        if step_count < TIMED_STEPS:
            self._console.print(
                "The budget is too small to learn anything. Raise --minutes, or lower --size."
            )
        return max(step_count, TIMED_STEPS)

    def run(self) -> None:
        """Train the unfinished runs, a seed at a time, so that an interruption leaves complete seeds."""
        all_trials = [trial for seed in zip(*self.trials.values(), strict=True) for trial in seed]
        step_counts = {
            trial: count_steps(trial.config, self._dataset)
            for trial in all_trials
            if not trial.is_finished and trial not in self.failures
        }
        if not step_counts:
            return
        seconds = {trial: self._timings[trial.name].estimate_seconds(n) for trial, n in step_counts.items()}
        worker_count = min(self._pool.size, len(step_counts))
        step_range = " to ".join(map(str, sorted({min(step_counts.values()), max(step_counts.values())})))
        runs = "more runs" if any(trial.is_finished for trial in all_trials) else "runs"
        duration = _format_duration(fmean(seconds.values()) * ceil(len(seconds) / worker_count))
        self._console.print(
            f"{len(seconds)} {runs} of {step_range} steps, {worker_count} at a time, will take about {duration}."
        )
        self._train(step_counts, seconds)

    def _train(self, step_counts: dict[Trial, int], seconds: dict[Trial, float]) -> None:
        """Run these trials and print each result. `seconds` has their estimated durations."""
        start_time, done_seconds, total_seconds = monotonic(), 0.0, sum(seconds.values())
        with show_progress(self._console, "Comparing") as on_progress:

            def create_callback(trial: Trial) -> Callable[[int], None] | None:
                def on_step(step: int) -> None:
                    on_progress((done_seconds + seconds[trial] * step / step_counts[trial]) / total_seconds)

                return on_step if self._pool.size == 1 else None

            jobs = {
                trial: partial(run_trial, self._dataset, trial, create_callback(trial)) for trial in seconds
            }
            for done_count, (trial, result) in enumerate(self._pool.run_jobs(jobs), 1):
                done_seconds += seconds[trial]
                on_progress(done_seconds / total_seconds)
                if isinstance(result, Failure):
                    self.failures[trial] = result.reason
                outcome = f"failed: {result.reason}" if isinstance(result, Failure) else f"AP {result:.3f}"
                if done_count < len(jobs):
                    remaining_seconds = (monotonic() - start_time) * (total_seconds / done_seconds - 1)
                    outcome += f" ({_format_duration(remaining_seconds)} left)"
                self._console.print(
                    f"[{done_count}/{len(jobs)}] {trial.name}, seed {trial.config.seed}: {outcome}"
                )


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
