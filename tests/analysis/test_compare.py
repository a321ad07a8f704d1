import json
import multiprocessing
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

import assignkit as ak
from assignkit.analysis.compare import jobs, schedule, worker_pool
from assignkit.analysis.compare.ablations import ABLATIONS
from assignkit.analysis.compare.configs import resolve_entries
from assignkit.analysis.compare.worker_pool import WorkerPool, count_workers
from assignkit.analysis.experiment_spec import read_entries
from assignkit.cli import main
from tests.analysis.datasets import MARKUP, QUIET_SETTINGS, write_annotations
from tests.forks import FORK_CONTEXT
from tests.small_datasets import edit_json
from tests.tiny import TINY, flags

ENTRIES = {"fcos": "fcos", MARKUP: "fcos", "degraded": "fcos:radius=0.01,min_positives=0"}
SETTINGS = QUIET_SETTINGS | {"steps": 64, "optim.warmup_steps": 4, "augment.mosaic": 0}
SETTINGS |= {"network.strides": [8], "network.depth": 1}


@pytest.fixture(scope="module")
def compared(blocks, tmp_path_factory):
    return ak.compare(blocks, ENTRIES, tmp_path_factory.mktemp("compare"), seeds=2, **SETTINGS)


def test_a_method_equals_itself_and_beats_its_degraded_variant(compared):
    against = compared.methods["fcos"].against
    assert (against[MARKUP].mean, against[MARKUP].detectable) == (0, False)
    assert against["degraded"].detectable and list(compared.methods)[-1] == "degraded"
    assert (
        compared.verdict == f"fcos is better than degraded. It shows no detectable difference from {MARKUP}."
    )
    assert len(set(compared.methods["fcos"].overall["ap"].values)) == 2


def test_metrics_equal_those_of_evaluate(compared, blocks):
    entry = compared.methods["fcos"]
    scores = ak.evaluate(entry.runs[1], blocks, quiet=True)
    assert entry.overall["ap"].values[1] == pytest.approx(scores.ap)
    assert entry.ap_by_class["red"].values[1] == pytest.approx(scores.per_class["red"])
    assert set(entry.ap_by_size) == {"8-16", "16-32"}  # 28 to 56 px in the files, half that at the input
    red = compared.split.labels == 0
    overall, reds, blues = (
        compared.recall(part)["fcos"].mean for part in (red | ~red, red, np.flatnonzero(~red))
    )
    assert overall == pytest.approx((reds + blues) / 2) and overall > 0.5
    thresholds = np.linspace(0.5, 0.95, 10)
    coco = np.mean([compared.recall(red | ~red, iou=iou)["fcos"].mean for iou in thresholds])
    assert coco == pytest.approx(entry.overall["recall"].mean)
    assert entry.recall_by_group["isolated"].values[1] == pytest.approx(scores.best_f1.recall)
    assert list(compared.detections("fcos")) == [0, 1]


def test_the_command_resumes_without_training(compared, blocks, markup_data, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "train", None)
    for extra in (["--json"], []):
        with pytest.raises(SystemExit, match="0"):
            main(["compare", str(blocks), "--out", str(compared.page.parent), "--resume", *extra])
    printed, table = capsys.readouterr().out.split("\n", 1)
    found, entry = json.loads(printed)["methods"]["fcos"], compared.methods["fcos"]
    assert (found["ap"], tuple(found["interval"])) == (entry.ap, entry.interval)
    assert "no detectable difference" in table
    with pytest.raises(ak.InputError, match="other data"):
        ak.compare(markup_data, None, compared.page.parent, resume=True, quiet=True)


def test_plan_without_directories_resumes_without_training(compared, blocks, tmp_path, monkeypatch):
    """Earlier versions named each directory after a hash of their own Config, and did not record it."""
    directory = shutil.copytree(compared.page.parent, tmp_path / "study")
    for index, entry in enumerate(list(directory.glob("*/"))):
        entry.rename(entry.with_name(f"{entry.name[:-8]}{index:08}"))
    with edit_json(directory / "compare.json") as plan:
        del plan["directories"], plan["paces"]
    monkeypatch.setattr(jobs, "train", None)
    for _ in range(2):
        resumed = ak.compare(blocks, None, directory, resume=True, quiet=True)
        assert not resumed.failed and resumed.methods["fcos"].overall == compared.methods["fcos"].overall


def test_one_seed_gives_no_winner(compared, blocks, tmp_path):
    directory = shutil.copytree(compared.page.parent, tmp_path / "study")
    result = ak.compare(blocks, None, directory, resume=True, seeds=1, quiet=True)
    assert "one seed" in result.verdict and result.winner is None


