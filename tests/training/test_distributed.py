"""Training in two processes, over gloo on the loopback interface."""

from time import monotonic
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import assignkit as ak
from assignkit.data.loader import Batch
from assignkit.data.shapes import draw_dataset
from assignkit.evaluation.split_detection import detect_split
from assignkit.methods.weightings import SamplerConfig
from assignkit.runs.device import create_accelerator
from assignkit.runs.run import load
from assignkit.training import train_state, trainer
from assignkit.training.train import train
from assignkit.training.train_step import TrainStep
from tests.forks import join_process_group, run_processes
from tests.run_helpers import (
    create_untrained_run,
)
from tests.tiny import TINY

SMALL_DETR = {"detr.encoder_layers": 1, "detr.decoder_layers": 2}
CASES = {
    "atss": {"method": "atss"},
    "autoassign": {"method": "autoassign"},
    "swn": {"model": "retinanet", "weighting": "swn"},
    "mask-rcnn": {"model": "mask-rcnn", "weighting": "swn", "rcnn.train_proposals": 20},
    "detr": {"model": "detr", **SMALL_DETR},
    "efficient-detr": {"model": "efficient-detr", **SMALL_DETR},
}
OBJECT_COUNTS = [(1, 9), (0, 4), (0, 0)]  # objects in each process's image


def create_batch(counts, images):
    """Return the `images` of a pair of images with `counts` objects."""
    rng = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (2, 3, 64, 64), generator=rng).byte()
    corners, sides = torch.rand(2, sum(counts), 2, generator=rng) * 28 + 3
    boxes, labels = torch.cat([corners, corners + sides], 1), torch.arange(sum(counts)) % 2
    image_index = torch.repeat_interleave(torch.tensor(counts))
    is_selected = torch.isin(image_index, torch.tensor(images))
    masks = (torch.rand(sum(counts), 28, 28, generator=rng) > 0.5)[is_selected]
    objects = ak.Objects(
        boxes[is_selected],
        labels[is_selected],
        image_index[is_selected] - images[0],
        len(images),
        masks=masks,
    )
    return Batch(pixels[images], torch.full((len(images), 2), 64), objects)


def compute_gradients(case, images):
    """For each of `OBJECT_COUNTS`, the loss terms and the gradients of one step, with BatchNorm frozen."""
    with patch(
        "assignkit.models.rcnn.detector.RPN_SAMPLER", SamplerConfig(9999, 0.5)
    ):  # samples every proposal
        run = create_untrained_run({"optim.clip": None, "optim.name": "sgd"} | CASES[case])
    trained = {name: p for name, p in run.create_module_dict().named_parameters() if p.requires_grad}
    for parameter in trained.values():  # Layers that start at 0 would hide the gradient of those before them.
        parameter.data += 0.02 * torch.randn_like(parameter)
    train_step, results = TrainStep(run.config, run.model, run.loss, create_accelerator("cpu")), []
    for module in run.create_module_dict().modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()

    def record_gradients(*_):
        results[-1] |= {name: parameter.grad.clone() for name, parameter in trained.items()}

    with register_optimizer_step_pre_hook(record_gradients):
        for counts in OBJECT_COUNTS:
            results.append({})
            # At progress 1 the learning rate is 0, so every batch sees the same weights.
            losses = train_step.run(create_batch(counts, images), 0, 1.0, with_statistics=True).read().losses
            assert results[-1].keys() == trained.keys()
            results[-1] |= {name: torch.tensor(value) for name, value in losses.items()}
    return results


def run_rank(rank, directory):
    join_process_group(rank, directory)
    results = {case: compute_gradients(case, [rank]) for case in CASES}

    clock, detections = (
        [monotonic()],
        [],
    )  # The second process's clock runs four times as fast as the first's.
    train_state.monotonic, trainer.plot_history = lambda: clock[0], lambda *_: None
    trained = train(
        directory / "data",
        directory / "run",
        minutes=1,
        started=clock[0],
        on_step=lambda _: clock.append(clock.pop() + (2, 8)[rank]),
        on_detections=detections.append,
        quiet=True,
        **TINY | {"detect.min_score": 0.0},
    )
    results |= {"steps": trained.steps, "ap": trained.ap, "rows": torch.tensor(detections[-1])}
    torch.save(results, directory / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("processes")
    draw_dataset(directory / "data", train=36, val=5, size=64)  # An epoch exceeds the budget.
    assert run_processes(run_rank, (0, directory), (1, directory)) == [0, 0]
    return directory


@pytest.fixture(scope="module")
def rank_results(directory):
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_single_process_on_concatenated_batch(rank_results, case):
    torch.testing.assert_close(rank_results[0][case], rank_results[1][case], rtol=0, atol=0)
    for counts, distributed, single in zip(
        OBJECT_COUNTS, rank_results[0][case], compute_gradients(case, [0, 1]), strict=True
    ):
        assert distributed.keys() == single.keys()
        largest = max(value.abs().max() for value in single.values())
        for name, value in single.items():
            assert (distributed[name] - value).abs().max() <= 1e-3 * value.abs().max() + 1e-6 * largest, (
                name,
                counts,
            )


def test_time_budget_stops_all_processes_at_same_step(rank_results):
    assert rank_results[0]["steps"] == rank_results[1]["steps"] == 8


def test_evaluation_scores_each_image_once_with_saved_weights(directory, rank_results):
    split = ak.read_dataset(directory / "data").split("val")
    single, rows = (
        detect_split(load(directory / "run", "cpu"), split, 100).rows,
        rank_results[1]["rows"].numpy(),
    )
    assert rank_results[0]["ap"] == rank_results[1]["ap"]
    for image in split.ids:
        scores = [np.sort(detections[detections[:, 0] == image, 5]) for detections in (rows, single)]
        assert len(scores[0]) and scores[0] == pytest.approx(scores[1], rel=1e-4)
