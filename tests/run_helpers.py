"""Creation and comparison of small runs."""

import csv

import torch

import assignkit as ak
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunMetadata
from assignkit.training.defaults import resolve_config
from tests.tiny import TINY


def create_untrained_run(settings=None, max_detections=100):
    """Return a seeded run of a tiny model with the classes "a" and "b"."""
    metadata = RunMetadata(
        classes=("a", "b"), category_ids=(1, 2), max_detections=max_detections, counts={}, split_seed=None
    )
    torch.manual_seed(0)
    return Run.create(resolve_config(TINY | (settings or {})), metadata, download=False)


def train_tiny(data, output_directory, **settings):
    return ak.train(data, output_directory, **(TINY | {"epochs": 2, "quiet": True} | settings))


def read_metrics(run_directory):
    """Return the rows of metrics.csv without the column that depends on the clock."""
    with (run_directory / "metrics.csv").open() as file:
        return [{k: v for k, v in row.items() if k != "seconds"} for row in csv.DictReader(file)]


def read_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoint.pt", weights_only=True)


def have_same_weights(first_directory, second_directory):
    first, second = read_checkpoint(first_directory), read_checkpoint(second_directory)
    parts = ("objective", "average")
    return all(torch.equal(first[part][name], second[part][name]) for part in parts for name in first[part])
