"""An emulation of CUDA graphs on CPU and meta tensors, and factories of training steps and batches."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

import assignkit as ak
from assignkit.cuda_graph import intercept_all_reduce
from assignkit.data.loader import Batch
from assignkit.models import ModelSpec, create_model, create_model_method
from assignkit.training.defaults import resolve_config
from assignkit.training.snapshot import Snapshot
from assignkit.training.train_step import TrainStep
from tests.tiny import TINY

CLASS_COUNT = 3


class EmulatedGraph:
    """A replay calls the captured function again, and copies its results into the first call's outputs."""

    def __init__(self, function):
        self.function = function
        with intercept_all_reduce(lambda _: None):
            self.outputs = self.call_function()

    def call_function(self):
        return self.function()

    def replay(self, *, communicate=True):
        with nullcontext() if communicate else intercept_all_reduce(lambda _: None):
            results = self.call_function()
        if hasattr(results, "values"):
            self.outputs.values.copy_(results.values)
        else:
            self.outputs[0].values.copy_(results[0].values)
            self.outputs[1].update(results[1])


def emulate_graphs(monkeypatch, graph_class=EmulatedGraph):
    """Make every `TrainStep` take its CUDA code path, with `graph_class` in place of CUDA graphs."""

    def capture(function):
        snapshot = Snapshot(train_steps[-1].get_state_tensors())  # A capture runs no kernel.
        graph = graph_class(function)
        snapshot.restore()
        return graph, graph.outputs

    def run_step(self, *arguments, **options):
        train_steps[:] = [self]
        return original_run(self, *arguments, **options)

    train_steps, original_run = [], TrainStep.run
    pool = SimpleNamespace(use_stream=nullcontext, capture=capture)
    monkeypatch.setattr(TrainStep, "run", run_step)
    monkeypatch.setattr("assignkit.training.graph_runner.GraphPool", lambda _: pool)
    monkeypatch.setattr("assignkit.training.graph_runner.get_backend_name", lambda _: "triton")
    for module in ("train_step", "optimizer"):
        monkeypatch.setattr(f"assignkit.training.{module}.supports_graphs", lambda _: True)


def create_train_step(device="cpu", log=print, process_count=1, **settings):
    """Return a seeded `TrainStep` of a small model."""
    config = resolve_config(TINY | settings)
    method = create_model_method(config.model, config.method, config.weighting)
    torch.manual_seed(0)
    spec = ModelSpec(
        method=method,
        num_classes=CLASS_COUNT,
        network=config.network,
        oriented=config.oriented,
        nms_free=config.nms_free,
        download=False,
    )
    model = create_model(config.model, spec)
    accelerator = SimpleNamespace(
        device=torch.device(device), num_processes=process_count, prepare_model=lambda module: module
    )
    return TrainStep(config, model, model.create_loss(method, CLASS_COUNT), accelerator, log)


def create_batch(seed, object_count=5, shape=(64, 96), region_count=0, *, oriented=False):
    """Return two seeded images with `object_count` objects and `region_count` ignore regions."""
    generator, count = torch.Generator().manual_seed(seed), object_count + region_count
    images = torch.randint(256, (2, *shape, 3), generator=generator, dtype=torch.uint8).permute(0, 3, 1, 2)
    corners, sides = torch.rand(2, count, 2, generator=generator) * 28 + 3
    columns = [corners + 8, sides, corners[:, :1] / 10] if oriented else [corners, corners + sides]
    objects = ak.Objects(
        torch.cat(columns, 1),
        torch.randint(CLASS_COUNT, (count,), generator=generator),
        torch.randint(2, (count,), generator=generator),
        2,
        torch.arange(count) < region_count,
    )
    return Batch(images, torch.tensor([shape, shape]), objects)
