"""Datasets: readers, validation, augmentation and the training loader."""

from assignkit.data.dataset import Annotations, Dataset, Kind, Sample, Split
from assignkit.data.readers import read_dataset

__all__ = ["Annotations", "Dataset", "Kind", "Sample", "Split", "read_dataset"]
