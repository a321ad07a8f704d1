"""Small dense detectors with random weights."""

import torch

from assignkit.models import ModelSpec, NetworkConfig, create_model
from assignkit.structures import Head, Method, Objects


def create_network_config(**options):
    return NetworkConfig(**{"backbone": "test_resnet", "pretrained": False, "strides": (8, 16, 32)} | options)


def build_dense_model(name="fcos", head=Head(), **options):  # noqa: B008
    torch.manual_seed(0)
    method = Method(name="any", assigner=None, make_loss=None, head=head, model=name)
    return create_model(
        name,
        ModelSpec(method=method, num_classes=3, network=create_network_config(**options), download=False),
    )


def run_forward(model, height=64, width=96):
    images = torch.randint(256, (2, 3, height, width), dtype=torch.uint8)
    objects = Objects(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0), 2)
    (stage, scene), *others = model(images, torch.tensor([[height, width]] * 2), objects, 0.25).items()
    assert (stage, others, scene.progress) == ("dense", [], 0.25)
    return scene
