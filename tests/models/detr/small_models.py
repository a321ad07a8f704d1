"""DETRs and batches small enough for a test."""

import torch
from torch import nn

import assignkit as ak
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunMetadata
from assignkit.training.defaults import resolve_config
from tests.tiny import TINY

MODELS = ["detr", "deformable-detr", "efficient-detr"]
SMALL = TINY | {"detr.encoder_layers": 1, "detr.feedforward": 32}


class PatchNeck(nn.Module):
    """A neck of non-overlapping patches, whose features do not depend on the amount of padding."""

    def __init__(self, neck, strides):
        super().__init__()
        self.backbone, self.layers = neck.backbone, nn.ModuleList(nn.Conv2d(3, 32, s, s) for s in strides)

    def forward(self, images):
        return [layer(images / 128 - 1) for layer in self.layers]


def create_run(model, *, classes=("a", "b", "c"), max_objects=100, download=False, **settings):
    """Return a seeded run. Keywords without a dot are `detr` settings, except `preset` and `method`."""
    overrides = {k if "." in k or k in ("preset", "method") else f"detr.{k}": v for k, v in settings.items()}
    metadata = RunMetadata(
        classes=classes, category_ids=(), max_detections=max_objects, counts={}, split_seed=None
    )
    torch.manual_seed(0)
    return Run.create(resolve_config(SMALL | {"model": model} | overrides), metadata, download=download)


def create_batch(counts=(3, 0, 5), sizes=((64, 96), (40, 96), (64, 50))):
    """Return images with noise in their padding, their sizes, and their objects."""
    generator = torch.Generator().manual_seed(1)
    sizes, image = torch.tensor(sizes), torch.repeat_interleave(torch.tensor(counts))
    images = torch.randint(
        256, (len(sizes), 3, *sizes.amax(0).tolist()), dtype=torch.uint8, generator=generator
    )
    corner, side = torch.rand(2, len(image), 2, generator=generator) * 0.4 + 0.05
    boxes = torch.cat([corner, corner + side], 1) * sizes.flip(1).repeat(1, 2)[image]
    return images, sizes, ak.Objects(boxes, torch.arange(len(image)) % 3, image, len(sizes))


def perturb_weights(model):
    """Add noise to the weights, many of which are initialized to zero."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model
