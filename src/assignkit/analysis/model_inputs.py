"""Running a loaded model on annotated images, up to the scene and the assignment of each stage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from assignkit.data import Dataset, Split
from assignkit.data.augment import Sizing
from assignkit.data.collate import stack_images, stack_targets
from assignkit.data.images import read_resized
from assignkit.data.loader import Batch
from assignkit.data.pixel_format import PixelFormat
from assignkit.data.targets import Targets
from assignkit.errors import InputError
from assignkit.inference.frameworks.base import FrameworkDetector
from assignkit.inference.layout import Preprocessor, compute_layouts
from assignkit.inference.loading import get_preprocessor
from assignkit.methods import Assigner, Loss
from assignkit.runs.device import create_autocast, select_dtype
from assignkit.runs.run import Run
from assignkit.structures import Assignment, Predictions, Scene

_LETTERBOX_COLOR = (114, 114, 114)


def read_input_image(
    split: Split, index: int, preprocessor: Sizing | Preprocessor, pixel_format: PixelFormat
) -> Image.Image:
    """Return image `index` of `split` in the pixel coordinates of the network's input."""
    layouts = compute_layouts(split.take(np.array([index])), preprocessor)
    (size,), ((top, left),) = layouts.sizes.tolist(), layouts.offsets.tolist()
    image = read_resized(split.get_path(index), tuple(size), pixel_format, tuple(split.sizes[index].tolist()))
    canvas = Image.new("RGB", (size[1] + 2 * left, size[0] + 2 * top), _LETTERBOX_COLOR)
    canvas.paste(image, (left, top))
    return canvas


def read_batch(run: Run, split: Split, indices: Sequence[int]) -> Batch:
    """Return the images of `split` with these `indices` as `run.model` takes them, without augmentation."""
    preprocessor, original_sizes = get_preprocessor(run), [tuple(split.sizes[i].tolist()) for i in indices]
    sizes = original_sizes
    if isinstance(preprocessor, Sizing):
        sizes = [preprocessor.compute_size(*size) for size in original_sizes]
    images = [
        read_resized(split.get_path(index), size, run.metadata.pixel_format, original_size)
        for index, size, original_size in zip(indices, sizes, original_sizes, strict=True)
    ]
    targets = stack_targets([Targets.from_split(split, index) for index in indices], sizes)
    return Batch(stack_images(images)[0], *targets.to_tensors())


@contextmanager
def fix_seed() -> Iterator[None]:
    """Make stages that sample reproducible, and restore the caller's random state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@torch.no_grad()
def compute_scenes(run: Run, batch: Batch) -> dict[str, Scene]:
    """Return the scene of each stage of `run.model`, at the end of any schedule."""
    device = run.device
    batch = batch.to(device)
    if run.model.learns_masks and batch.objects.masks is None:  # An all-zero mask means no mask.
        batch.objects.masks = batch.images.new_zeros(len(batch.objects), 1, 1)
    with fix_seed(), create_autocast(device, select_dtype(run.config.precision, device)):
        return run.model(batch.images, batch.image_size, batch.objects, 1.0, batch.proposals)


def get_stage_loss(run: Run, stage: str) -> Loss:
    """Return the loss that trains `stage`. For a framework's native assigner, the equivalent method's loss."""
    if isinstance(run.model, FrameworkDetector):
        return run.model.attachment.stages[stage].loss
    return run.loss.get_stage(stage)


def assign_stage(run: Run, stage: str, scene: Scene) -> Assignment:
    """Assign `scene` as the training of `run` does at `stage`."""
    with fix_seed():
        if isinstance(run.model, FrameworkDetector):
            return run.model.assign(stage, scene)
        return get_stage_loss(run, stage).assign(scene)


def create_alternative_loss(assigner: Assigner, trained_loss: Loss, scene: Scene) -> Loss:
    """Return the loss of `assigner` for `scene`, with the learned state of `trained_loss` if the methods share it."""
    loss = Loss(assigner, scene.predicted.num_classes).to(scene.device).eval()
    if type(assigner) is type(trained_loss.method):
        shapes = {name: p.shape for name, p in loss.named_parameters() if p.requires_grad}
        learned = trained_loss.state_dict().items()
        loss.load_state_dict({name: x for name, x in learned if shapes.get(name) == x.shape}, strict=False)
    return loss


def relabel_split(run: Run, dataset: Dataset, split: Split) -> Split:
    """Return `split` with the labels of `run`, matched by class name."""
    labels = {name: label for label, name in enumerate(run.classes)}
    used_names = [dataset.classes[label] for label in np.unique(split.labels[~split.ignore])]
    if unknown_names := [name for name in used_names if name not in labels]:
        raise InputError(
            f"{dataset.path} has classes that the model does not know: {', '.join(unknown_names[:20])}."
        )
    table = np.array([labels.get(name, 0) for name in dataset.classes])
    objects = replace(split.objects, labels=table[split.labels])
    return replace(split, objects=objects, truth=objects)


def remove_ignore_regions(split: Split) -> Split:
    """Return `split` with the same images and only its objects."""
    rows = np.flatnonzero(~split.ignore)
    counts = np.bincount(split.objects.image_indices[rows], minlength=len(split))
    objects = split.objects.select_rows(rows, counts)
    return replace(split, objects=objects, truth=objects)


def index_predictions(predictions: Predictions, index: Tensor | slice | tuple[slice, Tensor]) -> Predictions:
    """Apply `index` to the leading (image, prior) dimensions of every tensor in `predictions`."""
    columns: dict[str, Any] = {field.name: getattr(predictions, field.name) for field in fields(Predictions)}
    columns |= {name: x[index] for name, x in columns.items() if isinstance(x, Tensor)}
    return Predictions(**columns)