def test_report_shows_ranking_and_recall(compared, open_report):
    page = open_report(compared.page)
    assert page.locator("#ranking tbody th").all_inner_texts() == ["fcos", MARKUP, "degraded"]
    assert page.locator("#ranking circle").count() == 6 and page.locator("#ranking .tag.bad").count() == 1
    page.get_by_role("button", name="Recall by size").click()
    recall = compared.methods["fcos"].recall_by_size["8-16"].mean
    assert page.locator("#sizes td:visible").first.inner_text().startswith(f"{recall:.3f}")


def test_failure_or_interruption_affects_only_its_own_run(markup_data, tmp_path, monkeypatch, capsys):
    original_train, faults, steps = jobs.train, {0: RuntimeError("out of memory"), 1: signal.SIGINT}, []

    def train(dataset, directory, on_step, **settings):
        def inject_fault(step):
            steps.append(step)
            if settings["method"] == "atss" and step == 3 and (fault := faults.pop(settings["seed"], None)):
                if fault is not signal.SIGINT:
                    raise fault
                signal.raise_signal(fault)

        return original_train(
            dataset, directory, on_step=inject_fault if settings["steps"] == 4 else on_step, **settings
        )

    monkeypatch.setattr(jobs, "train", train)
    compare = partial(ak.compare, markup_data, "atss,fcos,fcos+backbone=nothing", tmp_path, steps=4, **TINY)
    first = compare(seeds=1)
    assert list(first.methods) == ["fcos"] and first.failed["atss"] == {0: "RuntimeError: out of memory"}
    assert "nothing" in first.failed["fcos+backbone=nothing"][0]
    assert "2 runs of 4 steps, 1 at a time, will take about" in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        compare(seeds=2)
    steps.clear()
    assert set(compare(seeds=2).methods) == {"atss", "fcos"}
    assert steps == [4, 1, 2, 3, 4]  # The second seed of atss resumes from its checkpoint.


def test_time_budget_gives_all_entries_equal_steps(markup_data, tmp_path, monkeypatch):
    timings = {"atss": jobs.Timing(5, 100, 5), "fcos": jobs.Timing(5, 200, 5)}
    monkeypatch.setattr(schedule, "time_entry", lambda _, config: timings[config.method])
    result = ak.compare(markup_data, "atss,fcos", tmp_path, seeds=1, minutes=60, **QUIET_SETTINGS)
    assert [entry.steps for entry in result.methods.values()] == [10, 10]


def test_each_job_gets_a_gpu_and_survives_a_dead_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(worker_pool, "get_context", lambda _: FORK_CONTEXT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    get_gpu = partial(os.getenv, "CUDA_VISIBLE_DEVICES")
    with WorkerPool(torch.device("cuda"), count_workers(torch.device("cuda"), None), None) as pool:
        results = dict(pool.run_jobs({"a": get_gpu, "b": get_gpu}))
        results |= pool.run_jobs({"dies": partial(os._exit, 1), "c": get_gpu})
    assert "BrokenProcessPool" in results.pop("dies").reason and results == {"a": "5", "b": "7", "c": "7"}


def run_blocking_jobs(process_ids):
    worker_pool.get_context = lambda _: multiprocessing.get_context("fork")
    with WorkerPool(torch.device("cpu"), 2, None) as pool:
        process_ids.put([process_id for _, process_id in pool.run_jobs({"a": os.getpid, "b": os.getpid})])
        list(pool.run_jobs({"busy": signal.pause}))


def test_busy_and_idle_workers_end_with_a_killed_command():
    process_ids = FORK_CONTEXT.Queue()
    command = FORK_CONTEXT.Process(target=run_blocking_jobs, args=(process_ids,))
    command.start()
    workers = list(map(psutil.Process, process_ids.get(timeout=120)))
    command.kill()
    _, alive = psutil.wait_procs(workers, timeout=20)
    running = [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE]
    for worker in running:
        worker.kill()
    assert len(workers) == 2 and not running


@pytest.mark.parametrize(("gigabytes", "core_count", "expected"), [(80, 16, 4), (16, 16, 2), (80, 2, 1)])
def test_auto_jobs_share_a_gpu_as_memory_and_cores_allow(monkeypatch, gigabytes, core_count, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes << 30)
    )
    monkeypatch.setattr(os, "cpu_count", lambda: core_count)
    assert [count_workers(torch.device(name), "auto") for name in ("cuda", "cpu")] == [expected, 1]


