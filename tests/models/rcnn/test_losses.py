"""The losses of the R-CNN stages: mask targets, and the Triton backend against the torch backend."""

from dataclasses import replace

import pytest
import torch

import assignkit as ak
from assignkit.models.rcnn.losses import RoIAssigner, compute_mask_targets
from tests.kernels.backend import KERNEL_DEVICE, use_kernels
from tests.methods.comparison import assert_same_values, differentiate_loss
from tests.models.rcnn.test_detector import create_batch, create_rcnn
from tests.scenes import move_scene

# With these strides and counts, each stage samples all of its priors, so no random draw affects the result.
UNSAMPLED = {"strides": (16, 32), "train_proposals": 12}


@pytest.mark.parametrize(("name", "weighting"), [("mask-rcnn", "swn"), ("iou-net", "ohem")])
def test_training_pass_on_kernels_matches_torch_backend(name, weighting):
    def compute_terms_and_gradients():
        model, loss = (
            x.to(KERNEL_DEVICE) for x in create_rcnn(name, "maxiou:min_positives=0", weighting, **UNSAMPLED)
        )
        images, sizes, objects, progress, _ = create_batch()
        inputs = (x.to(KERNEL_DEVICE) for x in (images, sizes, objects))
        terms = loss.compute_stage_terms(model(*inputs, progress))
        parameters = dict(model.output_layers.named_parameters())
        gradients = torch.autograd.grad(sum(terms.values()), list(parameters.values()))
        return {key: x.detach() for key, x in terms.items()}, dict(zip(parameters, gradients, strict=True))

    with use_kernels():
        actual = compute_terms_and_gradients()
    with ak.ops.use_backend("torch"):
        assert_same_values(actual, compute_terms_and_gradients(), 1e-3)


@pytest.mark.parametrize(
    ("name", "weighting"), [("mask-rcnn", "swn"), ("faster-rcnn", "kl"), ("iou-net", "ohem")]
)
def test_every_stage_loss_runs_on_meta_with_padded_objects(name, weighting):
    model, loss = create_rcnn(name, weighting=weighting)
    for stage, scene in model(*create_batch()).items():
        scene = move_scene(replace(scene, objects=scene.objects.pad(scene.objects.get_capacity())), "meta")
        _, gradients = differentiate_loss(loss.get_stage(stage).to("meta"), scene)
        assert gradients["logits"].is_meta
        assert gradients["logits"].shape == scene.predictions.logits.shape


def test_mask_target_is_object_mask_resampled_on_roi():
    left_half = torch.zeros(2, 8, 8, dtype=torch.uint8)
    left_half[0, :, :4] = 255
    boxes = torch.tensor([[10.0, 20, 50, 100], [100, 100, 120, 120]])
    objects = ak.Objects(boxes, torch.zeros(2).long(), torch.zeros(2).long(), 1, masks=left_half)
    regions = torch.tensor([[[0.0, 40, 40, 120], [100, 100, 120, 120]]])
    positives = ak.Positives(RoIAssigner.from_threshold(0.3)(ak.Scene(objects, ak.Proposals(regions))))
    target, has_mask = compute_mask_targets(positives, 4)
    assert target[0].tolist() == [[0, 1, 1, 0]] * 3 + [[0] * 4]
    assert has_mask.tolist() == [1, 0]
