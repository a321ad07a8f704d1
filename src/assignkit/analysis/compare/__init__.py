"""`compare`: train several entries identically on paired seeds, and rank them with confidence intervals."""

from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any, Literal

from assignkit.analysis.compare.configs import list_entries, resolve_entries
from assignkit.analysis.compare.metrics import RunScorer
from assignkit.analysis.compare.report import write_report
from assignkit.analysis.compare.results import Comparison, rank_entries
from assignkit.analysis.compare.schedule import Schedule
from assignkit.analysis.compare.study import PLAN_FILE_NAME, Study
from assignkit.analysis.compare.worker_pool import WorkerPool, count_workers
from assignkit.analysis.experiment_spec import YOLO_PREFIX, Methods, flatten_settings
from assignkit.analysis.html_report import resolve_report_path
from assignkit.console import create_console
from assignkit.data import Dataset
from assignkit.data.readers import ensure_dataset
from assignkit.errors import InputError, report_out_of_memory
from assignkit.runs.device import select_device
from assignkit.runs.output_directory import lock_output_directory
from assignkit.runs.settings import merge_settings


@report_out_of_memory("batch_size", "size", "jobs")
def compare(
    data: str | Path | Dataset,
    methods: Methods | None = None,
    out: str | Path | None = None,
    *,
    ablation: str | None = None,
    seeds: int | None = None,
    minutes: float | None = None,
    jobs: int | Literal["auto"] | None = None,
    resume: bool = False,
    config: str | Path | None = None,
    quiet: bool = False,
    started: float | None = None,
    prepare: Callable[[], None] | None = None,
    **settings: Any,
) -> Comparison:
    """Train each entry with the same model, data order and number of steps, and rank them on the val split.

    Args:
        data: A dataset, or its directory or annotation file.
        methods: Entries such as "atss", "autoassign:prior=fixed", "maxiou+swn" or "fcos+size=640"; or a
            mapping from your own names to such entries, or to settings.
        out: A new directory, or an earlier comparison's directory, whose finished runs are not repeated. None: the
            first unused runs/compare-N.
        ablation: Add the entries of a paper's ablation table.
        seeds: The runs per entry, on consecutive seeds from `seed`. Default: 3, or as many as `out` has.
        minutes: The time budget for all runs together, from which their number of steps is chosen.
        jobs: Parallel runs, each in its own process. None: one per GPU. "auto": up to four per GPU.
        resume: If no entries are given, take them and their settings from `out`.
        config: A YAML file of settings, such as a run's config.yaml.
        quiet: Print nothing.
        started: The `time.monotonic()` from which the time budget counts. None: now.
        prepare: With several jobs, each process calls this first. Register your own methods in it.
        settings: As for `train`, shared by all entries. If `model` is an Ultralytics `.pt` or `.yaml` file, its
            trainer runs, with any further arguments in `yolo`.

    Returns:
        Each entry's metrics with confidence intervals, the verdict, and the path of the HTML report.
    """
    started = monotonic() if started is None else started
    for name, value in {"seeds": seeds, "minutes": minutes, "jobs": None if jobs == "auto" else jobs}.items():
        if value is not None and (isinstance(value, str) or not 0 < value <= 1e6):
            raise InputError(f"{name} must be positive and at most a million, got {value}.")
    shared, run_minutes = _merge_shared_settings(config, flatten_settings(settings))
    has_plan = out is not None and Path(out, PLAN_FILE_NAME).is_file()
    if resume and not has_plan:
        raise InputError("To resume, name the directory of an earlier comparison with --out.")
    with lock_output_directory(out, "compare", resume=has_plan) as directory:
        study, console = Study(directory), create_console(quiet=quiet)
        page = resolve_report_path(directory / "compare.html", "compare")
        study.plan.seeds = seeds or study.plan.seeds
        entries = list_entries(methods, ablation) if methods or ablation or not resume else None
        if entries is None and (shared or minutes):
            raise InputError("To change the settings of a comparison, give its entries again with --methods.")
        configs, notes = study.configs, list[str]()
        if entries is not None:  # Invalid entries raise before the data is read.
            minutes = minutes or (run_minutes and run_minutes * len(entries) * study.plan.seeds)
            configs, _ = resolve_entries(entries, shared, None, has_time_budget=minutes is not None)

        first = next(iter(configs.values()))
        if any(entry.oriented != first.oriented for entry in configs.values()):
            raise InputError(
                "The AP of oriented boxes and that of upright boxes cannot be compared. Use one kind."
            )
        device = select_device(first.device)
        dataset = ensure_dataset(data, seed=first.seed, oriented=first.oriented)
        if entries is not None:
            split = dataset.split("train")
            configs, notes = resolve_entries(entries, shared, split, has_time_budget=minutes is not None)
            study.set_entries(configs, minutes)
        for note in (*dataset.notes, *notes):
            console.print(note)
        study.bind_dataset(dataset)
        with WorkerPool(device, count_workers(device, jobs), prepare) as pool:
            schedule = Schedule(study, dataset, pool, console, started)
            try:
                schedule.run()
            except KeyboardInterrupt:
                console.print(f"Saved. To continue, add --out {study.path} --resume.")
                raise

        scorer = RunScorer(dataset, next(iter(configs.values())))
        comparison = _collect_results(schedule, dataset, scorer, page)
        write_report(comparison, dataset, scorer)
        return comparison


def _merge_shared_settings(
    file: str | Path | None, settings: dict[str, Any]
) -> tuple[dict[str, Any], float | None]:
    """Return the settings of all entries, and any minutes per run. The method and eval_every of `file` are dropped."""
    yolo = {key: value for key, value in settings.items() if key.startswith(YOLO_PREFIX)}
    shared = merge_settings(file, {key: value for key, value in settings.items() if key not in yolo}) | yolo
    run_minutes = shared.get("minutes")
    for key in {"method", "eval_every", "minutes"} - settings.keys():
        shared.pop(key, None)
    return shared, run_minutes


def _collect_results(schedule: Schedule, dataset: Dataset, scorer: RunScorer, page: Path) -> Comparison:
    failed: dict[str, dict[int, str]] = {}
    for trial, reason in schedule.failures.items():
        failed.setdefault(trial.name, {})[trial.config.seed] = reason
    if not any(trial.is_finished for trials in schedule.trials.values() for trial in trials):
        raise InputError(f"Every run failed. The first: {next(iter(schedule.failures.values()))}")
    return Comparison(
        methods=rank_entries(dataset, schedule.trials, scorer),
        failed=failed,
        page=page,
        split=dataset.split("val"),
        trials=schedule.trials,
    )