def test_job_that_runs_out_of_memory_on_a_shared_device_is_retried_alone(monkeypatch):
    monkeypatch.setattr(worker_pool, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    large_job = Mock(side_effect=[torch.OutOfMemoryError("CUDA out of memory"), "large"])
    with WorkerPool(torch.device("cpu"), 2, None) as pool:
        assert list(pool.run_jobs({"a": large_job, "b": lambda: "small"})) == [("b", "small"), ("a", "large")]


def test_runs_that_learned_nothing_are_inconclusive(markup_data, tmp_path, open_report, capsys):
    command = [
        "compare",
        str(markup_data),
        "--methods",
        "fcos,maxiou",
        "--seeds",
        "2",
        "--out",
        str(tmp_path),
    ]
    for extra in (["--json"], []):
        with pytest.raises(SystemExit, match="0"):
            main([*command, *flags(steps=1), *extra])
    first_line, table = capsys.readouterr().out.split("\n", 1)
    printed = json.loads(first_line)
    assert (printed["inconclusive"], printed["winner"]) == (True, None) and "inconclusive" in printed[
        "verdict"
    ]
    assert [entry["model"] for entry in printed["methods"].values()] == ["fcos", "fcos"]
    assert re.search(r"maxiou +fcos .* inconclusive", table)
    page = open_report(tmp_path / "compare.html")
    assert (
        page.locator(".tag").all_inner_texts() == ["inconclusive"] * 2 and not page.locator(".best").count()
    )


@pytest.mark.parametrize(
    ("methods", "shared", "expected"),
    [
        ("maxiou,mal", {}, ["retinanet", "retinanet"]),
        ("maxiou,atss,hungarian+model=detr", {}, ["fcos", "fcos", "detr"]),
        ("maxiou,atss", {"model": "retinanet"}, ["retinanet", "retinanet"]),
        ("maxiou,fcos", {"preset": "paper"}, ["retinanet", "fcos"]),
    ],
)
def test_entries_share_a_model_unless_it_is_specified(methods, shared, expected):
    configs, _ = resolve_entries(read_entries(methods), shared, None, has_time_budget=False)
    assert [config.model for config in configs.values()] == expected


def test_the_size_and_stride_that_train_would_choose_hold_for_all_entries(tmp_path):
    split = ak.read_dataset(write_annotations(tmp_path, [[[5, 5, 7, 7, 0]]], (300, 200)), images=False).split(
        "train"
    )
    entries = read_entries("fcos,maxiou,fcos+size=640,fcos+network.strides=[8,16]")
    configs, notes = resolve_entries(entries, {}, split, has_time_budget=False)
    assert [(config.size[1], *config.network.strides) for config in configs.values()] == [
        (320, 4, 8, 16, 32),
        (320, 4, 8, 16, 32),
        (640, 4, 8, 16, 32, 64),
        (320, 8, 16),
    ]
    assert len(notes) == 2
    for text, chosen in [("network.strides=[8,16]", "Chose an input"), ("size=64", "Chose 4 as")]:
        (note,) = resolve_entries(read_entries(f"fcos+{text},atss+{text}"), {}, split, has_time_budget=False)[
            1
        ]
        assert note.startswith(chosen)


@pytest.mark.parametrize("name", ABLATIONS)
def test_each_row_of_an_ablation_is_another_valid_run(name):
    configs, _ = resolve_entries(read_entries(ABLATIONS[name]), {}, None, has_time_budget=False)
    assert len(set(configs.values())) == len(configs) > 4
    assert len({(c.size, c.epochs, c.batch_size, c.network.backbone) for c in configs.values()}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "No method"),
        ({"methods": "fcos,ats"}, "entry 'ats'.*Did you mean 'atss'"),
        ({"methods": "fcos+minutes=1"}, "equal steps"),
        ({"methods": "fcos", "seeds": 0}, "seeds must be positive"),
        ({"ablation": "mall"}, "Did you mean 'mal'"),
        ({"resume": True}, "earlier comparison"),
    ],
)
def test_invalid_input_writes_nothing(markup_data, tmp_path, arguments, message):
    with pytest.raises(ak.InputError, match=message):
        ak.compare(markup_data, out=tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


def test_format_1_plan_resumes_without_training(compared, blocks, tmp_path, monkeypatch):
    directory = shutil.copytree(compared.page.parent, tmp_path / "study")
    with edit_json(directory / "compare.json") as plan:
        del plan["format"], plan["directories"]
        for config in plan["entries"].values():
            del config["cuda_graph"], config["network"]["align_patches"], config["detr"]["reference_lr"]
    monkeypatch.setattr(jobs, "train", None)
    resumed = ak.compare(blocks, None, directory, resume=True, quiet=True)
    assert not resumed.failed and resumed.methods["fcos"].overall == compared.methods["fcos"].overall
    assert json.loads((directory / "compare.json").read_text())["format"] == 2
